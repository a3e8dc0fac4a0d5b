"""A named set of sequences, wherever its tokens come from."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from lit_ft.common.batch import IGNORE, Encoded, Group, Query
from lit_ft.data.sampling.plan import overlap


@dataclass
class Summary:
    """What became of a set's rows."""

    rows: int = 0
    notes: list[tuple[str, str, str]] = field(default_factory=list)
    """For each row that is `cut`, `skipped` or otherwise changed: that action, its place and the cause."""
    columns: list[str] = field(default_factory=list)
    used_columns: list[str] = field(default_factory=list)
    mapped_columns: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    """The kind of its rows: `examples` or `pairs`."""
    used_template: bool = False
    template_tokens: list[int] = field(default_factory=list)
    """The template's own tokens that its sequences have."""
    placeholder: int | None = None
    """The id of the tokens that image features replace."""
    digest: str = ""
    """A hash of the tokens and labels alone, so it outlasts a moved file and a new version of lit-ft."""


class GroupInfo(NamedTuple):
    """What every rank must know of a group to divide a step. Only the rank that computes it reads the rest."""

    tokens: np.ndarray
    """The first sequence's, then what the others add to them. An image's tokens are told apart by the image."""
    trained: list[int]
    roles: list[str]
    read: Callable[[], Group]

    @classmethod
    def of(cls, group: Group) -> "GroupInfo":
        first, *others = (
            np.where(keys := s.extras["image_keys"], keys, s.input_ids) if s.images else np.array(s.input_ids)
            for s in group
        )
        tokens = np.concatenate([first, *(other[overlap(first, other) :] for other in others)])
        trained = [len(s.labels) - 1 - s.labels[1:].count(IGNORE) for s in group]
        return cls(tokens, trained, [sequence.role for sequence in group], lambda: group)


class SequenceSet:
    """A list of groups. A row of the user's file gives one group or, if it is split, several in a row."""

    in_overall_loss = True
    """Whether it counts in the loss over all sets. A second view of another set doesn't."""

    def __init__(
        self,
        name: str,
        summary: Summary,
        rows: np.ndarray,
        lengths: np.ndarray,
        trained: np.ndarray,
        has_query: np.ndarray,
    ) -> None:
        self.name, self.summary = name, summary
        self.rows, self.lengths, self.trained, self.has_query = rows, lengths, trained, has_query
        self._records = np.arange(len(rows), dtype=np.int32)
        """For each group, its number in the set that this one is a part of."""

    def group(self, index: int, epoch: int = 0) -> Group:
        raise NotImplementedError

    def group_info(self, index: int, epoch: int = 0) -> GroupInfo:
        return GroupInfo.of(self.group(index, epoch))

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        """The row that generation is to answer, and its prompt."""
        raise NotImplementedError

    def hashes(self) -> np.ndarray | None:
        """Of each group's tokens, if those are the same in every epoch."""
        return None

    def __len__(self) -> int:
        return len(self._records)

    @property
    def kind(self) -> str:
        return next(iter(self.summary.kinds), "examples")

    @property
    def row_count(self) -> int:
        return int(np.count_nonzero(np.diff(self.rows))) + bool(len(self))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.summary.digest.encode() + self._records.tobytes()).hexdigest()

    def split(self, rows: int, seed: int) -> tuple[Self, Self]:
        """A seeded sample of whole rows, and the rest, both in the order of the file."""
        chosen = np.isin(self.rows, np.random.default_rng(seed).permutation(np.unique(self.rows))[:rows])
        return self.select(chosen), self.select(~chosen)

    def sample(self, sequences: int, seed: int) -> Self:
        """A seeded sample of at most this many sequences."""
        return self.select(np.random.default_rng([seed, 1]).permutation(len(self)) < sequences)

    def first(self, queries: int) -> Self:
        """The first few sequences that generation can answer, or the very first if there is none."""
        chosen = self.has_query & (np.cumsum(self.has_query) <= queries)
        return self.select(chosen if chosen.any() else np.arange(len(self)) == 0)

    def select(self, mask: np.ndarray) -> Self:
        part = copy.copy(self)
        for name in ("rows", "lengths", "trained", "has_query", "_records"):
            setattr(part, name, getattr(self, name)[mask])
        return part


def sample_of(sets: list[SequenceSet], sequences: int, seed: int) -> list[SequenceSet]:
    """A seeded sample of at most this many sequences of all the sets together."""
    chosen = np.random.default_rng([seed, 2]).permutation(sum(map(len, sets))) < sequences
    masks = np.split(chosen, np.cumsum([len(data) for data in sets])[:-1])
    return [data.select(mask) for data, mask in zip(sets, masks, strict=True) if mask.any()]
