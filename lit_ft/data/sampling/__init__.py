"""The division of encoded sets into the steps of a run, and of each step into the batches of its ranks."""
