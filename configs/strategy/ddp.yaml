# Every rank holds the whole model and optimizer state. This is the fastest strategy, if they fit.
trainer:
  strategy: ddp
