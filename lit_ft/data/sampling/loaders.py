"""One rank's batches. These are not `DataLoader`s, so Lightning adds no sampler that would repeat examples.

- A *group* is the sequences of a row that a loss compares, such as a preference pair, or else a single one.
- A *stream* names the loss that a group is there for: `MAIN` for the objective, or a callback's. It has nothing to do
  with *streaming* data, which is read as the run goes.
- A step's *totals* are the counts over all ranks and micro-batches, such as of trained tokens, that divide the loss.
- A *filler* is one untrained token, which a rank without work computes to stay in step with the others.
- A *query* is a row that generation is to answer.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from lit_ft.common.batch import BUILT_IN_TOTALS, FILLER, MAIN, Batch, Encoded, EvalBatch, Group, Totals, totals_of
from lit_ft.common.errors import UsageError
from lit_ft.data.sampling.collate import Collator, filler_like, pad_right
from lit_ft.data.sampling.plan import Plan, assign
from lit_ft.data.sampling.stream_record import StoredSummary
from lit_ft.data.sampling.workers import load_in_order
from lit_ft.data.sets import GroupInfo, SequenceSet
from lit_ft.processing.images import Vision

GroupsByMicroBatch = list[list[GroupInfo]]
"""One rank's groups of one stream in a step, for each of its micro-batches."""


class StreamingPosition(TypedDict):
    """How far streaming data has been read before a step, as a checkpoint stores it."""

    step: int
    place: tuple[int, int]
    """How many rows came before the step, and how many groups of the next row."""
    reshuffles: list[int]
    """For each rollback by early stopping, the number of rows after which the order was drawn anew."""
    digest: NotRequired[str]
    """The hash of the rows before the step. Older checkpoints lack this and the next two."""
    file_sizes: NotRequired[list[list[int]]]
    summaries: NotRequired[list[StoredSummary]]


@dataclass
class LoaderConfig:
    """Which rank this process is, and how it loads its batches."""

    batch_size: int
    pad_id: int
    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1
    workers: int = 0
    vision: Vision | None = None
    count_group: Callable[[Group], Totals] | None = None
    """The objective's `counts`, if it has totals of its own."""
    prepare_step: Callable[["StepShare"], list[Batch]] | None = None
    """What makes this rank's micro-batches of a step, if the objective must see the groups first."""

    @property
    def usable_workers(self) -> int:
        """The number of workers, or 0 if batches need the objective, which only the training process has."""
        return self.workers if self.count_group is None and self.prepare_step is None else 0

    def assign(self, groups: list[GroupInfo], batch_size: int) -> list[list[list[int]]]:
        """Return for each rank and micro-batch the indices of the groups that it computes."""
        return assign([group.tokens for group in groups], self.ranks, self.micro_batches, batch_size)

    def collate(self, collator: Collator, groups: list[Group], streams: list[str], like: Encoded) -> Batch:
        """Return groups as one batch, or a filler if there are none.

        Args:
            collator: Pads the sequences. A user's may also join or split them, where no loss tells them apart.
            groups: The groups to collate.
            streams: The stream of each group.
            like: Any real sequence, whose kinds of inputs a filler takes.
        """
        if not groups:
            groups = [[filler_like(like)]]
            streams = [FILLER]

        sequences = [sequence for group in groups for sequence in group]
        collated = collator(sequences, self.pad_id)
        collated_count = len(collated["input_ids"])
        if collated_count == len(sequences):
            batch = Batch.from_collated(collated, groups, streams)
            batch.group_counts = self._group_counts(groups, streams)
            return batch

        if len(sequences) > len(groups) or len(set(streams)) > 1:
            raise UsageError(
                "With pairs or reference data, a collator must return one row for each sequence, in order."
            )
        if self.count_group is not None or any(sequence.fields for sequence in sequences):
            raise UsageError("The objective reads or counts each sequence, so a collator must return one row for each.")
        return Batch.from_collated(collated, None, streams[:1] * collated_count)

    def _group_counts(self, groups: list[Group], streams: list[str]) -> Sequence[Totals]:
        """Return what each group adds to the objective's own totals. Only groups of the main stream add any."""
        if self.count_group is None:
            return ()

        counts = [
            self.count_group(group) if stream == MAIN else {} for group, stream in zip(groups, streams, strict=True)
        ]
        if taken_names := set(BUILT_IN_TOTALS) & set().union(*counts):
            raise UsageError(f"The objective's counts has {min(taken_names)!r}, which is a built-in total. Rename it.")
        return counts


