# Every rank holds everything. The fastest, if it fits.
trainer:
  strategy: ddp
