# Single answers with a label that says whether each is good.
model:
  objective:
    class_path: KTO
    init_args: {beta: 0.1}
  optim: {lr: null} # the objective's own, in place of an earlier recipe's
