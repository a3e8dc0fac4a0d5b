"""Loading a vision-language model, and choosing how each tower is trained."""
