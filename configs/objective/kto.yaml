# KTO on unpaired preferences: single answers, each with a label that says whether it is good.
model:
  objective:
    class_path: KTO
    init_args: {beta: 0.1}
  optim: {lr: null} # use the objective's default learning rate, and not an earlier recipe's
