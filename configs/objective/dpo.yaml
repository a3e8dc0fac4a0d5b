# DPO on preference pairs. The reference is the model as it was when the fit began.
model:
  objective:
    class_path: DPO
    init_args: {beta: 0.1}
  optim: {lr: null} # use the objective's default learning rate, and not an earlier recipe's
