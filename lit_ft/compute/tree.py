"""A padded batch as one flat row, with no padding and every shared prefix once.

The examples form a prefix tree. Laid out depth first, a token's descendants directly follow it, so a token sees
exactly the earlier tokens whose subtree has not ended yet.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Tensors, per_token


@dataclass
class Tree:
    source: np.ndarray
    """For each token of the row, its index in the flattened padded batch."""
    index: np.ndarray
    """For each cell of the padded batch, its token in the row, or -1 if it isn't computed."""
    depth: np.ndarray
    """For each token of the row, its position in its example."""
    end: np.ndarray
    """For each token of the row, where its subtree ends."""
    starts: list[int]
    """Where each example's own tokens begin."""
    real: int
    """How many tokens of the row belong to examples."""
    multiple: int = 1
    """What the row's length and all spans are multiples of."""
    outputs: np.ndarray | None = None
    """The only tokens of the row whose last hidden state is read, if that is known."""

    def __len__(self) -> int:
        return len(self.source)

    def flatten(self, padded: Tensor) -> Tensor:
        """(examples, width, ...) to (1, tokens, ...), with zeros for the tokens that round the row up."""
        row = padded.flatten(0, 1)[torch.from_numpy(self.source).to(padded.device)]
        row[self.real :] = 0
        return row[None]

    def after(self, prefix: int) -> "Tree":
        """The row with this many tokens before it, which all examples begin with. It serves for attention alone."""
        before = np.arange(prefix)
        return replace(
            self,
            source=np.concatenate([before, self.source]),
            depth=np.concatenate([before, self.depth + prefix * (np.arange(len(self)) < self.real)]),
            end=np.concatenate([np.full(prefix, self.real), self.end]) + prefix,
            starts=[0, *(start + prefix for start in self.starts)],
            real=self.real + prefix,
        )

    def spans(self, size: int) -> list[tuple[int, int]]:
        """The row in spans of up to about `size` tokens. Short examples share a span; long ones are cut evenly."""
        cuts = [0]
        for start, stop in itertools.pairwise([*self.starts, len(self)]):
            if stop - cuts[-1] > size:
                cuts += np.linspace(start, stop, -(-(stop - start) // size), endpoint=False).tolist()
        rounded = {round(cut / self.multiple) * self.multiple for cut in cuts}
        return list(itertools.pairwise(sorted({*rounded, len(self)})))

    def keys_seen_by(self, start: int, stop: int) -> np.ndarray:
        """All the tokens that any token of a span attends to: the span itself, and its first token's ancestors."""
        return np.flatnonzero(self.end[:stop] > start)


def keys_of(inputs: Tensors) -> np.ndarray:
    """All that tells two tokens apart, as (examples, width, inputs)."""
    return torch.cat([torch.atleast_3d(value) for value in per_token(inputs).values()], -1).cpu().numpy()


def sorted_with_overlaps(keys: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, int]]:
    """The examples in an order in which each shares the most with the one before it, and how many tokens that is."""
    previous = keys[0, :0]
    for example in sorted(np.flatnonzero(lengths), key=lambda example: keys[example, : lengths[example]].tobytes()):
        own = keys[example, : lengths[example]]
        yield int(example), overlap(own, previous)
        previous = own


def overlap(first: np.ndarray, second: np.ndarray) -> int:
    both = min(len(first), len(second))
    differs = (first[:both] != second[:both]).any(-1)
    return int(differs.argmax()) if differs.any() else both


def build_tree(keys: np.ndarray, lengths: np.ndarray, multiple: int = 1) -> Tree:
    """Merge the first `lengths` tokens of each example. Two tokens are the same if all their `keys` are.

    Args:
        keys: (examples, width, any number of inputs).
        lengths: How many tokens of each example the loss needs.
        multiple: Round the row's length up to this, with tokens that nothing sees. An empty row gets that many,
            so that even a filler runs every layer, in step with the other ranks.
    """
    width = keys.shape[1]
    index = np.full(keys.shape[:2], -1)
    sources, starts, total, previous = [], [], 0, 0
    for example, shared in sorted_with_overlaps(keys, lengths):
        length = int(lengths[example])
        index[example, :shared] = index[previous, :shared]
        if shared < length:
            index[example, shared:length] = np.arange(total, total + length - shared)
            sources.append(example * width + np.arange(shared, length))
            starts.append(total)
            total += length - shared
        previous = example
    source = np.concatenate([*sources, np.zeros(-total % multiple if total else multiple, dtype=int)])
    end = np.arange(len(source)) + 1
    for row in np.flatnonzero(lengths):
        path = index[row, : lengths[row]]
        end[path] = np.maximum(end[path], path[-1] + 1)
    return Tree(source, index, source % width, end, starts, total, multiple)
