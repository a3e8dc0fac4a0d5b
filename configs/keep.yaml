# Add this to any fit to guard against catastrophic forgetting. It keeps the model's predictions near those of the
# starting model, on questions that the starting model asks itself, or for a base model on text that it writes.
trainer:
  callbacks+:
    - class_path: LwF
      init_args: {reference: "self:questions", strength: 3, temperature: 1, examples_per_step: 1}
