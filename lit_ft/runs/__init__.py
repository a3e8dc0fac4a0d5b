"""What spans fits: the task sequence, and the export of a checkpoint."""
