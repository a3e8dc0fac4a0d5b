"""Faster forms of common layers. Each gives its layer's result, and steps aside for anything unusual."""

from lit_ft.compute.fused.fusions import Shortcuts, reading_only
from lit_ft.compute.fused.layers import fuse

__all__ = ["Shortcuts", "fuse", "reading_only"]
