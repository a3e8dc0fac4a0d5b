"""Rows to tokens and labels, through a cache."""
