"""Faster forms of common layers. Each gives its layer's result, and steps aside for anything unusual."""

from lit_ft.models.fast.layers import fuse
from lit_ft.models.fast.shortcuts import Shortcuts, reading_only

__all__ = ["Shortcuts", "fuse", "reading_only"]
