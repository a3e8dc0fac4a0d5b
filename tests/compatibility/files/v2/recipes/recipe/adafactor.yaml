# Every weight, with a factored second moment and no first.
model:
  optim: {name: adafactor, lr: 5e-5}
