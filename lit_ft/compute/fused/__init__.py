"""Faster forms of common layers. Each gives its layer's result, and falls back to the layer in unusual cases."""
