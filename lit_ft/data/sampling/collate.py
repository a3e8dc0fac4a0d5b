"""Padding of sequences into ordinary batches. The tokenizer's own padding, and so its state, is never involved."""

from collections.abc import Callable

import numpy as np
import torch

from lit_ft.common.batch import IGNORE, Encoded, Tensors

Collator = Callable[[list[Encoded], int], Tensors]
"""A function from sequences and the id of the pad token to a model's padded inputs."""


def pad_right(sequences: list[Encoded], pad_id: int) -> Tensors:
    """Return the model's inputs and the labels, padded on the right, for a loss.

    Padding is masked by its position and never by its id, because the pad token is often the end token too.
    """
    inputs = _pad_inputs(sequences, pad_id, on_left=False)
    return {**inputs, "labels": _pad([sequence.labels for sequence in sequences], IGNORE, on_left=False)}


def pad_left(sequences: list[Encoded], pad_id: int) -> Tensors:
    """Return the model's inputs padded on the left, so that generation continues every prompt at the same position."""
    return _pad_inputs(sequences, pad_id, on_left=True)


def filler_like(sequence: Encoded) -> Encoded:
    """Return one text token that trains nothing, with the same kinds of inputs as a real sequence.

    It keeps a rank that has no examples in step with the others.
    """
    image_keys = sequence.extras.get("image_keys") or [0]
    has_text = 0 in image_keys and bool(sequence.input_ids)
    token = sequence.input_ids[image_keys.index(0)] if has_text else 0
    return Encoded("", [token], [IGNORE], {name: [0] for name in sequence.extras})


def _pad_inputs(sequences: list[Encoded], pad_id: int, on_left: bool) -> Tensors:
    """Return the ids, the attention mask and any other per-token inputs, each (sequences, width), and any images."""
    inputs: Tensors = {
        "input_ids": _pad([sequence.input_ids for sequence in sequences], pad_id, on_left),
        "attention_mask": _pad([[1] * len(sequence.input_ids) for sequence in sequences], 0, on_left),
    }
    for name in sequences[0].extras:
        inputs[name] = _pad([sequence.extras[name] for sequence in sequences], 0, on_left)
    if any(sequence.images for sequence in sequences):
        inputs["images"] = [sequence.images for sequence in sequences]
    return inputs


def _pad(lists: list[list[int]], pad_value: int, on_left: bool) -> torch.Tensor:
    """Return lists of numbers as one matrix, (lists, length of the longest)."""
    width = max(map(len, lists))
    padded = np.full((len(lists), width), pad_value, dtype=np.int64)
    for matrix_row, values in zip(padded, lists, strict=True):
        start = width - len(values) if on_left else 0
        matrix_row[start : start + len(values)] = values
    return torch.from_numpy(padded)
