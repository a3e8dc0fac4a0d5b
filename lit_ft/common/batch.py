"""The types that the packages share."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

IGNORE = -100
"""The label of a token that is not trained."""
BLANK = "?"
"""In the text of a query that is to be filled in, it stands for one token."""


@dataclass
class Encoded:
    """One sequence of tokens, as a collator receives it."""

    id: str | int
    input_ids: list[int]
    labels: list[int]
    """`input_ids` where they are trained and -100 elsewhere, not shifted."""
    extras: dict[str, list[int]] = field(default_factory=dict)
    """Further inputs with one value for each token, such as `position_ids`."""
    images: list[Any] = field(default_factory=list)
    """Its pictures. The extra `image_keys` has a picture's key at each of its tokens, and 0 elsewhere."""


Tensors = dict[str, Any]
"""What a collator returns: `input_ids`, `attention_mask`, `labels` if there is a loss, and any other model input."""


class Query(NamedTuple):
    """A row that generation is to answer."""

    place: int
    """Its place among the queries of its set, from 0."""
    id: str | int
    prompt: str
    target: str | None


class Batch(TypedDict):
    """One rank's share of a step, or of a round of evaluation."""

    tokens: NotRequired[Tensors]
    """Right-padded sequences with labels."""
    step_tokens: NotRequired[int]
    """The trained tokens of the whole optimizer step, over all micro-batches and ranks."""
    reference_tokens: NotRequired[int]
    """The same for its reference examples, which `tokens["is_reference"]` marks and `step_tokens` leaves out."""
    set: NotRequired[str]
    apart: NotRequired[bool]
    """Whether its set is left out of the loss over all sets."""
    prompts: NotRequired[Tensors]
    """Left-padded prompts: one for each query, or one filler if there is none. Prompts with blanks to fill are
    right-padded instead, with `labels` that mark the blanks and the `choices` for them."""
    queries: NotRequired[list[Query]]
    max_new_tokens: NotRequired[int]
    """A tighter limit than the model's own, for the report's samples."""


@dataclass
class Prediction:
    """What `Trainer.predict` returns for each row."""

    set: str
    place: int
    id: str | int
    prompt: str
    prediction: str
    target: str | None
    token_ids: list[int]
    images: tuple[str, ...] = ()
    """The paths of those that are files."""


class TokenScores(NamedTuple):
    """Sums over the trained tokens of a batch."""

    loss: Tensor
    """What is differentiated: every loss term, weighted."""
    terms: dict[str, Tensor]
    correct: Tensor
    tokens: int


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device to finish its work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def run_seed() -> int:
    """The seed given to `seed_everything`, or 0: ranks must agree on it even when nobody set one."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))
