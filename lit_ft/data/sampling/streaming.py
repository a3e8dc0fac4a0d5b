"""Steps from sources that are never read whole.

The order of rows follows from the seed alone, so every rank makes the same steps. A place in the run is a count of
rows, and a resume reads past them without encoding any.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lit_ft.common.batch import Batch, Group
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.readers import Row
from lit_ft.data.sampling.loaders import TrainLoader
from lit_ft.data.sets import GroupInfo

_BUFFER_ROWS, _BUFFER_CHARACTERS = 10_000, 2**27
_MOST_UNUSABLE = 100_000


@dataclass
class RowStream:
    """Endless rows of several sources, mixed by weight."""

    sources: Sequence[Callable[[int], Iterator[Row]]]
    """Each gives one pass over its rows, from the number of that pass."""
    weights: Sequence[float]
    seed: int
    shuffle: bool
    encode: Callable[[Row], tuple[list[Group], list[tuple[str, str, str]]]]
    """A row's groups, and what the user is told of it."""
    noted: Counter[str] = field(default_factory=Counter)

    def rows(self, reshuffles: Sequence[int] = ()) -> Iterator[Row]:
        """After each of `reshuffles` rows, the order is drawn anew."""
        rows = self._mixed()
        for number, start in enumerate(reshuffles):
            rows = itertools.chain(itertools.islice(rows, start), shuffled(rows, [self.seed, 1, number]))
        return rows

    def _mixed(self) -> Iterator[Row]:
        sources = [self._endless(number) for number in range(len(self.sources))]
        shares, owed = np.divide(self.weights, sum(self.weights)), np.zeros(len(sources))
        yield from sources[0] if len(sources) == 1 else ()
        while True:  # the source that is furthest behind its share goes next
            owed += shares
            owed[number := owed.argmax()] -= 1
            yield next(sources[number])

    def _endless(self, number: int) -> Iterator[Row]:
        for epoch in itertools.count():
            rows = self.sources[number](epoch)
            yield from shuffled(rows, [self.seed, 0, number, epoch]) if self.shuffle else rows

    def groups(self, row: Row) -> list[Group]:
        groups, notes = self.encode(row)
        for action, place, cause in notes:
            self.noted[action] += 1
            if self.noted[action] <= 5 or str(self.noted[action]).rstrip("0") == "1":
                log.warning(f"{count(self.noted[action], 'row')} {action} so far. {place}: {cause}.")
        return groups


def shuffled(rows: Iterator[Row], seed: list[int]) -> Iterator[Row]:
    random, buffer, size = np.random.default_rng(seed), list[Row](), 0
    draws = (draw for _ in itertools.count() for draw in random.random(4096).tolist())
    for row in itertools.chain(rows, [None]):
        if row is not None:
            buffer.append(row)
            size += row.size
        while buffer and (row is None or len(buffer) >= _BUFFER_ROWS or size > _BUFFER_CHARACTERS):
            at = int(next(draws) * len(buffer))
            buffer[at], buffer[-1] = buffer[-1], buffer[at]
            size -= buffer[-1].size
            yield buffer.pop()


class StreamLoader(TrainLoader):
    """The whole run as one epoch."""

    def __init__(self, rows: RowStream, steps: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rows, self._steps = rows, steps
        self._places: dict[int, tuple[int, int]] = {0: (0, 0)}
        """For the latest steps: how many rows came before, and how many groups of the next."""
        self._reshuffles: list[int] = []

    def __len__(self) -> int:
        return self._steps * self.config.micro_batches

    def position(self, step: int) -> dict[str, Any]:
        return {"step": step, "place": self._places[step], "reshuffles": list(self._reshuffles)}

    def seek(self, epoch: int, step: int, reshuffles: list[tuple[int, int]], position: Any = None) -> None:
        self._first_step, self._places = position["step"], {position["step"]: tuple(position["place"])}
        own = position["reshuffles"]
        self._reshuffles = own + [position["place"][0] + 1] * (len(reshuffles) - len(own))

    def __iter__(self) -> Iterator[Batch]:
        self._groups = self._from(*self._places[self._first_step])
        for step in range(self._first_step, self._steps):
            yield from self[step]

    def _from(self, rows: int, groups: int) -> Iterator[tuple[Group, tuple[int, int]]]:
        """Each group, and the place after it."""
        last = rows
        for number, row in enumerate(itertools.islice(self._rows.rows(self._reshuffles), rows, None), rows):
            own = self._rows.groups(row)
            for at in range(groups, len(own)):
                yield own[at], (number, at + 1) if at + 1 < len(own) else (number + 1, 0)
            groups, last = 0, number if own else last
            if number - last > _MOST_UNUSABLE:
                raise UsageError(
                    f"{row.origin}: {_MOST_UNUSABLE:,} rows in a row were skipped, up to row {row.number}."
                )

    def _step(self, step: int) -> list[GroupInfo]:
        groups, places = zip(*itertools.islice(self._groups, self.plan.step_size), strict=True)
        self._places = {old: place for old, place in self._places.items() if old > step - 4} | {step + 1: places[-1]}
        return list(map(GroupInfo.of, groups))
