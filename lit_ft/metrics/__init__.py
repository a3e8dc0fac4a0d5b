"""Metrics for generated text, and for a model that is trained on a sequence of tasks."""
