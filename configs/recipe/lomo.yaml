# Full fine-tuning with SGD during backward, so there is no optimizer state and gradients are freed at once.
# It runs on one device, without gradient accumulation or clipping.
model:
  optim: {name: lomo, lr: 1e-2}
