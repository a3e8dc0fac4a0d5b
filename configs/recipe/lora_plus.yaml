# LoRA+, which trains the adapters' B matrices at a higher learning rate.
model:
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-5, lora_plus: 16}
