# GaLore that never holds all gradients. One device, with no accumulation or clipping.
model:
  optim:
    name: galore
    lr: 2e-4
    args: {rank: 128, update_gap: 200, scale: 0.25}
    in_backward: true
