# Pairs of answers, against the model as the fit found it.
model:
  objective:
    class_path: DPO
    init_args: {beta: 0.1}
  optim: {lr: null} # the objective's own, in place of an earlier recipe's
