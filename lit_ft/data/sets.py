"""A named set of sequences, wherever its tokens come from.

A set's unit is the *group*: the sequences that a loss compares, such as a preference pair, or else a single one. A
*query* is a row as generation sees it: a prompt to answer, and perhaps a target.
"""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from lit_ft.common.batch import IGNORE, Encoded, Group, Query
from lit_ft.data.encoding.labels import as_number
from lit_ft.data.sampling.plan import overlap

# Added to the seed, so that these two samples are independent of each other and of a split.
_SAMPLE_OF_ONE_SET = 1
_SAMPLE_OF_ALL_SETS = 2

MAX_LABELS = 100_000
"""How many different labels of a set are counted, and so the limit of a classifier's classes."""


@dataclass
class Summary:
    """What became of a set's rows when they were encoded."""

    rows: int = 0
    notes: list[tuple[str, str, str]] = field(default_factory=list)
    """For each row that is `cut`, `skipped` or otherwise changed: that action, the row's place and the cause."""
    columns: list[str] = field(default_factory=list)
    """The columns that the rows have."""
    used_columns: list[str] = field(default_factory=list)
    """The columns that were read."""
    mapped_columns: list[str] = field(default_factory=list)
    """Our names in `data.columns` for which some row had a cell."""
    kinds: list[str] = field(default_factory=list)
    """The kinds of the rows, such as `examples` or `pairs`. A usable set has one."""
    used_template: bool = False
    template_tokens: list[int] = field(default_factory=list)
    """The chat template's own tokens that the set's sequences have."""
    placeholder: int | None = None
    """The id of the placeholder token, which stands in a sequence wherever an image's features go."""
    digest: str = ""
    """A hash of the tokens and labels alone, so it outlasts a moved file and a new version of lit-ft."""
    source_digest: str = ""
    """A hash of the rows as they were read, and of `data.columns`. It is the same under any tokenizer."""
    label_counts: dict[str, int] = field(default_factory=dict)
    """For a classifier, the number of rows that have each label."""
    label_places: dict[str, str] = field(default_factory=dict)
    """The first row that has each label."""
    declared_labels: list[str] = field(default_factory=list)
    """The names of the label's `ClassLabel` type, if it has one."""
    has_label_lists: bool = False

    def count_label(self, label: str, rows: int, place: str) -> None:
        """Count some rows of a label. Past `MAX_LABELS`, as with real values, only the first name is added."""
        room = MAX_LABELS - len(self.label_counts)
        if room > 0 or label in self.label_counts or (room == 0 and as_number(label) is None):
            self.label_counts[label] = self.label_counts.get(label, 0) + rows
            self.label_places.setdefault(label, place)


class GroupInfo(NamedTuple):
    """What every rank must know of a group to divide a step. Only the rank that computes the group reads the rest."""

    tokens: np.ndarray
    """The tokens that the group costs: all of the first sequence's, and the others' after the prefix they share."""
    trained: list[int]
    """Each sequence's number of trained tokens."""
    roles: list[str]
    """Each sequence's role: `chosen`, `rejected` or empty."""
    read: Callable[[], Group]
    """Returns the group's sequences."""
    is_replayed: bool = False
    """Whether the group is in a step as a row of the replay memory."""

    @classmethod
    def from_group(cls, group: Group) -> "GroupInfo":
        """Describe a group that has been read already."""
        first, *others = map(_distinguishing_tokens, group)
        tokens = np.concatenate([first, *(other[overlap(first, other) :] for other in others)])
        trained = [len(sequence.labels) - 1 - sequence.labels[1:].count(IGNORE) for sequence in group]
        return cls(tokens, trained, [sequence.role for sequence in group], lambda: group)


def _distinguishing_tokens(sequence: Encoded) -> np.ndarray:
    """Return a sequence's ids, with the key that identifies each image in place of its placeholder tokens.

    All images have the same placeholder, so sequences with different images would otherwise seem to share a prefix.
    """
    if not sequence.images:
        return np.array(sequence.input_ids)
    image_keys = sequence.extras["image_keys"]
    return np.where(image_keys, image_keys, sequence.input_ids)


