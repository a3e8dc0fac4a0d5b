"""The split of a micro-batch into several forward and backward passes, each of which fits in memory.

The loss is a sum, so the split doesn't change the gradient. A group is the sequences of one row that a loss compares,
such as a chosen and a rejected answer, or else a single sequence.
"""

import bisect
import itertools

import numpy as np

from lit_ft.common.batch import Batch, Tensors
from lit_ft.compute.tree import common_prefix_length, sort_by_prefix, token_keys


def split_into_passes(batch: Batch, budget: int, packed: bool, inputs: Tensors | None = None) -> list[Batch]:
    """Split a batch into few passes of about equal size, each of which computes at most `budget` tokens.

    A group is never split, so one that exceeds the budget is a pass by itself.

    Args:
        batch: The micro-batch.
        budget: The most tokens that a pass should compute.
        packed: Whether passes are packed as prefix trees, which compute no padding and each shared prefix once.
        inputs: The batch's inputs with any that the network adds, since those too decide which prefixes are shared.
    """
    if batch.labels.numel() <= budget or len(batch) == 1:
        return [batch]

    planner = _PassPlanner(batch, packed, inputs or batch.inputs)
    pass_count = len(planner.fill(budget))
    if pass_count == 1:
        return [batch]

    # The lowest limit that needs no more passes makes them as even as they can be.
    even_limit = bisect.bisect_left(range(budget), True, key=lambda limit: len(planner.fill(limit)) <= pass_count)
    return [batch.select(sorted(sequences)) for sequences in planner.fill(even_limit)]


class _PassPlanner:
    """A batch's groups in the order in which they fill passes, with the tokens that each adds to a pass.

    For packed passes, sequences that share a prefix are neighbours. For padded ones, the longest come first.
    """

    def __init__(self, batch: Batch, packed: bool, inputs: Tensors) -> None:
        self._packed = packed
        self._lengths = lengths = batch.inputs["attention_mask"].sum(1).numpy()
        keys = token_keys(inputs)
        if packed:
            order = [sequence for sequence, _ in sort_by_prefix(keys, lengths)]
        else:
            order = list(np.argsort(-lengths, kind="stable"))

        sequences_by_group: dict[int, list[int]] = {}
        for sequence in order:
            sequences_by_group.setdefault(batch.groups[sequence], []).append(sequence)
        self._groups = list(sequences_by_group.values())

        self._shared_tokens: dict[int, int] = {}
        """For each sequence, how many leading tokens it shares with the one before it."""
        if packed:
            for previous, sequence in itertools.pairwise(itertools.chain.from_iterable(self._groups)):
                self._shared_tokens[sequence] = common_prefix_length(
                    keys[previous, : lengths[previous]], keys[sequence, : lengths[sequence]]
                )
        self._added_tokens = [
            sum(int(lengths[sequence]) - self._shared_tokens.get(sequence, 0) for sequence in group)
            for group in self._groups
        ]

    def fill(self, limit: int) -> list[list[int]]:
        """Fill passes greedily with whole groups, up to `limit` tokens each, and return each pass's sequences."""
        passes: list[list[int]] = []
        packed_tokens = 0
        for group, added in zip(self._groups, self._added_tokens, strict=True):
            if passes and self._size_with(passes[-1], group, packed_tokens + added) <= limit:
                passes[-1] += group
                packed_tokens += added
            else:
                passes.append(list(group))
                # A new pass computes again the prefix that it shares with the pass before.
                packed_tokens = added + self._shared_tokens.get(group[0], 0)
        return passes

    def _size_with(self, sequences: list[int], group: list[int], packed_tokens: int) -> int:
        """Return how many tokens a pass of `sequences` computes once `group` joins it.

        That is `packed_tokens` if passes are packed. Otherwise all are padded to the first sequence, the longest.
        """
        if self._packed:
            return packed_tokens
        return (len(sequences) + len(group)) * self._lengths[sequences[0]]