@dataclass
class StepShare:
    """One rank's share of one optimizer step, before it is read and collated."""

    step_groups: Sequence[GroupInfo]
    """The main stream's groups in the whole step, over all ranks. A group's index here is its position."""
    positions: list[int]
    """The positions of this rank's groups, one micro-batch after another."""
    config: LoaderConfig
    collator: Collator
    like: Encoded
    """Any real sequence, whose kinds of inputs a filler takes."""
    other_streams: Mapping[str, GroupsByMicroBatch] = field(default_factory=dict)
    """This rank's groups of the streams that callbacks have added."""
    repeat: int = 0
    """How many steps just before this one had the same groups."""

    def read_group(self, position: int) -> Group:
        """Return the group at any position of the step."""
        return self.step_groups[position].read()

    def pad(self, groups: list[Group]) -> Batch:
        """Return groups as one batch for the objective to run itself, without the user's collator."""
        return replace(self.config, count_group=None).collate(pad_right, groups, [MAIN] * len(groups), self.like)

    def micro_batches(self, groups: list[Group]) -> list[Batch]:
        """Return the rank's micro-batches, given its groups of the main stream. They have no step totals yet.

        Their number is fixed, so they grow past the batch size if there are more groups than were planned.
        """
        size = max(self.config.batch_size, math.ceil(len(groups) / self.config.micro_batches))
        batches = []
        for number in range(self.config.micro_batches):
            batch_groups = groups[number * size : (number + 1) * size]
            streams = [MAIN] * len(batch_groups)
            for stream, groups_by_micro_batch in self.other_streams.items():
                batch_groups += [info.read() for info in groups_by_micro_batch[number]]
                streams += [stream] * len(groups_by_micro_batch[number])
            batches.append(self.config.collate(self.collator, batch_groups, streams, self.like))
        return batches

    def as_planned(self) -> list[Batch]:
        """Return the micro-batches of the groups at `positions`, unchanged. They have no step totals yet."""
        return self.micro_batches([self.read_group(position) for position in self.positions])


class Concatenated:
    """Several sets as one, with their groups numbered consecutively."""

    def __init__(self, sets: Sequence[SequenceSet]) -> None:
        self._sets = sets
        self._starts = np.cumsum([0, *map(len, sets)])

    def __len__(self) -> int:
        """Return the number of groups in all the sets."""
        return int(self._starts[-1])

    def group_info(self, number: int, epoch: int) -> GroupInfo:
        """Return the description of the group with this number, as it is in this epoch."""
        set_index = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self._sets[set_index].group_info(number - self._starts[set_index], epoch)


class Stream(NamedTuple):
    """Sets of which `per_step` examples go along with each step, for a callback's own loss."""

    sets: Sequence[SequenceSet]
    per_step: int


