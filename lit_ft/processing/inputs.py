"""What a data module needs to know of a model and its objective, which is the loss that it is trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import Vision
from lit_ft.processing.tool_turns import OfferedTools


class ScoredInputs(NamedTuple):
    """What decides how the rows of a classifier or a reward model are read."""

    labels: Sequence[str]
    """The classes, if the user has listed them."""
    is_reward_model: bool
    """Whether the model is one already."""


@dataclass
class InputSpec:
    """The facts about a model and its objective that decide how rows are encoded. They need no weights loaded."""

    tokenizer: PreTrainedTokenizerBase
    context_length: int | None = None
    vision: Vision | None = None
    """The model's image processing, or None for a text model."""
    rows: str = "examples"
    """The kind of rows that the objective takes: `examples`, preference `pairs`, or `verdicts` (unpaired ones)."""
    stop_ids: Sequence[int] = ()
    """The end tokens that the model's config names."""
    sequence_parallel: int = 1
    """The degree of sequence parallelism: how many ranks split the same examples' tokens between them."""
    kept_columns: Sequence[str] = ()
    """The columns whose cells the objective wants in `Encoded.columns`. See `Objective.columns`."""
    offered_tools: OfferedTools | None = None
    """The tools that a data module's prompts show in place of their rows' own, if the objective runs the calls."""
    scored: ScoredInputs | None = None
    """It is set if the model has a score head, and generates nothing."""
