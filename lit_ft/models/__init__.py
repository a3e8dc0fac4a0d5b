"""From a batch to a gradient, or to generated text."""
