"""The forward pass of a model that takes images."""
