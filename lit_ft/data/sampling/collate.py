"""Sequences to ordinary padded batches. The tokenizer's own padding, and so its state, is never involved."""

from collections.abc import Callable

import numpy as np
import torch

from lit_ft.common.batch import IGNORE, Encoded, Tensors

Collator = Callable[[list[Encoded], int], Tensors]
"""Takes sequences and the id of the pad token."""


def pad_right(sequences: list[Encoded], pad_id: int) -> Tensors:
    """For a loss. Padding is masked by place, never by id: the pad token is often the end token too."""
    return {**_inputs(sequences, pad_id, left=False), "labels": _pad([s.labels for s in sequences], IGNORE, False)}


def pad_left(sequences: list[Encoded], pad_id: int) -> Tensors:
    """For generation, which continues every row from the same column."""
    return _inputs(sequences, pad_id, left=True)


def _inputs(sequences: list[Encoded], pad_id: int, left: bool) -> Tensors:
    return {
        "input_ids": _pad([s.input_ids for s in sequences], pad_id, left),
        "attention_mask": _pad([[1] * len(s.input_ids) for s in sequences], 0, left),
        **{name: _pad([s.extras[name] for s in sequences], 0, left) for name in sequences[0].extras},
        **({"images": [s.images for s in sequences]} if any(s.images for s in sequences) else {}),
    }


def _pad(rows: list[list[int]], value: int, left: bool) -> torch.Tensor:
    width = max(map(len, rows))
    padded = np.full((len(rows), width), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        start = width - len(row) if left else 0
        target[start : start + len(row)] = row
    return torch.from_numpy(padded)
