"""Steps from streaming data: sources that are never read whole.

The order of rows follows from the seed alone, so every rank makes the same steps. A place in the run is a count of
rows, and a resume reads past them without encoding any. It checks by their hash that they are the same rows.

A row is encoded as one or more *groups*, each a single sequence or those that a loss compares. A *restart* is early
stopping's rollback to a checkpoint, after which the remaining rows come in a new order.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_ft.common.batch import Batch, Group
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.readers import Row
from lit_ft.data.sampling.collate import Collator
from lit_ft.data.sampling.loaders import LoaderConfig, Stream, StreamingPosition, TrainLoader
from lit_ft.data.sampling.plan import Plan
from lit_ft.data.sampling.stream_record import StreamRecord, extend_digest
from lit_ft.data.sets import GroupInfo, SequenceSet, Summary

_BUFFER_ROWS = 10_000
_BUFFER_CHARACTERS = 2**27
_DRAWS_AT_ONCE = 4096
_MAX_SKIPPED_IN_A_ROW = 100_000
_PAST_PLACES_KEPT = 4

# What a shuffle is for, which is the second part of its seed.
_SOURCE_ORDER = 0
_RESTART_ORDER = 1


class Place(NamedTuple):
    """A point in streaming data."""

    rows: int
    """How many whole rows came before it."""
    groups: int
    """How many groups of the next row came before it."""
    digest: str
    """The hash of the rows that came before it, in whole or in part."""


@dataclass
class StreamingRows:
    """Endless rows of several sources, mixed by weight."""

    sources: Sequence[Callable[[int], Iterator[Row]]]
    """For each source, a function from the number of an epoch to all its rows."""
    weights: Sequence[float]
    seed: int
    shuffle: bool
    encode: Callable[[Row], tuple[list[Group], Summary]]
    """Gives a row's groups, and what became of it."""
    record: StreamRecord
    file_sizes: list[list[int]]
    """For each source, the size of each of its files in bytes."""

    def rows(self, reshuffles: Sequence[int] = ()) -> Iterator[Row]:
        """Return the endless rows. After each number of rows in `reshuffles`, the order of the rest is drawn anew."""
        rows = self._mixed_by_weight()
        for restart, rows_before in enumerate(reshuffles):
            rest = shuffle_in_buffer(rows, [self.seed, _RESTART_ORDER, restart])
            rows = itertools.chain(itertools.islice(rows, rows_before), rest)
        return rows

    def _mixed_by_weight(self) -> Iterator[Row]:
        """Yield rows for ever, each from the source that is furthest behind its share."""
        sources = [self._endless_source(index) for index in range(len(self.sources))]
        if len(sources) == 1:
            yield from sources[0]

        shares = np.divide(self.weights, sum(self.weights))
        rows_owed = np.zeros(len(sources))
        while True:
            rows_owed += shares
            index = rows_owed.argmax()
            rows_owed[index] -= 1
            yield next(sources[index])

    def _endless_source(self, index: int) -> Iterator[Row]:
        """Yield the rows of one source, epoch after epoch."""
        for epoch in itertools.count():
            rows = self.sources[index](epoch)
            if self.shuffle:
                rows = shuffle_in_buffer(rows, [self.seed, _SOURCE_ORDER, index, epoch])
            yield from rows

    def groups(self, row: Row) -> list[Group]:
        """Encode a row, and record what became of it."""
        groups, summary = self.encode(row)
        self.record.add(row, summary)
        return groups


