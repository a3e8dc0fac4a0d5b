"""What the rows of one set add to its scores, over a round of evaluation."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from lit_ft.metrics.intervals import Measured, values_of_ratios

UNKNOWN_ROW = -1
"""Stands for the row of a sum that can't be traced to one."""


@dataclass
class SetSums:
    """For each term of each score, what every row adds to its sum and to the total that divides it."""

    ratios: dict[tuple[str, str], dict[int, tuple[float, int]]] = field(default_factory=lambda: defaultdict(dict))
    """The rows of each term, by the name of its score and the name of its total."""

    def declare(self, score: str, total: str) -> None:
        """Note a term, so that it is reported even if no row adds to it."""
        self.ratios.setdefault((score, total), {})

    def add(self, score: str, total: str, row: int, value: float, count: int) -> None:
        """Add to one row's share of a term."""
        ratio = self.ratios[score, total]
        earlier_value, earlier_count = ratio.get(row, (0.0, 0))
        ratio[row] = (earlier_value + value, earlier_count + count)

    def merge(self, other: "SetSums", row_offset: int = 0) -> None:
        """Add the sums of another rank, or with its rows renumbered those of another set."""
        for (score, total), ratio in other.ratios.items():
            self.declare(score, total)
            for row, (value, count) in ratio.items():
                self.add(score, total, row if row == UNKNOWN_ROW else row + row_offset, value, count)

    def measure(self) -> dict[str, Measured]:
        """Return each score: its terms' sums, each divided by its total, added up. A total of zero gives NaN."""
        ratios_by_score: dict[str, list[Mapping[int, tuple[float, float]]]] = defaultdict(list)
        for (score, _), ratio in self.ratios.items():
            ratios_by_score[score].append(ratio)

        scores = {}
        for score, ratios in ratios_by_score.items():
            is_by_row = all(ratio and UNKNOWN_ROW not in ratio for ratio in ratios)
            value = sum(_divide(ratio.values()) for ratio in ratios)
            scores[score] = Measured(value, values_of_ratios(ratios) if is_by_row else None)
            if score == "loss" and ("token_accuracy", "tokens") in self.ratios:
                scores["perplexity"] = _exponentiate(scores[score])
        return scores


def _divide(pairs: Iterable[tuple[float, float]]) -> float:
    """Return the sum of the pairs' first values over the sum of their second ones."""
    with np.errstate(invalid="ignore"):
        value, count = np.array(list(pairs), dtype=float).reshape(-1, 2).sum(0).tolist()
    return value / count if count else math.nan


def _exponentiate(loss: Measured) -> Measured:
    """Return the perplexity of a mean loss, which is infinite where Python's `exp` would raise.

    It is too skewed for a symmetric interval, and the loss's says the same.
    """
    with np.errstate(over="ignore"):
        return Measured(float(np.exp(loss.value)))
