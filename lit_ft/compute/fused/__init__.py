"""Faster forms of common layers. Each gives its layer's result, and steps aside for anything unusual."""