def shuffle_in_buffer(rows: Iterator[Row], seed: list[int]) -> Iterator[Row]:
    """Yield rows in a seeded order, each drawn from a buffer that is bounded in rows and in characters."""
    draws = _uniform_draws(seed)
    buffer: list[Row] = []
    characters = 0

    def pop_at_random() -> Row:
        index = int(next(draws) * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        return buffer.pop()

    for row in rows:
        buffer.append(row)
        characters += row.size
        while len(buffer) >= _BUFFER_ROWS or characters > _BUFFER_CHARACTERS:
            drawn = pop_at_random()
            characters -= drawn.size
            yield drawn

    while buffer:
        yield pop_at_random()


def _uniform_draws(seed: list[int]) -> Iterator[float]:
    """Yield seeded random numbers from 0 to below 1, for ever. Drawing many at once is much faster."""
    rng = np.random.default_rng(seed)
    while True:
        yield from rng.random(_DRAWS_AT_ONCE).tolist()


class StreamingLoader(TrainLoader):
    """One rank's micro-batches of streaming data, with the whole run of `steps` as one epoch.

    The examples come from `rows`. The other arguments are `TrainLoader`'s, and `sets` holds only the first rows.
    """

    def __init__(
        self,
        rows: StreamingRows,
        steps: int,
        sets: Sequence[SequenceSet],
        plan: Plan,
        config: LoaderConfig,
        collator: Collator,
        streams: Mapping[str, Stream],
    ) -> None:
        super().__init__(sets, plan, config, collator, streams)
        self.limit: float = 1.0
        """The trainer's `limit_train_batches`. It cuts the run into epochs, each of which reads on after the last."""
        self._rows = rows
        self._steps = steps
        self._trainer_epoch = 0
        self._places = {0: Place(0, 0, "")}
        """The place at which the first step starts, and each of the latest."""
        self._reshuffles: list[int] = []
        self._groups: Iterator[tuple[Group, Place]] | None = None
        self._next_step = 0
        """The step whose groups `_groups` gives next."""
        self._read_ahead: dict[int, list[GroupInfo] | Exception] = {}
        """The groups of a step that was read early, or the error that this met."""

    def __len__(self) -> int:
        """Return the number of micro-batches in the run."""
        return self._steps * self.config.micro_batches

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch at whose first step the next iteration starts. The order of rows doesn't depend on it."""
        self._trainer_epoch = epoch

    def position(self, step: int) -> StreamingPosition:
        """Return how far the data had been read before a recent step, for a checkpoint to store."""
        place = self._places[step]
        return {
            "step": step,
            "place": (place.rows, place.groups),
            "reshuffles": list(self._reshuffles),
            "digest": place.digest,
            "file_sizes": self._rows.file_sizes,
            "summaries": self._rows.record.state(),
        }

    def seek(
        self, epoch: int, step: int, reshuffles: list[tuple[int, int]], position: StreamingPosition | None = None
    ) -> None:
        """Make the next iteration start at the `position` that a checkpoint stored, in `epoch`. `step` is unused.

        `reshuffles` has an entry for each restart of the run. For each that came after the checkpoint was saved, the
        rows from that position on are shuffled again.
        """
        assert position is not None
        rows_before, groups_before = position["place"]
        new_restarts = len(reshuffles) - len(position["reshuffles"])
        # The next row keeps its place, because some of its groups may have been trained.
        self._reshuffles = position["reshuffles"] + [rows_before + 1] * new_restarts

        self._trainer_epoch = epoch
        self._first_step = position["step"]
        place = self._start_at(self._first_step, rows_before, groups_before)
        self._places = {self._first_step: place}
        self._check_unchanged(position, place)
        self._rows.record.restore(position.get("summaries", []))

    def _check_unchanged(self, position: StreamingPosition, place: Place) -> None:
        """Refuse to go on from a position if the rows before it, which led to `place`, are not the same as then.

        Later rows may change, so that a bad one can be fixed. Older checkpoints have only the files' sizes to go by.
        """
        has_same_sizes = position.get("file_sizes", self._rows.file_sizes) == self._rows.file_sizes
        way_out = "To start a new run from its weights, give its export as model.pretrained."
        if position.get("digest", place.digest) != place.digest:
            raise UsageError(
                f"The run can't be resumed: the {format_count(place.rows, 'row')} read before step "
                f"{position['step'] + 1} changed, or changed order, as they do if a row is added or removed. {way_out}"
            )
        if has_same_sizes:
            return
        if "digest" not in position:
            raise UsageError(f"The run can't be resumed: the size of the streamed files has changed. {way_out}")
        log.warning("The streamed files have changed in size, but only in rows that are still to come.")

    def __iter__(self) -> Iterator[Batch]:
        """Yield the micro-batches from the start of the epoch, or from where `seek` has put it, to the run's end."""
        micro_batches = min(self.limit, len(self)) if isinstance(self.limit, int) else int(self.limit * len(self))
        steps_per_epoch = max(1, micro_batches // self.config.micro_batches)
        for step in range(max(self._first_step, self._trainer_epoch * steps_per_epoch), self._steps):
            yield from self[step]

    def can_read(self, step: int) -> bool:
        """Read a step's rows early, and return whether that worked. Any error is raised when the step is loaded."""
        if step not in self._read_ahead:
            try:
                self._read_ahead = {step: self._read_step(step)}
            except Exception as error:  # a bad row, a damaged file, or whatever a user's own data set raises
                self._groups = None
                self._read_ahead = {step: error}
        return not isinstance(self._read_ahead[step], Exception)

    def _main_groups(self, step: int) -> list[GroupInfo]:
        """Return a step's groups, which may have been read early."""
        groups = self._read_ahead.pop(step, None) or self._read_step(step)
        if isinstance(groups, Exception):
            raise groups
        return groups

    def _read_step(self, step: int) -> list[GroupInfo]:
        """Read a step's groups, and note the place at which the step after it starts."""
        if self._groups is None or step < self._next_step:
            known_step = max(past for past in self._places if past <= step)
            self._start_at(known_step, self._places[known_step].rows, self._places[known_step].groups)
        assert self._groups is not None

        while self._next_step <= step:
            groups, places = zip(*itertools.islice(self._groups, self.plan.step_size), strict=True)
            self._next_step += 1
            self._places[self._next_step] = places[-1]
            if self._next_step - _PAST_PLACES_KEPT != self._first_step:
                self._places.pop(self._next_step - _PAST_PLACES_KEPT, None)
        return [GroupInfo.from_group(group) for group in groups]

    def _start_at(self, step: int, rows_before: int, groups_before: int) -> Place:
        """Open the rows anew, read past those before a step, and return the step's place with their hash."""
        rows = self._rows.rows(self._reshuffles)
        digest = functools.reduce(extend_digest, itertools.islice(rows, rows_before), "")
        place = Place(rows_before, groups_before, digest)
        if groups_before:
            started_row = next(rows)
            rows = itertools.chain([started_row], rows)
            place = place._replace(digest=extend_digest(digest, started_row))

        self._groups = self._groups_of(rows, rows_before, groups_before, digest)
        self._next_step = step
        self._read_ahead = {}
        return place

    def _groups_of(
        self, rows: Iterator[Row], first_row: int, first_group: int, digest: str
    ) -> Iterator[tuple[Group, Place]]:
        """Yield the groups of `rows` from `first_group` on, each with the place after it.

        `first_row` is the number of rows that came before these, and `digest` is their hash.
        """
        last_usable_row = first_row
        for row_number, row in enumerate(rows, first_row):
            digest = extend_digest(digest, row)
            groups = self._rows.groups(row)
            for index in range(first_group, len(groups)):
                is_last_of_row = index + 1 == len(groups)
                rows_and_groups = (row_number + 1, 0) if is_last_of_row else (row_number, index + 1)
                yield groups[index], Place(*rows_and_groups, digest)
            first_group = 0

            if groups:
                last_usable_row = row_number
            elif row_number - last_usable_row > _MAX_SKIPPED_IN_A_ROW:
                raise UsageError(
                    f"{row.origin}: {_MAX_SKIPPED_IN_A_ROW:,} rows in a row were skipped, up to row {row.number}."
                )
