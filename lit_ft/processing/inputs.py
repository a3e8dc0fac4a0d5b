"""What a data module needs to know of a model and its objective."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import Vision


@dataclass
class InputSpec:
    """The facts about a model and its objective that decide how rows are encoded. None needs the weights."""

    tokenizer: PreTrainedTokenizerBase
    context_length: int | None = None
    vision: Vision | None = None
    rows: str = "examples"
    """The kind of rows that the objective takes."""
    stop_ids: Sequence[int] = ()
    """The end tokens that the model's config names."""
    sequence_parallel: int = 1
    """How many ranks share each training pass, and so get the same examples."""
    kept_columns: Sequence[str] = ()
    """The columns whose cells the objective wants in `Encoded.columns`. See `Objective.columns`."""
