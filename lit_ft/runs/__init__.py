"""Work around `Trainer.fit`: estimating its memory, training on a sequence of tasks, and exporting a checkpoint."""
