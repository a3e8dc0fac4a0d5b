"""The losses of a model with a score head: on rows with a label, and on preference pairs."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import Batch, FieldValue, upload
from lit_ft.common.errors import UsageError
from lit_ft.compute.classifier import ClassifierOutput
from lit_ft.compute.output import ModelOutput
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.objectives.objective import Objective, Terms


class Classification(Objective):
    """The cross-entropy of one class, the binary cross-entropy of several, or the squared error of a value.

    Args:
        head: The model's outputs.
        label_smoothing: Smoothing of the cross-entropy of one class.
    """

    rows = "labels"  # type: ignore[assignment]  # only lit-ft's own objective takes this kind

    def __init__(self, head: ScoreHead, label_smoothing: float = 0.0) -> None:
        self.head = head
        self.label_smoothing = label_smoothing

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return each row's loss, and for one class whether it is the likeliest."""
        scores = cast(ClassifierOutput, output).scores
        targets = upload(self.targets(batch.field_values("label")), output.device)
        terms: Terms = {"loss": (self.losses(scores, targets, self.label_smoothing), "rows")}
        if self.head.problem == "single_label_classification":
            terms["accuracy"] = (scores.argmax(1) == targets, "rows")
        return terms

    def targets(self, labels: Sequence[FieldValue]) -> Tensor:
        """Return rows' labels as the loss takes them: class indices, (rows,), or else floats, (rows, outputs)."""
        head = self.head
        try:
            if head.problem == "single_label_classification":
                return torch.tensor([head.index_of[cast(str, label)] for label in labels], dtype=torch.long)
            if head.problem == "regression":
                return torch.tensor([float(cast(str, label)) for label in labels]).view(-1, 1)
        except (KeyError, TypeError, ValueError) as error:  # streamed rows are not known before the run
            raise UsageError(f"A row's label doesn't suit {head.problem}: {error}.") from None

        targets = torch.zeros(len(labels), len(head.labels))
        for row_targets, label in zip(targets, labels, strict=True):
            row_targets[[head.index_of[name] for name in names_in(label) if name in head.index_of]] = 1
        return targets

    def losses(self, scores: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Return each row's loss, (rows,), from its scores, (rows, outputs)."""
        if self.head.problem == "single_label_classification":
            return F.cross_entropy(scores, targets, reduction="none", label_smoothing=label_smoothing)
        if self.head.problem == "regression":
            return (scores - targets).square()[:, 0]
        return F.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)


class PairwiseReward(Objective):
    """The Bradley–Terry loss of a reward model: `−log σ(chosen − rejected − margin)`.

    Args:
        margin: How far the chosen answer's reward should lead, in a pair that has no `margin` of its own.
        center_rewards_coefficient: The weight of `(chosen + rejected)²`, which keeps rewards around zero.
    """

    rows = "pairs"
    dropout = False  # the two sides share their prompt's computation

    def __init__(self, margin: float = 0.0, center_rewards_coefficient: float = 0.0) -> None:
        self.margin = margin
        self.center_rewards_coefficient = center_rewards_coefficient

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return each pair's loss, whether it is ranked right, and by how much."""
        scores = cast(ClassifierOutput, output).scores
        leads = _leads(scores).detach()
        return {
            "loss": (self.losses(scores, batch), "pairs"),
            "accuracy": ((leads.sign() + 1) / 2, "pairs"),  # a tie is half right
            "reward_margin": (leads, "pairs"),
        }

    def losses(self, scores: Tensor, batch: Batch) -> Tensor:
        """Return each pair's loss, (pairs,), from its two rewards, (sequences, 1)."""
        fields = batch.fields or [{}] * len(batch)
        margins = torch.tensor(
            [fields[index].get("margin", self.margin) for index in batch.chosen], dtype=torch.float32
        )
        losses = -F.logsigmoid(_leads(scores) - upload(margins, scores.device))
        return losses + self.center_rewards_coefficient * scores.view(-1, 2).sum(1).square()


def _leads(scores: Tensor) -> Tensor:
    """Return the chosen reward minus the rejected one, (pairs,). A pair's sequences are adjacent, the chosen first."""
    chosen, rejected = scores.view(-1, 2).unbind(1)
    return chosen - rejected


def names_in(label: FieldValue) -> list[str]:
    """Return the one or several names of a label."""
    return [label] if isinstance(label, str) else list(cast(Sequence[str], label))
