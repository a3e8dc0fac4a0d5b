# Rolls a diverged run back, and continues at a lower learning rate. Needs data.val or data.val_split.
trainer:
  val_check_interval: 0.1
  callbacks+:
    - class_path: EarlyStopWithRestart
      init_args: {patience: 3, factor: 1.05, lr_factor: 0.1}
