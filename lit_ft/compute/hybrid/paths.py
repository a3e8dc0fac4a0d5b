"""Any convolution or recurrent layer on a prefix tree, by giving it each example's own path.

Its projections, like the rest of the model, run once on the packed row. The prefix that saves the most is run once too,
and the paths go on from its state.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.common.batch import upload
from lit_ft.common.overrides import Override, new_forward, overriding
from lit_ft.compute.activation_checkpointing import repeated_in_backward
from lit_ft.compute.tree import Tree

_MOST_CELLS_PER_TOKEN = 1.5  # beyond this, the paths are computed again in backward, a few at a time
_SHORTEST_SHARE = 0.6  # of its batch's width; a shorter path starts another batch
_LEAST_SAVING = 1 / 8  # of the paths' tokens; for less, a prefix isn't worth a call of its own


def on_paths(mixers: Sequence[nn.Module], tree: Tree, device: torch.device) -> Iterator[Override]:
    paths = _Paths(tree, device, all(map(_goes_on_from_a_state, mixers))) if mixers else None
    return (new_forward(mixer, partial(_forward, paths, mixer.forward)) for mixer in mixers if paths)


def _goes_on_from_a_state(mixer: nn.Module) -> bool:
    """The kernel of the first Mamba, which has a `dt_proj`, passes no gradient through its last state."""
    return "cache" in inspect.signature(type(mixer).forward).parameters and not hasattr(mixer, "dt_proj")


def _best_prefix(tree: Tree, paths: np.ndarray) -> np.ndarray:
    """Its tokens in the row."""
    tokens = paths[paths >= 0]
    saved = (np.bincount(tokens, minlength=len(tree)) - 1) * (tree.depth + 1)
    if saved[last := saved.argmax()] <= max(0, _LEAST_SAVING * len(tokens)):
        return tokens[:0]
    return tree.keys_seen_by(last, last + 1)


class _Paths:
    def __init__(self, tree: Tree, device: torch.device, shares: bool) -> None:
        owners, lengths = tree.source // tree.index.shape[1], (tree.index >= 0).sum(1).clip(min=1)
        examples, most = np.unique(owners[: max(1, tree.real)]), _MOST_CELLS_PER_TOKEN * len(tree)
        prefix = _best_prefix(tree, tree.index[examples] if shares else examples[:0])
        skipped = len(prefix) * (tree.index[:, : len(prefix)] == prefix).all(1)
        lengths, batches = lengths - skipped, list[list[int]]()
        for owner in sorted(examples[lengths[examples] > 0], key=lambda owner: (skipped[owner], -lengths[owner])):
            first = batches[-1][0] if batches else None
            width = np.inf if first is None or skipped[first] != skipped[owner] else lengths[first]
            if lengths[owner] + 16 < _SHORTEST_SHARE * width or (len(batches[-1]) + 1) * width > most:
                batches.append([])
            batches[-1].append(owner)
        self.prefix = upload(torch.from_numpy(prefix)[None], device)
        self.batches: list[tuple[Tensor, bool]] = []
        """The tokens of some paths, and whether they follow the prefix."""
        starts, cells = np.zeros(len(lengths), dtype=int), len(prefix)
        for own in batches:
            start, width = skipped[own[0]], lengths[own[0]]
            index = tree.index[own, start : start + width].clip(min=0)  # no token sees the padding after it
            if start and width == 1:  # a single token would get a decoding kernel, which has no gradient
                index = index.repeat(2, 1)
            starts[own], cells = cells + index.shape[1] * np.arange(len(own)) - start, cells + index.size
            self.batches.append((upload(torch.from_numpy(index), device), bool(start)))
        places = (starts[owners] + tree.depth).clip(min=0)
        places[prefix] = np.arange(len(prefix))
        self.cells = upload(torch.from_numpy(places), device)
        """For each token of the row, its cell in the prefix and the batches, one after another."""
        self.repeats = cells > most


class _States:
    """Stands in for a mixer's cache. That of transformers writes in place, which would lose the gradient."""

    def __init__(self, before: "_States | None" = None, rows: int = 1) -> None:
        self._after: dict[object, Tensor] = {}
        self._before, self._rows = before._after if before else {}, rows

    def _get(self, kind: str, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        state = self._before.get((kind, state_idx))
        return None if state is None else state.expand(self._rows, *state.shape[1:]).contiguous()

    get_conv_state, get_recurrent_state = partialmethod(_get, "conv"), partialmethod(_get, "recurrent")

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        self._after["conv", state_idx] = x[..., -conv_kernel_size:]
        return x if (state := self.get_conv_state(layer_idx, state_idx)) is None else torch.cat([state, x], -1)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        self._after["recurrent", state_idx] = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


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

    def run(index: Tensor, states: Callable[[], _States] | None, hidden: Tensor, *projections: Tensor) -> Tensor:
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
            return own(padded, *args, **kwargs | ({"cache": states()} if states else {})).flatten(0, 1)

    one = partial(repeated_in_backward, mixer, run) if paths.repeats and torch.is_grad_enabled() else run
    after_prefix = _States()
    parts = [run(paths.prefix, lambda: after_prefix, hidden_states, *projected)] if paths.prefix.numel() else []
    for index, follows in paths.batches:
        states = partial(_States, after_prefix, len(index)) if follows else None
        parts.append(one(index, states, hidden_states, *projected))
    row = torch.cat(parts).index_select(0, paths.cells)
    return last(row[None]) if last and deferred else row[None]  # a fused kernel may have read its weight instead
