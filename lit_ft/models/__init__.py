"""Code that loads a model, gives it LoRA adapters, quantizes it, freezes it and saves it."""
