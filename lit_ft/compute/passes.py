"""A micro-batch of long examples as several forward passes. The loss is a sum, so the gradient is the same."""

import math

import numpy as np
import torch

from lit_ft.common.batch import Batch
from lit_ft.compute.tree import keys_of, sorted_with_overlaps


def default_budget(device: torch.device, dtype: torch.dtype) -> int:
    """On a CPU, the fixed cost of a pass is small beside this many tokens, and more would only take memory."""
    return 4096 // dtype.itemsize if device.type == "cpu" else 16384


def split_into_passes(batch: Batch, budget: int, packed: bool) -> list[Batch]:
    """Passes of about equal size. A group is never divided, and a prefix that a pass shares is not counted."""
    if batch.labels.numel() <= budget or len(batch) == 1:
        return [batch]
    lengths = batch.inputs["attention_mask"].sum(1).numpy()
    if packed:
        order, overlaps = map(np.array, zip(*sorted_with_overlaps(keys_of(batch.inputs), lengths), strict=True))
        costs = lengths[order] - np.maximum(overlaps, [*overlaps[1:], 0])
    else:
        order = np.argsort(-lengths, kind="stable")
        costs = lengths[order]
    passes = max(1, math.ceil(costs.sum() / budget))
    of_group = np.zeros(batch.groups.max() + 1)
    of_group[batch.groups[order]] = (np.cumsum(costs) - costs / 2) * passes // (costs.sum() + 1)
    assigned = of_group[batch.groups]
    return [batch.select(np.flatnonzero(assigned == number)) for number in np.unique(assigned)]
