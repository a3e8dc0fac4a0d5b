"""Parameter groups, the optimizer that steps them, and the learning rate schedule, each chosen on its own."""
