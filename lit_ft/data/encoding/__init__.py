"""Turns the rows of a data set into token ids and labels, and caches them on disk.

A row becomes an `Example` in `formats`, then token ids and labels in `encode`. `prepare` does that for a whole data
set, and `store` writes the result to the cache.
"""
