"""Elastic Weight Consolidation: the callback, its Fisher and its stored state."""
