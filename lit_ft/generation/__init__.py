"""Text generation: the `Sampler` interface, the decoding loops behind it, and predictions as text."""
