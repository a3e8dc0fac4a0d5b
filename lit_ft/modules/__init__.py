"""The LightningModules, and the training and evaluation steps that they run."""
