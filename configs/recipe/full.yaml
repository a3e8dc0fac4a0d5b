# Full fine-tuning: trains every weight with AdamW.
model:
  optim: {name: adamw, lr: 5e-5}
