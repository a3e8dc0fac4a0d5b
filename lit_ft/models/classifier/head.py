"""The description of a score head: the last linear layer of a classifier, with one output for each label."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self, TypedDict

from transformers import PreTrainedConfig

Problem = Literal["single_label_classification", "multi_label_classification", "regression", "reward"]
"""What a head's outputs mean. The first three are transformers' own values of `problem_type`."""

PLAIN_TEXT_KEY = "lit_ft_plain_text"
"""The field of an exported config that holds `ScoreHead.reads_plain_text`."""
_SCALAR_LABELS = {"regression": "value", "reward": "reward"}


class StoredHead(TypedDict):
    """A score head in plain values, as a run's record holds it."""

    problem: Problem
    labels: list[str]
    reads_plain_text: bool


@dataclass(frozen=True)
class ScoreHead:
    """What a classifier's outputs stand for."""

    problem: Problem
    labels: tuple[str, ...]
    """The name of each output: the classes, or one word for a value or a reward."""
    reads_plain_text: bool = False
    """Whether it was trained without a chat template, even if its tokenizer has one."""

    @classmethod
    def scalar(cls, problem: Problem) -> Self:
        """Return the head of a regressor or of a reward model."""
        return cls(problem, (_SCALAR_LABELS[problem],))

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        """Return the head that a `*ForSequenceClassification` model's config describes."""
        names = {int(index): str(name) for index, name in (config.id2label or {}).items()}
        # transformers calls a class without a name `LABEL_0`, and the data calls it 0.
        labels = tuple(str(index) if name == f"LABEL_{index}" else name for index, name in sorted(names.items()))

        problem: Problem = config.problem_type or "single_label_classification"
        if len(labels) == 1 and problem != "multi_label_classification":
            problem = "regression" if problem == "regression" and labels != ("reward",) else "reward"
            labels = (_SCALAR_LABELS[problem],)
        return cls(problem, labels, getattr(config, PLAIN_TEXT_KEY, False))

    def config_values(self) -> dict[str, object]:
        """Return the fields of a transformers config that describe this head."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": dict(self.index_of),
            # Without a type, `pipeline` would put a reward through a sigmoid.
            "problem_type": "regression" if self.is_scalar else self.problem,
            PLAIN_TEXT_KEY: self.reads_plain_text,
        }

    @classmethod
    def from_stored(cls, stored: StoredHead) -> Self:
        """Return the head that `to_stored` has described."""
        return cls(stored["problem"], tuple(stored["labels"]), stored["reads_plain_text"])

    def to_stored(self) -> StoredHead:
        """Return the head in plain values."""
        return StoredHead(problem=self.problem, labels=list(self.labels), reads_plain_text=self.reads_plain_text)

    @property
    def is_scalar(self) -> bool:
        """Whether the output is a value or a reward, and not a logit for each class."""
        return self.problem in _SCALAR_LABELS

    @cached_property
    def index_of(self) -> Mapping[str, int]:
        """The index of each label's output."""
        return {label: index for index, label in enumerate(self.labels)}

    def sources_in(self, earlier: "ScoreHead | None") -> list[int | None]:
        """Return for each output the index of the earlier head's output that it goes on from, or None if it is new."""
        if earlier is None or earlier.is_scalar != self.is_scalar:
            return [None] * len(self.labels)

        places = list(range(len(self.labels)))
        was_numbered = earlier.labels == tuple(map(str, places))
        # Classes that had only numbers, and are now all given names, keep their places.
        is_renamed = was_numbered and self.index_of.keys().isdisjoint(earlier.labels)
        if self.is_scalar or is_renamed:
            return [*places]
        return [earlier.index_of.get(label) for label in self.labels]
