# Full fine-tuning with GaLore, which keeps Adam's moments in a low-rank projection.
# The name can also be galore_8bit or galore_adafactor.
model:
  optim:
    name: galore
    lr: 2e-4
    args: {rank: 128, update_gap: 200, scale: 0.25}
