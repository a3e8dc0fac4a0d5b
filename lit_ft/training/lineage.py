"""What has happened to a module's weights since it loaded them.

A module outlives its runs, as in a notebook. A later run must know whether it still has the weights from which a
checkpoint's run started, because a preference loss compares the model with those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lit_ft.checkpoints.record import RunRecord, Stage, Training, as_training
from lit_ft.models.digest import digest_of_values
from lit_ft.objectives.objective import Objective


@dataclass
class Lineage:
    """The stages that a module's weights have gone through in memory, and those that its objective saw."""

    stages: list[Stage] = field(default_factory=list)
    """It is empty while the weights are as they were loaded."""
    training: list[Training] | None = None
    """All the weights' stages as a model card tells them, those of their files too, once any are in memory."""
    _objective: Objective | None = None
    _stages_at_reference: list[Stage] | None = None

    def move_to(self, record: RunRecord) -> None:
        """Note that the weights are now those of a run, after the steps that its record gives."""
        self.stages = list(record.stages_in_memory or [])
        if record.steps:
            self.stages.append(record.stage)
        self.training = record.training if record.steps else record.training[:-1]

    def note_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Note that the weights now come from a state dict, of which nothing is known but its values."""
        self.stages = [Stage(objective=None, data=digest_of_values(state_dict), steps=0)]
        self.training = [as_training(self.stages[0])]

    def start_of(self, record: RunRecord) -> list[Stage]:
        """Return the stages after which a run started.

        A partial record doesn't say. They are then taken to be the present ones, up to any of that same run.
        """
        if record.stages_in_memory is not None:
            return record.stages_in_memory
        return [
            stage for stage in self.stages if (stage["objective"], stage["data"]) != (record.objective, record.data)
        ]

    def note_reference(self, objective: Objective) -> None:
        """Note that an objective has just taken the present weights as those that it compares the model with."""
        self._objective = objective
        self._stages_at_reference = list(self.stages)

    def reference_of(self, objective: Objective) -> list[Stage] | None:
        """Return the stages of the weights that an objective compares with, or None if it has yet to take any."""
        return self._stages_at_reference if objective is self._objective else None
