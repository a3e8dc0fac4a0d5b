# Pairs of answers, against the model as the fit found it.
model:
  objective:
    class_path: DPO
    init_args: {beta: 0.1}
