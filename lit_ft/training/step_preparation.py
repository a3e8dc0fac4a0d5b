"""The micro-batches of a step whose objective overrides `prepare_step` or `counts`.

A group is the sequences of one row that a loss compares. A stream is the groups that are there for one loss: the main
stream is the training data, and a callback may add another. A total is a count over the whole step that a loss is
divided by, such as the number of trained tokens.
"""

from collections import Counter
from typing import NamedTuple

from lit_ft.common.batch import MAIN, Batch, Group, Totals
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.data.sampling.loaders import StepShare
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Sampler
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.step_context import StepContext


class _RankReport(NamedTuple):
    """What each rank tells the others about the groups that it has prepared."""

    totals: dict[str, Counter[str]]
    """The rank's totals of each stream."""
    tokens_hash: int | None
    """A hash of its groups' tokens, under sequence parallelism, where other ranks must have the same."""


class StepPreparation:
    """Has an objective prepare each step's groups, and then collates them and counts the step's totals.

    Args:
        engine: The trained model.
        objective: The objective of the main stream.
        sequence_parallel: How many adjacent ranks each sequence is split over. They all have the same groups.
    """

    def __init__(self, engine: Engine, objective: Objective, sequence_parallel: int) -> None:
        self._engine = engine
        self._objective = objective
        self._sequence_parallel = sequence_parallel
        self._sampler: Sampler | None = None

    def micro_batches(self, share: StepShare, step: int) -> list[Batch]:
        """Return this rank's micro-batches of a step, with the totals of all ranks. All ranks call this together.

        `share` says which of the step's groups fall to this rank, and `step` is the step's number.
        """
        context = StepContext(
            step=step,
            step_size=len(share.step_groups),
            positions=list(share.positions),
            read_group=share.read_group,
            collate=share.pad,
            engine=self._engine,
            get_sampler=self._get_sampler,
            repeat=share.repeat,
            are_replayed=[share.step_groups[position].is_replayed for position in share.positions],
        )
        groups = self._objective.prepare_step([share.read_group(position) for position in share.positions], context)
        self._check_groups(groups)

        batches = share.micro_batches(groups)
        totals = {stream: Counter[str]() for stream in (MAIN, *share.other_streams)}
        for batch in batches:
            for stream, stream_totals in totals.items():
                stream_totals.update(batch.in_stream(stream).totals)
        totals[MAIN].update(context.extra_totals)

        tokens_hash = _hash_tokens(groups) if self._sequence_parallel > 1 else None
        step_totals = self._sum_over_ranks(_RankReport(totals, tokens_hash))
        for batch in batches:
            batch.step_totals = step_totals
        return batches

    def _get_sampler(self) -> Sampler:
        """Return the sampler that generates from the trained model. It is made when an objective first asks."""
        if self._sampler is None:
            self._sampler = LocalSampler(self._engine)
        return self._sampler

    def _check_groups(self, groups: object) -> None:
        """Refuse a result of `prepare_step` that is not a list of groups, each with at least one sequence."""
        if not isinstance(groups, list) or not all(isinstance(group, list) and group for group in groups):
            raise UsageError(
                f"{type(self._objective).__name__}.prepare_step must return a list of groups, "
                "each a list of one or more sequences."
            )

    def _sum_over_ranks(self, report: _RankReport) -> dict[str, Totals]:
        """Return each stream's totals over all ranks. Sequence-parallel ranks with the same groups count once."""
        reports = self._engine.backend.all_gather_object(report)
        step_totals = {stream: Counter[str]() for stream in report.totals}
        for first_rank in range(0, len(reports), self._sequence_parallel):
            first, *sharing = reports[first_rank : first_rank + self._sequence_parallel]
            if any(other != first for other in sharing):
                raise UsageError(
                    f"{type(self._objective).__name__}.prepare_step gave different groups to ranks that share their "
                    "passes under model.sequence_parallel. Draw its random numbers from context.seed."
                )
            for stream, stream_totals in step_totals.items():
                stream_totals.update(first.totals[stream])
        return {stream: dict(stream_totals) for stream, stream_totals in step_totals.items()}


def _hash_tokens(groups: list[Group]) -> int:
    """Return Python's hash of the groups' ids and labels, which for whole numbers is the same in every process."""
    return hash(tuple((*sequence.input_ids, *sequence.labels) for group in groups for sequence in group))
