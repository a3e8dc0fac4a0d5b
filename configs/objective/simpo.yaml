# SimPO on preference pairs. It compares mean log-probabilities, and needs no reference model.
model:
  objective:
    class_path: SimPO
    init_args: {beta: 2.0, gamma: 0.5}
  optim: {lr: null} # use the objective's default learning rate, and not an earlier recipe's
