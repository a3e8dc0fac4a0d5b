"""A causal convolution and a linear recurrence along the branches of a packed row.

The recurrence is chunkwise, as in Gated DeltaNet (Yang et al. 2025). Each example is cut into chunks from its start,
and examples that agree up to a chunk's end share it. So the chunks form a tree too: each has its parent's last state.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft.common.batch import upload
from lit_ft.compute.tree import Tree

_SIZES, _SIZES_ELSEWHERE = {"cpu": (32, 16)}, (64, 32, 16)  # smaller chunks are more steps, and a GPU pays for each
_MOST_PADDING = 1.5  # beyond this, the next size is taken
_MOST_KEPT_PADDING = 2  # beyond this, the chunks are computed again in backward
_LEAST_LOG_DECAY = -40.0  # nothing is left in fp32, and below it a CPU is slowed by denormal numbers


class Mixing(Protocol):
    """Knows which tokens of a row follow which."""

    def convolve(self, layer: nn.Conv1d, row: Tensor) -> Tensor: ...

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor: ...


class TreeMixing:
    def __init__(self, tree: Tree, device: torch.device, keep: Callable[[Tensor], None] | None = None) -> None:
        """Each call gives `keep` what the examples need to go on from their ends."""
        self._tree, self._device, self._keep = tree, device, keep
        self._windows = cache(partial(Windows, tree, device=device))

    @cached_property
    def _chunks(self) -> "Chunks":
        return Chunks(self._tree, self._device, self._keep)

    def convolve(self, layer: nn.Conv1d, row: Tensor) -> Tensor:
        width = layer.kernel_size[0]
        if self._keep:
            lengths = (self._tree.index >= 0).sum(1)
            last = tokens_before(self._tree, np.arange(len(lengths)), lengths, width - 1)
            self._keep(F.pad(row, (0, 0, 0, 1))[upload(torch.from_numpy(last), self._device)])
        return self._windows(width).convolve(layer, row)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        repeats = self._chunks.padding > _MOST_KEPT_PADDING and torch.is_grad_enabled()
        scan = partial(checkpoint, self._chunks.scan, use_reentrant=False) if repeats else self._chunks.scan
        return scan(query, key, value, log_decay, beta)


def tokens_before(tree: Tree, examples: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
    """Their places in the row. Before an example's start it is the place after the row, for a token of zeros."""
    depths = positions[:, None] + np.arange(-count, 0)
    return np.where(depths < 0, len(tree), tree.index[examples[:, None], depths.clip(min=0)])


class Windows:
    """The row with each branch's earlier tokens before it, so that one plain convolution serves all."""

    def __init__(self, tree: Tree, width: int, device: torch.device) -> None:
        starts, before, tokens = np.array(tree.starts or [0]), width - 1, np.arange(len(tree))
        earlier = tokens_before(tree, tree.source[starts] // tree.index.shape[1], tree.depth[starts], before)
        index = np.insert(tokens, starts.repeat(before), earlier.ravel())
        self._index = upload(torch.from_numpy(np.pad(index, (0, -len(index) % tree.multiple))), device)
        self._places = upload(torch.from_numpy(tokens + before * (starts.searchsorted(tokens, "right") - 1)), device)

    def convolve(self, layer: nn.Conv1d, row: Tensor) -> Tensor:
        """From and to (tokens, channels). As an image with its channels last, the row needs no transposing."""
        image = F.pad(row.to(layer.weight.dtype), (0, 0, 0, 1)).index_select(0, self._index)[None, None]
        output = F.conv2d(image.permute(0, 3, 1, 2), layer.weight[:, :, None], layer.bias, groups=row.shape[1])
        return output.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self._places)


class _Level(NamedTuple):
    """The chunks that start at one depth."""

    chunks: int
    parents: Tensor | None
    """Each one's place in the level before, unless that is its own place."""
    ends: tuple[Tensor, Tensor] | None
    """The examples that end here and their chunks, if their last states are wanted."""


