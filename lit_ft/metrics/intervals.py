"""The uncertainty of a score and of its change, from what each row adds to it.

A score is kept as one *row value* for each row, whose mean is the score. For an accuracy those are just 0 and 1. For a
ratio of sums, such as a mean over tokens, they are its linear approximation in the rows (the delta method), because
the row is still the unit that was sampled. Two models that were scored on the same rows are compared by the differences
of their row values, which leaves out how hard each row is.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
# For these degrees of freedom the series in `_t_quantile` is too far off.
_T_OF_FEW_DEGREES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365}
_FEWEST_CHANGED_ROWS = 6  # five rows all move the same way by chance more than one time in twenty
_ROUNDING = 1e-5  # the relative difference that the order of a sum may make
_MOST_DECIMALS = 4

Ratio = Mapping[int, tuple[float, float]]
"""What each row, by its number, adds to a ratio's numerator and to its denominator."""


class Measured(NamedTuple):
    """A score, and its row values if it is made up of them."""

    value: float
    row_values: np.ndarray | None = None

    @classmethod
    def mean_of(cls, row_values: Sequence[float] | np.ndarray) -> "Measured":
        """Return the score that is the mean of these values."""
        values = np.array(row_values, dtype=float)
        return cls(float(values.mean()), values)


class Estimate(NamedTuple):
    """A value, and how far its 95% interval reaches to each side. That is NaN if there are too few rows to tell."""

    value: float
    margin: float = math.nan

    @property
    def excludes_zero(self) -> bool:
        """Whether the whole interval is on one side of zero."""
        return abs(self.value) > self.margin

    @property
    def decimals(self) -> int:
        """The number of decimals that mean something: up to the margin's first digit, or its second after a 1 or 2."""
        if not 0 < self.margin < math.inf:
            return 3 if abs(self.value) < 10 else 1 if abs(self.value) < 100 else 0
        return min(_MOST_DECIMALS, max(0, -math.floor(math.log10(self.margin / 3))))


def mean_of(row_values: np.ndarray) -> Estimate:
    """Return the mean of some rows' values, with Student's interval."""
    rows = len(row_values)
    with np.errstate(invalid="ignore", over="ignore"):  # a model that has diverged has infinite losses
        mean = float(row_values.mean(dtype=np.float64))
        if rows < 2:
            return Estimate(mean)
        return Estimate(mean, _t_quantile(rows - 1) * float(row_values.std(ddof=1, dtype=np.float64)) / math.sqrt(rows))


def change_between(before: np.ndarray, after: np.ndarray) -> Estimate:
    """Return the change of a score on the same rows. If only a few have changed, its interval includes zero."""
    with np.errstate(invalid="ignore"):
        is_unchanged = np.isclose(before, after, rtol=_ROUNDING, atol=_ROUNDING)
        differences = np.where(is_unchanged, 0.0, after.astype(np.float64) - before)
    change = mean_of(differences)
    if np.count_nonzero(differences) < _FEWEST_CHANGED_ROWS and change.excludes_zero:
        return change._replace(margin=abs(change.value))
    return change


def _t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by the Cornish–Fisher series, to within half a percent."""
    series = _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
    return _T_OF_FEW_DEGREES.get(degrees, series)


def values_of_ratios(ratios: Sequence[Ratio]) -> np.ndarray:
    """Return the row values of a sum of ratios, in the order of the rows' numbers."""
    numbers = sorted({number for ratio in ratios for number in ratio})
    values = np.zeros(len(numbers))
    for ratio in ratios:
        numerators, denominators = np.array([ratio.get(number, (0.0, 0.0)) for number in numbers], dtype=float).T
        with np.errstate(divide="ignore", invalid="ignore"):
            overall = numerators.sum() / denominators.sum()
            values += overall + (numerators - overall * denominators) / denominators.mean()
    return values


def values_of_macro_f1(
    predictions: Sequence[Collection[str]], targets: Sequence[Collection[str]], classes: Collection[str]
) -> np.ndarray:
    """Return the row values of the mean F1 over `classes`. Each row has its predicted classes and its true ones."""
    # A class's F1 is a ratio: twice the rows that are right, over the rows that predict it and those that have it.
    rows = [
        {name: (2 * (name in predicted and name in true), (name in predicted) + (name in true)) for name in names}
        for predicted, true in zip(predictions, targets, strict=True)
        for names in [{*predicted, *true}.intersection(classes)]
    ]
    numerators, denominators = Counter[str](), Counter[str]()
    for row in rows:
        for name, (numerator, denominator) in row.items():
            numerators[name] += numerator
            denominators[name] += denominator
    f1_scores = {name: numerators[name] / denominator for name, denominator in denominators.items()}

    def influence(row: Mapping[str, tuple[int, int]]) -> float:
        return sum((hits - f1_scores[name] * count) / denominators[name] for name, (hits, count) in row.items())

    influences = np.array([influence(row) for row in rows]) * len(rows)
    return (sum(f1_scores.values()) + influences) / max(1, len(f1_scores))


def values_of_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the row values of Pearson's correlation, which are all 0 if either side is constant."""
    if first.min() == first.max() or second.min() == second.max():
        return np.zeros(len(first))
    first, second = ((values - values.mean()) / values.std() for values in (first, second))
    products = first * second
    correlation = products.mean()
    return correlation + products - correlation * (first**2 + second**2) / 2
