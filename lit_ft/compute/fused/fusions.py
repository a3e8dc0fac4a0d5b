"""Which parts of a model run on laid-out copies of their weights, in one run on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from lit_ft.compute.cpu.prepacked import can_lay_out, is_linear
from lit_ft.compute.fused.block import FusedBlock, is_llama_block
from lit_ft.compute.fused.layers import LaidOutLinear
from lit_ft.compute.tree import Tree

_MOST_BYTES = 2**30  # what doesn't fit goes without; the gain is that of small layers anyway
_FEWEST_BYTES = 2**17

StandIn = FusedBlock | LaidOutLinear


class Shortcuts:
    """They are in place only while `in_use` lasts, so outside our passes the model is as it was."""

    def __init__(self) -> None:
        self._stand_ins: list[StandIn] | None = None

    def begin(self, model: nn.Module, dtype: torch.dtype, fits: bool) -> None:
        """Later calls in the same run do nothing."""
        if self._stand_ins is None:
            self._stand_ins = _find(model, dtype, fits) if can_lay_out(dtype) else []

    def end(self) -> None:
        self._stand_ins = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shortcuts, ()  # oneDNN's tensors can't be copied or pickled

    @contextmanager
    def in_use(self) -> Iterator[None]:
        placed = []
        try:
            for stand_in in self._stand_ins or ():
                if "forward" not in vars(stand_in.module) and stand_in.prepare():
                    vars(stand_in.module)["forward"] = stand_in
                    placed.append(stand_in.module)
            yield
        finally:
            for module in placed:
                del vars(module)["forward"]


@contextmanager
def reading_only(rows: np.ndarray, tree: Tree, blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Lets the last block leave out the other rows, unless a hook might look at them."""
    fused = vars(blocks[-1]).get("forward") if blocks else None
    if not isinstance(fused, FusedBlock) or fused.module._forward_hooks:
        yield
        return
    is_read = np.isin(np.arange(len(tree)), rows)
    count = max(1, -(-int(is_read.sum()) // tree.multiple)) * tree.multiple
    fused.wanted = torch.from_numpy(np.argsort(~is_read, kind="stable")[:count])
    try:
        yield
    finally:
        fused.wanted = None


@torch.no_grad()
def _find(model: nn.Module, dtype: torch.dtype, fits: bool) -> list[StandIn]:
    """From the head down, for as long as there is room."""
    found, room, unvisited = [], _MOST_BYTES, [model]
    while unvisited:
        module = unvisited.pop()
        kind = FusedBlock if is_llama_block(module) else LaidOutLinear if is_linear(module) else None
        stand_in = kind(module, dtype, fits) if kind else None
        if stand_in and _FEWEST_BYTES <= stand_in.bytes <= room and stand_in.prepare():
            found.append(stand_in)
            room -= stand_in.bytes
        else:
            unvisited += [child for name, child in module.named_children() if not name.startswith("lora_")]
    return found
