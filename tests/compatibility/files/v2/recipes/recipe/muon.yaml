# Muon for the hidden matrices, AdamW for the rest.
model:
  optim: {name: muon, lr: 1e-4}
