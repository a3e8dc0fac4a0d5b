"""When checkpoints are written, their format, and resuming from one."""