class SequenceSet:
    """A list of groups. A row of the user's data gives one group or, if it is split, several adjacent ones.

    Args:
        name: The set's name in messages and metrics.
        summary: What became of its rows.
        rows: For each group, the number of the row that it comes from.
        lengths: For each group, its number of tokens.
        trained: For each group, its number of trained tokens.
        has_query: For each group, whether generation can answer its row. At most one group of a row says so.
    """

    in_overall_loss = True
    """Whether the set counts in the loss over all sets. One that scores another's rows a second way doesn't."""

    def __init__(
        self,
        name: str,
        summary: Summary,
        rows: np.ndarray,
        lengths: np.ndarray,
        trained: np.ndarray,
        has_query: np.ndarray,
    ) -> None:
        self.name = name
        self.summary = summary
        self.rows = rows
        self.lengths = lengths
        self.trained = trained
        self.has_query = has_query
        self._records = np.arange(len(rows), dtype=np.int32)
        """For each group, its number in the whole set, of which this one may be a selection."""

    def group(self, index: int, epoch: int = 0) -> Group:
        """Return the sequences of one group. Some sets draw them anew in each epoch."""
        raise NotImplementedError

    def group_info(self, index: int, epoch: int = 0) -> GroupInfo:
        """Return what is needed of one group to divide a step among the ranks."""
        return GroupInfo.from_group(self.group(index, epoch))

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        """Return the row of the group at `index` as a query, and the encoded prompt that generation is given.

        `number` becomes `Query.number`: the row's index among those of the set that generation can answer.
        """
        raise NotImplementedError

    def hashes(self) -> np.ndarray | None:
        """Return a hash of each group's tokens, or None if the tokens are not the same in every epoch.

        The hashes find validation rows that are trained on too.
        """
        return None

    def __len__(self) -> int:
        """Return the number of groups."""
        return len(self._records)

    @property
    def kind(self) -> str:
        """The kind of the set's rows, such as `examples` or `pairs`."""
        return self.summary.kinds[0] if self.summary.kinds else "examples"

    @property
    def has_targets(self) -> bool:
        """Whether any row of the whole set has an answer that a generated one can be compared with."""
        return bool(self.has_query.any())

    @property
    def row_count(self) -> int:
        """The number of different rows that the groups come from."""
        if not len(self):
            return 0
        return 1 + int(np.count_nonzero(np.diff(self.rows)))

    @property
    def fingerprint(self) -> str:
        """A hash of the whole set's tokens, and of which of its groups this selection has."""
        return hashlib.sha256(self.summary.digest.encode() + self._records.tobytes()).hexdigest()

    @property
    def rows_fingerprint(self) -> str:
        """A hash of the rows that this selection has, by which the scores of different models are matched."""
        if not self.summary.source_digest:
            return self.fingerprint
        return hashlib.sha256(self.summary.source_digest.encode() + np.unique(self.rows).tobytes()).hexdigest()

    @property
    def roles_digest(self) -> str | None:
        """A hash of the roles and fields of the whole set's sequences, or None if they have none.

        `fingerprint` leaves those out, and must stay as released checkpoints have it.
        """
        return None

    def split(self, rows: int, seed: int) -> tuple[Self, Self]:
        """Return a seeded sample of this many whole rows, and the rest, both in the order of the file."""
        sampled_rows = np.random.default_rng(seed).permutation(np.unique(self.rows))[:rows]
        is_sampled = np.isin(self.rows, sampled_rows)
        return self.select(is_sampled), self.select(~is_sampled)

    def sample(self, sequences: int, seed: int) -> Self:
        """Return a seeded sample of at most this many groups."""
        return self.select(np.random.default_rng([seed, _SAMPLE_OF_ONE_SET]).permutation(len(self)) < sequences)

    def first(self, queries: int) -> Self:
        """Return the first few groups that generation can answer, or the very first group if there is none.

        `queries` is how many. A run's report shows the model's answers to them.
        """
        is_selected = self.has_query & (np.cumsum(self.has_query) <= queries)
        if not is_selected.any():
            is_selected = np.arange(len(self)) == 0
        return self.select(is_selected)

    def select(self, mask: np.ndarray) -> Self:
        """Return a set of the groups that a mask selects. It shares its tokens and its summary with this one."""
        selection = copy.copy(self)
        selection.rows = self.rows[mask]
        selection.lengths = self.lengths[mask]
        selection.trained = self.trained[mask]
        selection.has_query = self.has_query[mask]
        selection._records = self._records[mask]
        return selection


def sample_across_sets(sets: list[SequenceSet], sequences: int, seed: int) -> list[SequenceSet]:
    """Return a seeded sample of at most this many groups of all the sets together, without sets that get none."""
    sizes = [len(data) for data in sets]
    is_sampled = np.random.default_rng([seed, _SAMPLE_OF_ALL_SETS]).permutation(sum(sizes)) < sequences
    masks = np.split(is_sampled, np.cumsum(sizes)[:-1])
    return [data.select(mask) for data, mask in zip(sets, masks, strict=True) if mask.any()]
