# Every weight, with Adam's moments in a low-rank projection. Also galore_8bit and galore_adafactor.
model:
  optim:
    name: galore
    lr: 2e-4
    args: {rank: 128, update_gap: 200, scale: 0.25}
