"""The private names and patches of Lightning, which are the reason why its minor version is pinned."""
