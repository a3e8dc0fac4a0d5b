# GaLore that updates each weight during backward, so it never holds all gradients at once.
# It runs on one device, without gradient accumulation or clipping.
model:
  optim:
    name: galore
    lr: 2e-4
    args: {rank: 128, update_gap: 200, scale: 0.25}
    in_backward: true
