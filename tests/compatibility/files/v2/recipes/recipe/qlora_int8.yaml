# LoRA on 8-bit weights. Needs the bitsandbytes extra.
model:
  quantize: int8
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-4}
