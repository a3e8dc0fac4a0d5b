"""Encoded sets to the steps of a run, and to each rank's batches."""
