"""Parameter groups, the optimizer that steps them, and the schedule. Each is chosen apart from the others."""
