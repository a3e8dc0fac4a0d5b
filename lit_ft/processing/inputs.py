"""What a data module needs to know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import Vision


@dataclass
class InputSpec:
    tokenizer: PreTrainedTokenizerBase
    context_length: int | None = None
    vision: Vision | None = None
    rows: str = "examples"
    """The kind of rows that its objective takes."""
    stop_ids: Sequence[int] = ()
    """The end tokens that its config names."""
    sequence_parallel: int = 1
    """How many ranks share each training pass, and so get the same examples."""
