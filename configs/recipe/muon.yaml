# Full fine-tuning with Muon for the hidden matrices, and AdamW for the other weights.
model:
  optim: {name: muon, lr: 1e-4}
