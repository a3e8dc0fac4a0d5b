"""Steps from streaming data: sources that are never read whole.

The order of rows follows from the seed alone, so every rank makes the same steps. A place in the run is a count of
rows, and a resume reads past them without encoding any.

A row is encoded as one or more *groups*, each a single sequence or those that a loss compares. A *restart* is early
stopping's rollback to a checkpoint, after which the remaining rows come in a new order.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lit_ft.common.batch import Batch, Group
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.readers import Row
from lit_ft.data.sampling.collate import Collator
from lit_ft.data.sampling.loaders import LoaderConfig, Stream, StreamingPosition, TrainLoader
from lit_ft.data.sampling.plan import Plan
from lit_ft.data.sets import GroupInfo, SequenceSet

Place = tuple[int, int]
"""A point in streaming data: how many rows came before it, and how many groups of the next row."""

_BUFFER_ROWS = 10_000
_BUFFER_CHARACTERS = 2**27
_DRAWS_AT_ONCE = 4096
_MAX_SKIPPED_IN_A_ROW = 100_000
_FIRST_NOTES_LOGGED = 5
_PAST_PLACES_KEPT = 4

# What a shuffle is for, which is the second part of its seed.
_SOURCE_ORDER = 0
_RESTART_ORDER = 1


@dataclass
class StreamingRows:
    """Endless rows of several sources, mixed by weight."""

    sources: Sequence[Callable[[int], Iterator[Row]]]
    """For each source, a function from the number of an epoch to all its rows."""
    weights: Sequence[float]
    seed: int
    shuffle: bool
    encode: Callable[[Row], tuple[list[Group], list[tuple[str, str, str]]]]
    """Gives a row's groups, and notes on it: each an action such as `cut`, where the row is, and the cause."""
    note_counts: Counter[str] = field(default_factory=Counter)
    """How many rows have had a note with each action."""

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
        """Encode a row, and warn of the first few notes with each action, and then of the 10th, the 100th and so on."""
        groups, notes = self.encode(row)
        for action, place, cause in notes:
            self.note_counts[action] += 1
            so_far = self.note_counts[action]
            is_power_of_ten = str(so_far).rstrip("0") == "1"
            if so_far <= _FIRST_NOTES_LOGGED or is_power_of_ten:
                log.warning(f"{format_count(so_far, 'row')} {action} so far. {place}: {cause}.")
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
        self._rows = rows
        self._steps = steps
        self._places: dict[int, Place] = {0: (0, 0)}
        """The place at which each of the latest steps starts."""
        self._reshuffles: list[int] = []

    def __len__(self) -> int:
        """Return the number of micro-batches in the run."""
        return self._steps * self.config.micro_batches

    def position(self, step: int) -> StreamingPosition:
        """Return how far the data had been read before a recent step, for a checkpoint to store."""
        return {"step": step, "place": self._places[step], "reshuffles": list(self._reshuffles)}

    def seek(
        self, epoch: int, step: int, reshuffles: list[tuple[int, int]], position: StreamingPosition | None = None
    ) -> None:
        """Make the next iteration start at the `position` that a checkpoint stored. `epoch` and `step` are unused.

        `reshuffles` has an entry for each restart of the run. For each that came after the checkpoint was saved, the
        rows from that position on are shuffled again.
        """
        assert position is not None
        rows_before, groups_before = position["place"]
        self._first_step = position["step"]
        self._places = {position["step"]: (rows_before, groups_before)}

        new_restarts = len(reshuffles) - len(position["reshuffles"])
        # The next row keeps its place, because some of its groups may have been trained.
        self._reshuffles = position["reshuffles"] + [rows_before + 1] * new_restarts

    def __iter__(self) -> Iterator[Batch]:
        """Yield the micro-batches of the rest of the run."""
        self._groups = self._groups_from(self._places[self._first_step])
        for step in range(self._first_step, self._steps):
            yield from self[step]

    def _groups_from(self, start: Place) -> Iterator[tuple[Group, Place]]:
        """Yield each group from a place on, with the place after that group."""
        first_row, first_group = start
        rows = itertools.islice(self._rows.rows(self._reshuffles), first_row, None)
        last_usable_row = first_row
        for row_number, row in enumerate(rows, first_row):
            groups = self._rows.groups(row)
            for index in range(first_group, len(groups)):
                is_last_of_row = index + 1 == len(groups)
                place_after = (row_number + 1, 0) if is_last_of_row else (row_number, index + 1)
                yield groups[index], place_after
            first_group = 0

            if groups:
                last_usable_row = row_number
            elif row_number - last_usable_row > _MAX_SKIPPED_IN_A_ROW:
                raise UsageError(
                    f"{row.origin}: {_MAX_SKIPPED_IN_A_ROW:,} rows in a row were skipped, up to row {row.number}."
                )

    def _main_groups(self, step: int) -> list[GroupInfo]:
        """Read the next step's groups, and note the place at which the step after it starts."""
        groups, places = zip(*itertools.islice(self._groups, self.plan.step_size), strict=True)
        self._places = {past: place for past, place in self._places.items() if past > step - _PAST_PLACES_KEPT}
        self._places[step + 1] = places[-1]
        return [GroupInfo.from_group(group) for group in groups]
