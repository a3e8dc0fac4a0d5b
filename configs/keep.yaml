# Add this to any fit to guard against catastrophic forgetting. It keeps the model's predictions near those of the
# starting model, on text that the starting model generates itself.
trainer:
  callbacks+:
    - class_path: LwF
      init_args: {reference: self, strength: 3, temperature: 1, examples_per_step: 1}
