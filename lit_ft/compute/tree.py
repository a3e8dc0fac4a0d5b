"""A padded batch as one packed sequence, with no padding between sequences and every shared prefix once.

The sequences form a prefix tree. It is laid out depth first, so a token's descendants directly follow it, and a token
attends to exactly the earlier tokens whose subtree has not ended yet. The sequences `a b c` and `a b d e` give

    token  a  b  c  d  e
    depth  0  1  2  2  3
    end    5  5  3  5  5

A branch is the run of tokens that one sequence adds to the tree: here `a b c`, and `d e`. A span is a run of packed
tokens whose attention is computed together.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Tensors, per_token_inputs


@dataclass
class Tree:
    """The layout of a packed sequence, and its mapping to and from a padded batch of shape (sequences, width)."""

    source: np.ndarray
    """(tokens,): each packed token's index in the flattened padded batch."""
    index: np.ndarray
    """(sequences, width): each position's index in the packed sequence, or -1 if it isn't computed."""
    depth: np.ndarray
    """(tokens,): each packed token's position in its own sequence."""
    subtree_end: np.ndarray
    """(tokens,): the index after each packed token's last descendant."""
    branch_starts: list[int]
    """The index at which each branch begins."""
    real_tokens: int
    """How many packed tokens belong to sequences. The rest are padding at the end, which no other token sees."""
    multiple: int = 1
    """The number of which the packed length and the lengths of all spans are multiples."""
    outputs: np.ndarray | None = None
    """The indices of the packed tokens whose last hidden state is read, if known. The last block may skip the rest."""

    def __len__(self) -> int:
        """Return the length of the packed sequence, with its padding."""
        return len(self.source)

    def pack(self, padded: Tensor) -> Tensor:
        """Pack a tensor of (sequences, width, ...) into (1, tokens, ...), with zeros for the padding at the end."""
        packed = padded.flatten(0, 1)[torch.from_numpy(self.source).to(padded.device)]
        packed[self.real_tokens :] = 0
        return packed[None]

    def with_prefix(self, prefix: int) -> "Tree":
        """Return the tree with `prefix` more tokens at its root, with which all sequences begin.

        Generation uses it to attend to a prefix that is in the KV cache already. The result serves only for attention:
        its `source`, `index` and `outputs` don't describe the longer sequences.
        """
        prefix_tokens = np.arange(prefix)
        is_real = np.arange(len(self)) < self.real_tokens
        return replace(
            self,
            source=np.concatenate([prefix_tokens, self.source]),
            depth=np.concatenate([prefix_tokens, np.where(is_real, self.depth + prefix, self.depth)]),
            subtree_end=np.concatenate([np.full(prefix, self.real_tokens), self.subtree_end]) + prefix,
            branch_starts=[0, *(start + prefix for start in self.branch_starts)],
            real_tokens=self.real_tokens + prefix,
        )

    def spans(self, size: int) -> list[tuple[int, int]]:
        """Cut the packed sequence into (start, stop) spans of up to about `size` tokens.

        Short branches share a span, and long ones are cut evenly.
        """
        cuts = [0]
        for start, stop in itertools.pairwise([*self.branch_starts, len(self)]):
            if stop - cuts[-1] > size:
                span_count = math.ceil((stop - start) / size)
                cuts += np.linspace(start, stop, span_count, endpoint=False).tolist()
        rounded_cuts = {round(cut / self.multiple) * self.multiple for cut in cuts}
        return list(itertools.pairwise(sorted({*rounded_cuts, len(self)})))

    def keys_seen_by(self, start: int, stop: int) -> np.ndarray:
        """Return the indices of the tokens that a span attends to: its first token's ancestors, and the span itself."""
        return np.flatnonzero(self.subtree_end[:stop] > start)


def token_keys(inputs: Tensors) -> np.ndarray:
    """Return each token's id and other per-token inputs, as (sequences, width, values per token).

    Two sequences share a prefix only as far as all these values agree. They have nothing to do with attention's keys.
    """
    return torch.cat([torch.atleast_3d(value) for value in per_token_inputs(inputs).values()], -1).cpu().numpy()


def sort_by_prefix(keys: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield each non-empty sequence's index, and how many leading tokens it shares with the one yielded before it.

    `keys` is from `token_keys`, and `lengths` has each sequence's number of tokens.
    The order is lexicographic, so no earlier sequence shares more with it than the previous one does.
    """

    def tokens_of(sequence: int) -> np.ndarray:
        return keys[sequence, : lengths[sequence]]

    previous_tokens = keys[0, :0]
    for sequence in sorted(np.flatnonzero(lengths).tolist(), key=lambda sequence: tokens_of(sequence).tobytes()):
        tokens = tokens_of(sequence)
        yield sequence, common_prefix_length(tokens, previous_tokens)
        previous_tokens = tokens


def common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many leading tokens two sequences share. Each is (tokens, values per token)."""
    shorter = min(len(first), len(second))
    differs = (first[:shorter] != second[:shorter]).any(-1)
    return int(differs.argmax()) if differs.any() else shorter


def build_tree(keys: np.ndarray, lengths: np.ndarray, multiple: int = 1) -> Tree:
    """Merge the first `lengths` tokens of each sequence into a prefix tree.

    Args:
        keys: (sequences, width, values per token). Two tokens are the same if all their values are.
        lengths: How many tokens of each sequence the loss needs.
        multiple: Pad the packed length to a multiple of this. An empty tree gets that many padding tokens, so that even
            a rank with nothing to train on runs every layer, in step with the other ranks.
    """
    width = keys.shape[1]
    index = np.full(keys.shape[:2], -1)
    branch_sources = []
    starts = []
    real = 0
    previous = 0
    for sequence, shared in sort_by_prefix(keys, lengths):
        length = int(lengths[sequence])
        index[sequence, :shared] = index[previous, :shared]
        if shared < length:  # the sequence adds a branch
            index[sequence, shared:length] = np.arange(real, real + length - shared)
            branch_sources.append(sequence * width + np.arange(shared, length))
            starts.append(real)
            real += length - shared
        previous = sequence

    padding = -real % multiple if real else multiple
    source = np.concatenate([*branch_sources, np.zeros(padding, dtype=int)])

    # A token's subtree ends after the last token of any sequence that runs through it.
    end = np.arange(len(source)) + 1
    for sequence in np.flatnonzero(lengths).tolist():
        path = index[sequence, : lengths[sequence]]
        end[path] = np.maximum(end[path], path[-1] + 1)
    return Tree(source, index, source % width, end, starts, real, multiple)
