"""What a run minimises. An objective turns the model's output for a batch into named sums."""
