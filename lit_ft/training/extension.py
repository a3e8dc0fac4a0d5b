"""What a callback may tell a run about itself, so that the run needs to know no callback by name."""

from typing import ClassVar, Protocol, runtime_checkable

from lightning.pytorch import Trainer

from lit_ft.common.batch import EvalBatch, Prediction


class Extension:
    """A mixin for the callbacks that lit-ft offers to users.

    Such a callback keeps each argument of its constructor under the same name, so that a config can be written for it.
    """

    guard_name: ClassVar[str | None] = None
    """What a model card calls the callback, if it guards against catastrophic forgetting."""

    @property
    def weight_copies(self) -> int:
        """How many fp32 copies of the trainable weights the callback keeps, for the memory estimate."""
        return 0

    @property
    def distills_from_snapshot(self) -> bool:
        """Whether one of those copies runs as a teacher in each training pass, for the memory estimate."""
        return False


@runtime_checkable
class KeepsTestAnswers(Protocol):
    """A callback that is given the answers of the tests within a fit, which are no loops of Lightning's."""

    def add_test_answers(self, trainer: Trainer, batch: EvalBatch, answers: list[Prediction], is_start: bool) -> None:
        """Take a batch's answers, of the starting model or of the result. All ranks call this together."""

    def finish_test_answers(self, trainer: Trainer) -> None:
        """Act once all the sets have been answered."""


@runtime_checkable
class ActsBetweenSteps(Protocol):
    """A callback with a hook at the one point where a run may be saved, rolled back or stopped."""

    def between_steps(self, trainer: Trainer) -> None:
        """Act after an optimizer step and its validation and checkpoint, and once before the first step."""
