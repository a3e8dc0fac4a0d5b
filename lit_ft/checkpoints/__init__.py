"""How checkpoints are stored, written and opened, in a format that is the same under every strategy."""
