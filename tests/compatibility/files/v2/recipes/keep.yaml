# Add it to any fit. It holds the model to its own predictions, on text that the starting model writes itself.
trainer:
  callbacks+:
    - class_path: LwF
      init_args: {reference: self, strength: 3, temperature: 1, examples_per_step: 1}
