# Full fine-tuning with Adafactor, which has a factored second moment and no momentum.
model:
  optim: {name: adafactor, lr: 5e-5}
