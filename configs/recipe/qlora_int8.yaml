# Trains LoRA adapters on a base model that is quantized to 8 bits. Needs the bitsandbytes extra.
model:
  quantize: int8
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-4}
