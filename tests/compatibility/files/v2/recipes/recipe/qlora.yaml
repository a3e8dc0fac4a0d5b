# LoRA on 4-bit weights. Needs the bitsandbytes extra.
model:
  quantize: nf4
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-4}
