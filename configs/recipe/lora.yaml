# Trains LoRA adapters on every linear layer of the blocks.
model:
  lora: {r: 16, alpha: 32}
  optim: {lr: 5e-4}
