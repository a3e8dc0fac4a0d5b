# Pairs of answers, by their mean log-probabilities and with no reference.
model:
  objective:
    class_path: SimPO
    init_args: {beta: 2.0, gamma: 0.5}
  optim: {lr: null} # the objective's own, in place of an earlier recipe's
