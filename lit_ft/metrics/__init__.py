"""Scores of generated text and of task sequences, as torchmetrics classes."""
