"""Loading a model, and adapting, quantizing, freezing and saving it."""
