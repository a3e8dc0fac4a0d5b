# ORPO on preference pairs. It includes supervised training on the chosen answer, and needs no reference model.
model:
  objective:
    class_path: ORPO
    init_args: {beta: 0.1}
  optim: {lr: null} # use the objective's default learning rate, and not an earlier recipe's