class Chunks:
    def __init__(self, tree: Tree, device: torch.device, keep: Callable[[Tensor], None] | None = None) -> None:
        """Each scan calls `keep` with the examples' last states, as (examples, groups, heads, value size, key size)."""
        owners = slice(None) if keep else np.unique(tree.source[: tree.real] // tree.index.shape[1])
        paths = tree.index[owners] if tree.real else np.zeros((1, 1), dtype=int)

        def indices(array: np.ndarray) -> Tensor:
            return upload(torch.from_numpy(array), device)

        lengths, paths = (paths >= 0).sum(1), np.maximum.accumulate(paths, 1)  # padded with each one's last token
        for size in _SIZES.get(device.type, _SIZES_ELSEWHERE):
            cut = np.pad(paths, ((0, 0), (0, -paths.shape[1] % size)), "edge").reshape(len(paths), -1, size)
            if len(np.unique(cut[:, :, -1])) * size <= _MOST_PADDING * len(tree):
                break
        levels, found, places = list[_Level](), [], np.zeros(len(paths), dtype=int)
        for level in range(-(-lengths.max() // size)):
            live = np.flatnonzero(lengths > level * size)
            _, first, own = np.unique(cut[live, level, -1], return_index=True, return_inverse=True)
            parents, places[live] = places[live[first]], own
            is_moved = level and not np.array_equal(parents, np.arange(levels[-1].chunks))
            ending = live[lengths[live] <= (level + 1) * size]
            ends = (indices(ending), indices(places[ending])) if keep and len(ending) else None
            levels.append(_Level(len(first), indices(parents) if is_moved else None, ends))
            found.append(cut[live[first], level])
        tokens, cells = np.concatenate(found), np.zeros(len(tree), dtype=int)
        cells[: max(1, tree.real)] = np.unique(tokens, return_index=True)[1]
        self._levels, self._tokens, self._keep, self._examples = levels, indices(tokens), keep, len(paths)
        self._cells = indices(cells)
        """For each token of the row, its first place among the chunks' tokens."""
        self.padding = tokens.size / len(tree)

    def _spread(self, row: Tensor) -> Tensor:
        """(tokens, ...) to (chunks, a chunk's tokens, ...), in fp32."""
        return row.index_select(0, self._tokens.flatten()).unflatten(0, self._tokens.shape).float()

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None = None) -> Tensor:
        """Each token decays the state, adds `value` ⊗ `key` to it, and reads it with `query`.

        With `beta`, it is the delta rule: what is added is that share of the value that the key doesn't read already.
        All are (tokens, heads, ...). Queries and keys may have fewer heads, each for a group.
        """
        groups = key.shape[1]

        def by_head(row: Tensor) -> Tensor:
            """As (chunks, groups, heads of a group, size, tokens), a group's heads can be read as one matrix."""
            return self._spread(row.view(*row.shape[:2], -1)).movedim(1, -1).contiguous().unflatten(1, (groups, -1))

        with torch.autocast(value.device.type, enabled=False):
            query, key = (self._spread(row).transpose(1, 2).contiguous() for row in (query, key))
            chunks, log_decay = by_head(value), by_head(log_decay)
            if self._keep:  # padding must leave the state as it is
                is_real = self._tokens.diff(prepend=self._tokens[:, :1] - 1)[:, None] > 0
                key, log_decay = key * is_real[..., None], log_decay * is_real[:, None, None]
                last = key.new_empty(self._examples, *chunks.shape[1:-1], key.shape[-1])
            # Summed from each token on: the difference of two running totals would lose digits.
            between = _exp(log_decay.expand(-1, -1, -1, key.shape[2], -1).triu(1).cumsum(-1)).triu()
            scores, until_end = (key @ query.mT)[:, :, None] * between, between[..., None, :, -1]
            parts = [query, key, chunks, scores, _exp(log_decay.cumsum(-1)), until_end]
            if beta is not None:
                shares = by_head(beta)
                system, diagonal = (key @ key.mT)[:, :, None] * between * shares, shares.squeeze(3).diag_embed()
                parts.append(
                    torch.linalg.solve_triangular(system, diagonal, upper=True, left=False, unitriangular=True)
                )
            sizes, outputs, state = [level.chunks for level in self._levels], [], None
            for level, *own in zip(self._levels, *(part.split(sizes) for part in parts), strict=True):
                if state is not None and level.parents is not None:
                    state = state.index_select(0, level.parents)
                output, state = _step(state, level is self._levels[-1] and not self._keep, *own)
                outputs.append(output)
                if state is not None and level.ends:
                    last[level.ends[0]] = state[level.ends[1]]
            if self._keep:
                self._keep(last)
            return torch.cat(outputs).movedim(-1, 1).flatten(0, 1).index_select(0, self._cells).view(value.shape)


def _exp(log_decay: Tensor) -> Tensor:
    return log_decay.clamp(min=_LEAST_LOG_DECAY).exp()


def times(heads: Tensor, matrix: Tensor) -> Tensor:
    """All heads of each group, as (any, groups, heads, size, other size), times that group's one matrix."""
    return (heads.flatten(2, 3) @ matrix).unflatten(2, heads.shape[2:4])


def _step(
    state: Tensor | None,
    is_last: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Tensor,
    since_start: Tensor,
    until_end: Tensor,
    corrections: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A level's outputs, and its states after it."""
    if corrections is not None:
        value = (value if state is None else value.addcmul(times(state, key.mT), since_start, value=-1)) @ corrections
    output = value @ scores if state is None else (value @ scores).addcmul(times(state, query.mT), since_start)
    if is_last:
        return output, None
    added = times(value * until_end, key)
    return output, added if state is None else added.addcmul(state, since_start[..., -1:])
