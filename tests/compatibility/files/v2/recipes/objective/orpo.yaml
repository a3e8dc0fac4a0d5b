# Pairs of answers, with supervised training on the chosen one and no reference.
model:
  objective:
    class_path: ORPO
    init_args: {beta: 0.1}
  optim: {lr: null} # the objective's own, in place of an earlier recipe's