class TrainLoader:
    """One rank's micro-batches of an epoch.

    Every step has the same number of micro-batches on every rank, and each of them carries the step's totals.
    """

    def __init__(
        self,
        sets: Sequence[SequenceSet],
        plan: Plan,
        config: LoaderConfig,
        collator: Collator,
        streams: Mapping[str, Stream] = {},
    ) -> None:
        self.examples = Concatenated(sets)
        self.plan = plan
        self.config = config
        self.collator = collator
        self.streams = streams
        self.sampler = self  # Lightning announces epochs through `sampler.set_epoch`
        self._like = sets[0].group(0)[0]
        self._epoch = 0
        self._first_step = 0

    def __len__(self) -> int:
        """Return the number of micro-batches in an epoch."""
        return self.plan.steps * self.config.micro_batches

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch whose order the next iteration takes."""
        self._epoch = epoch

    def seek(
        self, epoch: int, step: int, reshuffles: list[tuple[int, int]], position: StreamingPosition | None = None
    ) -> None:
        """Make the next iteration start at this step of this epoch, on a resume or a rollback by early stopping.

        `reshuffles` has the epoch and step of each rollback so far, from which on the order is drawn anew. `position`
        is only for streaming data.
        """
        self._epoch = epoch
        self._first_step = step
        self.plan.reshuffles = reshuffles

    def take_over(self, previous: "TrainLoader") -> None:
        """Go on from where `seek` has put the loader that this one replaces in the middle of a run."""
        self._first_step = previous._first_step
        self.plan.reshuffles = previous.plan.reshuffles

    def position(self, step: int) -> StreamingPosition | None:
        """Return what `seek` needs besides the step, which is nothing for sets that are encoded whole."""
        return None

    def can_read(self, step: int) -> bool:
        """Return whether the rows of the run's next step can be used. Those of sets that are encoded whole can."""
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Yield the micro-batches of the rest of the epoch."""
        self._order = self.plan.epoch(self._epoch)
        steps = range(self._first_step, self.plan.steps)
        self._first_step = 0
        for micro_batches in load_in_order(self, steps, self.config.usable_workers, self.config.vision):
            yield from micro_batches

    def __getitem__(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches of one step of the epoch, each with the step's totals."""
        groups_by_stream = {MAIN: self._main_groups(step)}
        for name, stream in self.streams.items():
            groups_by_stream[name] = self._stream_groups(stream, step)

        shares = self._divide_among_ranks(groups_by_stream)
        if self.config.prepare_step is not None:
            return self.config.prepare_step(replace(shares[self.config.rank], repeat=step % self.plan.steps_per_batch))

        batches = shares[self.config.rank].as_planned()
        if self.collator is pad_right:
            totals = {name: count_totals(groups) for name, groups in groups_by_stream.items()}
        else:
            totals = self._totals_after_collation(shares, batches)
        return [replace(batch, step_totals=totals) for batch in batches]

    def _main_groups(self, step: int) -> list[GroupInfo]:
        """Return the groups that the whole step trains the objective on."""
        first_replayed = sum(self.plan.sizes)
        return [
            self.examples.group_info(number, self._epoch)._replace(is_replayed=number >= first_replayed)
            for number in self.plan.step(self._order, step).tolist()
        ]

    def _stream_groups(self, stream: Stream, step: int) -> list[GroupInfo]:
        """Return the groups of a callback's stream that go along with the whole step."""
        examples = Concatenated(stream.sets)
        numbers = self.plan.stream_examples(len(examples), self._epoch, step, stream.per_step)
        return [examples.group_info(number, self._epoch) for number in numbers]

    def _divide_among_ranks(self, groups_by_stream: Mapping[str, list[GroupInfo]]) -> list[StepShare]:
        """Return each rank's share of a step."""
        config = self.config
        other_streams: list[dict[str, GroupsByMicroBatch]] = [{} for _ in range(config.ranks)]
        for name, stream in self.streams.items():
            groups = groups_by_stream[name]
            batch_size = math.ceil(stream.per_step / (config.ranks * config.micro_batches))
            # In reverse, because the last ranks have the fewest groups of the main stream.
            for rank, micro_batches in enumerate(reversed(config.assign(groups, batch_size))):
                other_streams[rank][name] = [[groups[index] for index in indices] for indices in micro_batches]

        shares = []
        main_groups = groups_by_stream[MAIN]
        for rank, micro_batches in enumerate(config.assign(main_groups, config.batch_size)):
            positions = [position for indices in micro_batches for position in indices]
            shares.append(StepShare(main_groups, positions, config, self.collator, self._like, other_streams[rank]))
        return shares

    def _totals_after_collation(self, shares: list[StepShare], local_batches: list[Batch]) -> dict[str, Totals]:
        """Count each stream's totals in the batches of all ranks, since a user's collator may change the labels."""
        totals = {name: Counter[str]() for name in (MAIN, *self.streams)}
        for rank, share in enumerate(shares):
            batches = local_batches if rank == self.config.rank else share.as_planned()
            for batch in batches:
                for name, stream_totals in totals.items():
                    stream_totals.update(batch.in_stream(name).totals)
        return {name: dict(stream_totals) for name, stream_totals in totals.items()}


