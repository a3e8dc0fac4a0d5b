"""Code that loads a vision-language model, and chooses how each of its parts (towers) is trained."""
