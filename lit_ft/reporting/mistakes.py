"""A classifier's mistakes on one set, as the report shows them: the confusion matrix, and the most confident ones."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from lit_ft.common.batch import ScoredRow

SHOWN_MISTAKES = 10
_SHOWN_CHARACTERS = 1200
_SHOWN_FIELDS = ("id", "text", "prediction", "target", "confidence", "chosen", "rejected")

Line = Mapping[str, Any]
"""A scored row, as a file of predictions has it."""


class SetMistakes(TypedDict):
    """What `run.json` holds of a set's mistakes."""

    confusion: list[tuple[str, str, int]]
    """The number of rows for each target and prediction, if a row has one class."""
    worst: list[Line]


def as_line(row: ScoredRow) -> dict[str, object]:
    """Return a scored row's fields, without the empty ones. A cell whose name is taken gets `row_` before it."""
    fields: dict[str, object] = {"id": row.id, "text": row.text, **row.pair, "prediction": row.prediction}
    optional = {"target": row.target, "confidence": row.confidence, "probabilities": row.probabilities or None}
    fields |= {name: value for name, value in optional.items() if value is not None}
    for name, cell in row.columns.items():
        while name in fields or name in optional:
            name = f"row_{name}"
        fields[name] = cell
    return fields


class Mistakes:
    """Collects a set's mistakes row by row, in memory that doesn't grow with the rows."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self._confusion = Counter[tuple[str, str]]()
        self._worst: list[Line] = []
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        """Count a scored row, unless it has no target."""
        target = line.get("target")
        if isinstance(target, str) and "chosen_reward" not in line:
            self._confusion[target, line["prediction"]] += 1
        if target is not None and _severity(line) > 0:
            self._keep_worst([{name: _shortened(line[name]) for name in _SHOWN_FIELDS if name in line}])

    def merge(self, other: "Mistakes") -> None:
        """Add another rank's rows."""
        self._confusion.update(other._confusion)
        self._keep_worst(other._worst)

    def _keep_worst(self, lines: list[Line]) -> None:
        self._worst = heapq.nlargest(
            SHOWN_MISTAKES, self._worst + lines, lambda line: (_severity(line), str(line["id"]))
        )

    def summary(self) -> SetMistakes:
        """Return what has been collected, in plain values."""
        confusion = [(target, prediction, rows) for (target, prediction), rows in sorted(self._confusion.items())]
        return SetMistakes(confusion=confusion, worst=self._worst)


def _severity(line: Line) -> float:
    """Return the confidence of a wrong prediction or the error of a value, and 0 for a right prediction."""
    prediction, target = line["prediction"], line["target"]
    if isinstance(target, float):
        return abs(prediction - target)
    is_right = set(prediction) == set(target) if isinstance(target, list) else prediction == target
    return 0 if is_right else line["confidence"]


def _shortened(value: object) -> object:
    """Return the start of a long text, and any other value as it is."""
    return value[:_SHOWN_CHARACTERS] + "…" if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS else value
