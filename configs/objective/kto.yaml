# Single answers with a label that says whether each is good.
model:
  objective:
    class_path: KTO
    init_args: {beta: 0.1}
