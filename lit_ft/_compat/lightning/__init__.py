"""Lightning's private names. They are why its minor version is pinned."""
