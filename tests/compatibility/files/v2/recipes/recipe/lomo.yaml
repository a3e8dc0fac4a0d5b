# SGD that holds neither state nor all gradients. One device, with no accumulation or clipping.
model:
  optim: {name: lomo, lr: 1e-2}
