"""Filling blanks from left to right, with a whole forward pass for each. It needs no `generate` and no cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_ft.common.batch import IGNORE, Tensors, per_token, select_inputs
from lit_ft.common.errors import UsageError
from lit_ft.compute.network import Network
from lit_ft.generation.decoding import padded_right
from lit_ft.parallel import Backend

_WARPERS: dict[str, Any] = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
}
_SETTINGS = ("max_new_tokens", "do_sample", *_WARPERS)


def with_blanks(prompts: Tensors, count: int, context: int | None) -> Tensors:
    """Left-padded prompts as a right-padded batch, in which each is followed by blanks."""
    prompts = padded_right(prompts)
    lengths = prompts["attention_mask"].sum(1, keepdim=True)
    tokens = {**prompts, **{name: F.pad(value, (0, count)) for name, value in per_token(prompts).items()}}
    places = torch.arange(tokens["input_ids"].shape[1], device=lengths.device)
    real = places < (lengths + count).clamp(max=context or len(places))
    return {**tokens, "attention_mask": real.long(), "labels": torch.where(real & (places >= lengths), 0, IGNORE)}


def fill(
    network: Network, tokens: Tensors, settings: Mapping[str, Any], stop_ids: Sequence[int], backend: Backend
) -> list[list[int]]:
    """For each row, the tokens chosen at its labelled places, from the batch's `choices` if it has any."""
    if others := [name for name in settings if name not in _SETTINGS]:
        raise UsageError(
            f"model.generation.{others[0]} needs a model's own `generate`. Here there are {', '.join(_SETTINGS)}."
        )
    warp = LogitsProcessorList(
        kind(float(settings[n]) if n != "top_k" else settings[n]) for n, kind in _WARPERS.items() if settings.get(n)
    )
    ids, blank = tokens["input_ids"].clone(), tokens["labels"] != IGNORE
    chosen: list[list[int]] = [[] for _ in ids]
    # Where weights are sharded, a rank that has finished keeps the others company.
    while float(backend.all_reduce(blank.sum()) if backend.shards_weights else blank.sum()):
        now = blank & (blank.cumsum(1) == 1)
        rows, places = now.nonzero().T
        sequences, width = rows.tolist() or [0], max(places.tolist(), default=0) + 1
        inputs = {name: value for name, value in tokens.items() if name != "labels"}
        wanted = F.pad(now[sequences, 1:width], (0, 1))
        hidden, head, *_ = network.states(select_inputs({**inputs, "input_ids": ids}, sequences, width), wanted)
        if not len(rows):
            continue
        scores = warp(ids[rows], _among(head(hidden).float(), tokens.get("choices")))
        ids[rows, places] = (
            torch.multinomial(scores.softmax(-1), 1)[:, 0] if settings["do_sample"] else scores.argmax(-1)
        )
        blank &= ~now
        for row, token in zip(rows.tolist(), ids[rows, places].tolist(), strict=True):
            if token in stop_ids:
                blank[row] = False
            else:
                chosen[row].append(token)
    return chosen


def _among(logits: Tensor, choices: Sequence[int] | None) -> Tensor:
    if choices is None:
        return logits
    index = torch.tensor(choices, device=logits.device)
    return torch.full_like(logits, -torch.inf).index_copy_(1, index, logits[:, index])
