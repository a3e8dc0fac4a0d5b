"""Protein families for fill-in-the-middle training."""
