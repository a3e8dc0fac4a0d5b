"""The scores of a classifier, a regressor or a reward model on one set, from what became of each row."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torchmetrics.classification import MultilabelF1Score
from torchmetrics.functional import mean_absolute_error, pearson_corrcoef, spearman_corrcoef
from torchmetrics.functional.classification import binary_calibration_error, multiclass_f1_score

from lit_ft.metrics.intervals import Measured, values_of_correlation, values_of_macro_f1, values_of_ratios

_CALIBRATION_BINS = 10
_ROWS_AT_ONCE = 1024  # of several labels each, which take a matrix of rows × classes


class Outcome(NamedTuple):
    """What is kept of one scored row. Its size doesn't grow with the number of classes."""

    prediction: Any
    """A class, a list of classes or a value. Of a pair, it is the chosen reward minus the rejected one."""
    target: Any
    confidence: float | None
    loss: float | None
    """The row's loss, or None if the model lacks its class."""


def mean_loss(outcomes: Sequence[Outcome]) -> Measured:
    """Return the mean loss of the rows that have one, or NaN if none has."""
    losses = [outcome.loss for outcome in outcomes if outcome.loss is not None]
    return Measured.mean_of(losses) if losses else Measured(math.nan)


def class_scores(outcomes: Sequence[Outcome]) -> dict[str, Measured]:
    """Return the accuracy, the macro F1 over the classes that occur, and the expected calibration error."""
    names = sorted({name for outcome in outcomes for name in (outcome.prediction, outcome.target)})
    index_of = {name: index for index, name in enumerate(names)}
    predictions = torch.tensor([index_of[outcome.prediction] for outcome in outcomes])
    targets = torch.tensor([index_of[outcome.target] for outcome in outcomes])

    is_right = predictions == targets
    f1_values = values_of_macro_f1(
        [[row.prediction] for row in outcomes], [[row.target] for row in outcomes], set(names)
    )
    return {
        "accuracy": Measured.mean_of(is_right.numpy()),
        "macro_f1": Measured(float(multiclass_f1_score(predictions, targets, max(2, len(names)))), f1_values),
        "calibration_error": _calibration_error(outcomes, is_right),
    }


def multi_label_scores(outcomes: Sequence[Outcome]) -> dict[str, Measured]:
    """Return the share of rows whose classes are all right, F1 over the classes that occur, and the calibration."""
    names = sorted({name for outcome in outcomes for name in (*outcome.prediction, *outcome.target)})
    index_of = {name: index for index, name in enumerate(names)}
    width = max(2, len(names))

    def as_matrix(labels_by_row: list[list[str]]) -> torch.Tensor:
        matrix = torch.zeros(len(labels_by_row), width, dtype=torch.long)
        for row, labels in zip(matrix, labels_by_row, strict=True):
            row[[index_of[name] for name in labels]] = 1
        return matrix

    # Each rank has all the rows, so the metrics must not add up their states over the ranks.
    by_class = MultilabelF1Score(width, average="none", sync_on_compute=False)
    overall = MultilabelF1Score(width, average="micro", sync_on_compute=False)
    for start in range(0, len(outcomes), _ROWS_AT_ONCE):
        rows = outcomes[start : start + _ROWS_AT_ONCE]
        matrices = as_matrix([row.prediction for row in rows]), as_matrix([row.target for row in rows])
        by_class.update(*matrices)
        overall.update(*matrices)

    is_right = torch.tensor([set(outcome.prediction) == set(outcome.target) for outcome in outcomes])
    predicted, true = [set(row.prediction) for row in outcomes], [set(row.target) for row in outcomes]
    # The micro F1 is a ratio: twice the classes that are predicted rightly, over those predicted and those true.
    micro_ratio = {
        number: (2 * len(row_predicted & row_true), len(row_predicted) + len(row_true))
        for number, (row_predicted, row_true) in enumerate(zip(predicted, true, strict=True))
    }
    macro_f1 = float(by_class.compute()[: len(names)].mean())
    return {
        "accuracy": Measured.mean_of(is_right.numpy()),
        "macro_f1": Measured(macro_f1, values_of_macro_f1(predicted, true, set(names))),
        "micro_f1": Measured(float(overall.compute()), values_of_ratios([micro_ratio])),
        "calibration_error": _calibration_error(outcomes, is_right),
    }


def value_scores(outcomes: Sequence[Outcome]) -> dict[str, Measured]:
    """Return the mean absolute error, and Pearson's and Spearman's correlation. A constant has a correlation of 0."""
    predictions = torch.tensor([outcome.prediction for outcome in outcomes], dtype=torch.float64)
    targets = torch.tensor([outcome.target for outcome in outcomes], dtype=torch.float64)
    errors = (predictions - targets).abs().numpy()
    scores = {"mean_absolute_error": Measured(float(mean_absolute_error(predictions, targets)), errors)}

    is_constant = predictions.min() == predictions.max() or targets.min() == targets.max()
    sides = predictions.numpy(), targets.numpy()
    with warnings.catch_warnings(action="ignore"):  # about a small variance
        pearson = 0.0 if is_constant else float(pearson_corrcoef(predictions, targets))
        spearman = 0.0 if is_constant else float(spearman_corrcoef(predictions, targets))
        scores["correlation"] = Measured(pearson, values_of_correlation(*sides))
        scores["rank_correlation"] = Measured(spearman, values_of_correlation(*map(_ranks, sides)))
    return scores


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of theirs."""
    in_order = np.sort(values)
    return (in_order.searchsorted(values, "left") + in_order.searchsorted(values, "right")) / 2


def pair_scores(outcomes: Sequence[Outcome]) -> dict[str, Measured]:
    """Return the share of pairs that are ranked right, of which a tie is half of one, and the mean lead."""
    leads = np.array([outcome.prediction for outcome in outcomes])
    return {"accuracy": Measured.mean_of((np.sign(leads) + 1) / 2), "reward_margin": Measured.mean_of(leads)}


def _calibration_error(outcomes: Sequence[Outcome], is_right: torch.Tensor) -> Measured:
    """Return the mean gap between the confidence of predictions and how often they are right."""
    confidences = torch.tensor([outcome.confidence for outcome in outcomes])
    if not confidences.isfinite().all():
        return Measured(math.nan)

    # A row adds its own gap, in the direction of its bin's.
    gaps = (confidences - is_right.float()).numpy()
    bins = (confidences * _CALIBRATION_BINS).long().numpy()
    row_values = gaps * np.sign(np.bincount(bins, gaps))[bins]
    return Measured(float(binary_calibration_error(confidences, is_right.long(), _CALIBRATION_BINS)), row_values)
