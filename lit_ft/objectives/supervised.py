"""Supervised fine-tuning."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.common.errors import UsageError
from lit_ft.compute.head import TokenLoss, cross_entropy
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms


class Supervised(Objective):
    """The mean loss of the trained tokens. Validation always reports plain cross-entropy.

    Args:
        loss: A function from logits (tokens, vocabulary) and labels (tokens,) to each token's loss, or to their sum.
            The default is the cross-entropy.
        label_smoothing: Smoothing of that default.
    """

    def __init__(self, loss: TokenLoss | None = None, label_smoothing: float = 0.0) -> None:
        if not 0 <= label_smoothing < 1 or (label_smoothing and loss is not None):
            raise UsageError("model.label_smoothing must be from 0 to below 1, and is for the built-in loss only.")

        self.loss: TokenLoss = loss or cross_entropy
        if label_smoothing:
            self.loss = partial(F.cross_entropy, reduction="sum", label_smoothing=label_smoothing)

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the summed loss of the trained tokens, which is later divided by their number in the whole step."""
        return {"loss": (output.over_logits(self.loss), "tokens")}

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the trained tokens' cross-entropy, and the share of them that are the model's likeliest."""
        return {
            "loss": (output.over_logits(cross_entropy), "tokens"),
            "token_accuracy": (output.over_logits(_is_correct), "tokens"),
        }


def _is_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """Return whether each label, (tokens,), has the highest of its logits, (tokens, vocabulary)."""
    return logits.argmax(-1) == labels
