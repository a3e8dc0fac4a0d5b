"""A micro-batch of long examples as several forward passes. The loss is a sum, so the gradient is the same."""

import math

import numpy as np
import torch

from lit_ft.common.batch import IGNORE, Tensors
from lit_ft.compute.tree import keys_of, per_token, sorted_with_overlaps


def default_budget(device: torch.device, dtype: torch.dtype) -> int:
    """On a CPU, the fixed cost of a pass is small beside this many tokens, and more would only take memory."""
    return 4096 // dtype.itemsize if device.type == "cpu" else 16384


def split_into_passes(tokens: Tensors, budget: int, packed: bool) -> list[Tensors]:
    """Passes of about equal size. An example is never divided, and a prefix that a pass shares is not counted."""
    ids = tokens["input_ids"]
    if ids.numel() <= budget or len(ids) == 1:
        return [tokens]
    lengths = tokens["attention_mask"].sum(1).cpu().numpy()
    if packed:
        order, overlaps = map(np.array, zip(*sorted_with_overlaps(keys_of(tokens), lengths), strict=True))
        costs = lengths[order] - np.maximum(overlaps, [*overlaps[1:], 0])
    else:
        order = np.argsort(-lengths, kind="stable")
        costs = lengths[order]
    passes = max(1, math.ceil(costs.sum() / budget))
    assigned = (np.cumsum(costs) - costs / 2) * passes // (costs.sum() + 1)  # by where each example's middle falls
    groups = [order[assigned == number] for number in np.unique(assigned)]
    return [select(tokens, group.tolist(), int(lengths[group].max())) for group in groups]


def weightless(tokens: Tensors) -> Tensors:
    """A pass of one token that trains nothing, for a rank that has fewer passes than another."""
    one = select(tokens, [0], 1)
    zeros = {name: torch.zeros_like(value) for name, value in per_token(one).items()}
    return {**one, **zeros, "labels": torch.full_like(one["labels"], IGNORE)}


def select(tokens: Tensors, examples: list[int], width: int) -> Tensors:
    """Some examples of a right-padded batch."""
    shape = tokens["input_ids"].shape

    def part(value: object) -> object:
        if isinstance(value, list):
            return [value[example] for example in examples]
        if isinstance(value, torch.Tensor):
            return value[examples, :width] if value.shape[:2] == shape else value[examples]
        return value

    return {name: part(value) for name, value in tokens.items()}
