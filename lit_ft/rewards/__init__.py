"""Rewards: the built-in ones, and the calling of functions that were written for TRL."""
