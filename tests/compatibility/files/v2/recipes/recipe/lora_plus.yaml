# LoRA, with the B matrices at a higher rate.
model:
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-5, lora_plus: 16}
