"""What `Objective.prepare_step` is told about an optimizer step."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lit_ft.common.batch import Batch, Group
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.generation.sampler import Sampler


class StopBetweenSteps(UsageError):
    """An error that all ranks raise together while no step is under way, so that a fit can save before it ends."""


@dataclass
class StepContext:
    """One optimizer step as one rank sees it, before its groups are counted and collated.

    A *group* is the sequences of one row that a loss compares, or else a single one. A *position* is a group's place in
    the whole step. It is the same however the step is divided.
    """

    step: int
    """The number of optimizer steps that have been taken."""
    step_size: int
    """The number of groups that the data planned for the whole step, over all ranks."""
    positions: list[int]
    """The position of each group that `prepare_step` is given."""
    read_group: Callable[[int], Group]
    """Gives the group at any position, whichever rank it is assigned to."""
    collate: Callable[[list[Group]], Batch]
    """Pads groups into a batch that the objective can run itself, without the user's collator.

    An empty list gives a filler: one untrained token, with which a rank without work stays in step with the others.
    """
    engine: Engine
    """Runs the model. All ranks must use it together."""
    get_sampler: Callable[[], Sampler]
    repeat: int = 0
    """How many steps just before this one had the same groups, under `Objective.steps_per_batch`."""
    are_replayed: list[bool] = field(default_factory=list)
    """Whether each group that `prepare_step` is given comes from `data.replay`."""
    extra_totals: Counter[str] = field(default_factory=Counter)
    """Counts that this rank adds to the loss's divisors, for groups that it drops but that still count in the mean."""

    @property
    def sampler(self) -> Sampler:
        """A sampler of the model with its present weights. All ranks must use it together."""
        return self.get_sampler()

    def seed(self, index: int, sample: int = 0, turn: int = 0) -> int:
        """Return the seed of one sample of the group `groups[index]`, and of one turn of that sample.

        `groups` is the list that `prepare_step` is given, and `sample` numbers the completions drawn for one group. The
        seed depends on the run's seed, the step and the group's position, and not on ranks or accumulation.
        """
        entropy = [run_seed(), self.step, self.positions[index], sample, turn]
        [seed] = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
        return int(seed) >> 1  # 63 bits, so that it fits a signed integer
