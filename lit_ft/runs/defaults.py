"""Where the commands and a sequence differ from a plain `Trainer`."""

from typing import Any

from lightning.pytorch import Callback

from lit_ft.callbacks.predictions import PredictionWriter
from lit_ft.common.options import listed


def default_epochs(options: Any) -> int | None:
    """One, if nothing else ends the run. Lightning's default is 1,000."""
    is_open = options.get("max_epochs") is None and options.get("max_steps", -1) == -1 and not options.get("max_time")
    return 1 if is_open else options.get("max_epochs")


def missing_writer(callbacks: Any) -> list[Callback]:
    return [] if any(isinstance(one, PredictionWriter) for one in listed(callbacks)) else [PredictionWriter()]
