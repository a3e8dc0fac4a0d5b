"""Code that only a CPU needs."""
