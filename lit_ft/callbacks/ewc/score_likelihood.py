"""The likelihood from which the Fisher of a classifier or a reward model is estimated."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.objectives.scores import Classification


def data_targets(head: ScoreHead, batch: Batch) -> Tensor:
    """Return the labels of a batch's scored sequences as floats, (sequences, outputs)."""
    labels = [fields["label"] for fields in batch.fields if "label" in fields]
    targets = Classification(head).targets(labels)
    return F.one_hot(targets, len(head.labels)).float() if targets.ndim == 1 else targets


def score_gradient(head: ScoreHead, scores: Tensor, targets: Tensor, are_draws: bool) -> Tensor:
    """Return the gradient of the negative log-likelihood for the scores. All three are (sequences, outputs).

    With `are_draws`, `targets` holds uniform numbers in [0, 1), from which the model's own labels are drawn. A value or
    a reward is then taken to have Gaussian noise, whose expected squared gradient is 1.
    """
    if head.is_scalar:
        return torch.ones_like(scores) if are_draws else scores - targets
    if head.problem == "multi_label_classification":
        probabilities = scores.sigmoid()
        return probabilities - ((targets < probabilities).float() if are_draws else targets)

    probabilities = scores.softmax(1)
    if are_draws:
        cumulative = probabilities.cumsum(1)
        drawn = torch.searchsorted(cumulative, targets[:, :1] * cumulative[:, -1:])
        targets = torch.zeros_like(scores).scatter_(1, drawn, 1.0)
    return probabilities - targets
