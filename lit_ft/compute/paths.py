"""Convolution and recurrent layers on a prefix tree.

They mix neighbouring tokens, so they are given each example's own path. Their projections, like the rest of the model,
run once on the packed row.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.common.batch import upload
from lit_ft.common.overrides import Override, new_forward, overriding
from lit_ft.compute.activation_checkpointing import repeated_in_backward
from lit_ft.compute.tree import Tree
from lit_ft.models.structure import blocks_of, decoder_of

_MOST_CELLS_PER_TOKEN = 1.5  # beyond this, the paths are computed again in backward, a few at a time
_SHORTEST_SHARE = 0.6  # of its batch's width; a shorter path starts another batch


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """The layers of the blocks that have a convolution, which recurrent layers start with too."""
    layers = (layer for block in blocks_of(decoder_of(model)) for layer in block.modules() if layer is not block)
    return [layer for layer in layers if any(isinstance(child, nn.Conv1d) for child in layer.children())]


def on_paths(mixers: Sequence[nn.Module], tree: Tree, device: torch.device) -> Iterator[Override]:
    paths = _Paths(tree, device) if mixers else None
    return (new_forward(mixer, partial(_forward, paths, mixer.forward)) for mixer in mixers if paths)


class _Paths:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        owners, lengths = tree.source // tree.index.shape[1], (tree.index >= 0).sum(1).clip(min=1)
        most, batches = _MOST_CELLS_PER_TOKEN * len(tree), list[list[int]]()
        for owner in sorted(np.unique(owners[: max(1, tree.real)]), key=lambda owner: -lengths[owner]):
            width = lengths[batches[-1][0]] if batches else np.inf
            if lengths[owner] + 16 < _SHORTEST_SHARE * width or (len(batches[-1]) + 1) * width > most:
                batches.append([])
            batches[-1].append(owner)
        starts, cells, self.batches = np.zeros(len(lengths), dtype=int), 0, list[Tensor]()
        for own in batches:
            index = tree.index[own, : lengths[own[0]]].clip(min=0)  # no token sees the padding after it
            starts[own], cells = cells + index.shape[1] * np.arange(len(own)), cells + index.size
            self.batches.append(upload(torch.from_numpy(index), device))
        self.cells = upload(torch.from_numpy(starts[owners] + tree.depth), device)
        """For each token of the row, its cell in the batches, one after another."""
        self.repeats = cells > most


class _StandIn:
    """A layer with another way of being called."""

    def __init__(self, layer: nn.Module, call: Callable[[Tensor], Tensor]) -> None:
        self._layer, self._call = layer, call

    def __call__(self, x: Tensor) -> Tensor:
        return self._call(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _forward(
    paths: _Paths, own: Callable[..., Tensor], mixer: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    layers = {name: layer for name, layer in mixer.named_children() if name.startswith(("in_proj", "out_proj"))}
    last, deferred = layers.pop("out_proj", None), list[Tensor]()
    projected = [layer(hidden_states) for layer in layers.values()]
    kwargs |= {"attention_mask": None} if "attention_mask" in kwargs else {}

    def run(index: Tensor, hidden: Tensor, *projections: Tensor) -> Tensor:
        def spread(row: Tensor) -> Tensor:
            return row[0].index_select(0, index.flatten()).unflatten(0, index.shape)

        def project(layer: nn.Module, known: Tensor, x: Tensor) -> Tensor:
            return spread(known) if x is padded else layer(x)

        def defer(x: Tensor) -> Tensor:
            deferred.append(index)
            return x

        padded, pairs = spread(hidden), zip(layers.items(), projections, strict=True)
        stand_ins = {name: _StandIn(layer, partial(project, layer, known)) for (name, layer), known in pairs}
        stand_ins |= {"out_proj": _StandIn(last, defer)} if last else {}
        with overriding((mixer, name, one) for name, one in stand_ins.items()):
            return own(padded, *args, **kwargs).flatten(0, 1)

    one = partial(repeated_in_backward, mixer, run) if paths.repeats and torch.is_grad_enabled() else run
    row = torch.cat([one(index, hidden_states, *projected) for index in paths.batches]).index_select(0, paths.cells)
    return last(row[None]) if last and deferred else row[None]  # a fused kernel may have read its weight instead
