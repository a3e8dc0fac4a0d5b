"""A micro-batch of long examples as several forward passes. The loss is a sum, so the gradient is the same."""

import bisect
import itertools

import numpy as np

from lit_ft.common.batch import Batch
from lit_ft.compute.tree import keys_of, overlap, sorted_with_overlaps


def split_into_passes(batch: Batch, budget: int, packed: bool) -> list[Batch]:
    """As few passes as compute at most `budget` tokens each, of about equal size. A larger group is a pass alone."""
    if batch.labels.numel() <= budget or len(batch) == 1:
        return [batch]
    lengths = batch.inputs["attention_mask"].sum(1).numpy()
    keys = keys_of(batch.inputs)
    order = [one for one, _ in sorted_with_overlaps(keys, lengths)] if packed else np.argsort(-lengths, kind="stable")
    members: dict[int, list[int]] = {}
    for sequence in order:
        members.setdefault(batch.groups[sequence], []).append(sequence)
    groups = list(members.values())
    sequences = [sequence for group in groups for sequence in group]
    pairs = itertools.pairwise(sequences) if packed else ()
    shared = {b: overlap(keys[a, : lengths[a]], keys[b, : lengths[b]]) for a, b in pairs}
    added = [sum(int(lengths[one]) - shared.get(one, 0) for one in group) for group in groups]

    def fill(limit: int) -> list[list[int]]:
        passes, tokens = list[list[int]](), 0
        for group, more in zip(groups, added, strict=True):
            if (
                passes
                and (tokens + more if packed else (len(passes[-1]) + len(group)) * lengths[passes[-1][0]]) <= limit
            ):
                passes[-1], tokens = passes[-1] + group, tokens + more
            else:  # a new pass computes again what it shares with the last
                passes, tokens = [*passes, group], more + shared.get(group[0], 0)
        return passes

    fewest = len(fill(budget))
    even = bisect.bisect_left(range(budget), True, key=lambda limit: len(fill(limit)) <= fewest)
    return [batch] if fewest == 1 else [batch.select(sorted(own)) for own in fill(even)]
