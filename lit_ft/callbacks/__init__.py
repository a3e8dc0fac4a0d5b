"""Callbacks that users add to a run."""