class EvalLoader:
    """One rank's batches of a set to evaluate. Every group goes to one rank, and every rank gets as many batches.

    Args:
        data: The set.
        config: This rank, and the batch size.
        collator: Pads the sequences whose loss is scored. Without one, none are.
        prompt_collator: Pads the prompts that generation answers. Without one, there are none.
    """

    def __init__(
        self, data: SequenceSet, config: LoaderConfig, collator: Collator | None, prompt_collator: Collator | None
    ) -> None:
        self.data = data
        self.config = config
        self.collator = collator
        self.prompt_collator = prompt_collator
        self._query_numbers = np.cumsum(data.has_query) - 1
        self.max_running: int | None = None
        """How many queries may be answered at once. The default is what fits."""
        self.gives_groups = False
        """Whether a batch has the groups that it was collated from, with their texts and columns."""
        self.limit: float = 1.0
        """The trainer's `limit_*_batches`: a number of batches if it is an int, and otherwise a fraction of them."""

    def __len__(self) -> int:
        """Return the number of batches that each rank gets."""
        return math.ceil(len(self.data) / (self.config.batch_size * self.config.ranks))

    @property
    def limited_length(self) -> int:
        """The number of batches that `limit` leaves."""
        return min(self.limit, len(self)) if isinstance(self.limit, int) else int(self.limit * len(self))

    def __iter__(self) -> Iterator[EvalBatch]:
        """Yield this rank's batches, each with a way to look ahead at the prompts of those that follow."""
        taken = self.limited_length
        batches = load_in_order(self, range(len(self)), self.config.usable_workers, self.config.vision)
        for index, batch in enumerate(batches):
            yield replace(batch, upcoming_batches=partial(map, self._batch_of_prompts, range(index + 1, taken)))

    def __getitem__(self, index: int) -> EvalBatch:
        """Return one of this rank's batches, with its prompts and the sequences to score."""
        batch = self._batch_of_prompts(index)
        if self.collator is None:
            return batch

        groups = {group_index: self.data.group(group_index) for group_index in self._group_indices(index)}
        if self.data.kind == "prompts":
            batch.to_sample = {group_index: prompt for group_index, [prompt] in groups.items()}
        else:
            like = self.data.group(0)[0]
            batch.scored = self.config.collate(self.collator, list(groups.values()), [MAIN] * len(groups), like)
            batch.rows = self.data.rows[list(groups)].tolist()
            batch.groups = groups if self.gives_groups else None
        return batch

    def _group_indices(self, index: int) -> range:
        """Return the indices in the set of the groups in one of this rank's batches."""
        size = self.config.batch_size * self.config.ranks
        of_all_ranks = range(index * size, min((index + 1) * size, len(self.data)))
        return of_all_ranks[self.config.rank :: self.config.ranks]

    def _batch_of_prompts(self, index: int) -> EvalBatch:
        """Return one of this rank's batches with only its queries and their prompts, if the set has any."""
        data = self.data
        batch = EvalBatch(data.name, data.kind, data.in_overall_loss, max_running=self.max_running)
        if self.prompt_collator is None or self._query_numbers[-1] < 0:
            return batch

        prompts = []
        for group_index in self._group_indices(index):
            if data.has_query[group_index]:
                query, prompt = data.query(group_index, int(self._query_numbers[group_index]))
                batch.queries.append(query)
                batch.columns.append(prompt.columns)
                prompts.append(prompt)
        if not prompts:
            _, first_prompt = data.query(int(data.has_query.argmax()), 0)
            prompts = [filler_like(first_prompt)]

        batch.prompts = self.prompt_collator(prompts, self.config.pad_id)
        return batch


def count_totals(groups: Sequence[GroupInfo]) -> Totals:
    """Count the built-in totals of some groups, without reading their sequences."""
    trained = np.array([count for group in groups for count in group.trained], dtype=int)
    roles = np.array([role for group in groups for role in group.roles], dtype=str)
    return totals_of(trained, roles, len(groups))
