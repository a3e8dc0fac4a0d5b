"""The defaults in which the commands and a task sequence differ from a plain `Trainer`."""

from collections.abc import Sequence
from typing import Any, Protocol

from lightning.pytorch import Callback

from lit_ft.callbacks.predictions import PredictionWriter
from lit_ft.common.options import as_list


class TrainerOptions(Protocol):
    """The arguments of a `Trainer` by name, in a dict or in the command line's namespace."""

    def get(self, name: str, default: object, /) -> Any:
        """Return the argument called `name`, or `default` if it is not set."""


def default_epochs(options: TrainerOptions) -> int | None:
    """Return the `max_epochs` to train with: the user's, or 1 if no option ends the run.

    Lightning's own default is 1,000 epochs.
    """
    max_epochs = options.get("max_epochs", None)
    has_step_limit = options.get("max_steps", -1) != -1
    if max_epochs is not None or has_step_limit or options.get("max_time", None):
        return max_epochs
    return 1


def missing_prediction_writer(callbacks: Sequence[Callback] | Callback | None) -> list[Callback]:
    """Return the callbacks to add so that predictions are saved: a `PredictionWriter`, unless there is one already."""
    if any(isinstance(callback, PredictionWriter) for callback in as_list(callbacks)):
        return []
    return [PredictionWriter()]
