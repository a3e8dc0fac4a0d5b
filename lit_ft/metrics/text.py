"""Scores of predictions against their targets."""

import re
import unicodedata
from collections.abc import Sequence

import regex
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.text import rouge_score


class TextMetric(Metric):
    """The mean over rows of `score(prediction, target)`."""

    full_state_update = False
    higher_is_better = True
    total: Tensor
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def score(self, prediction: str, target: str) -> float:
        raise NotImplementedError

    def update(self, predictions: Sequence[str], targets: Sequence[str]) -> None:
        self.total += sum(self.score(*pair) for pair in zip(predictions, targets, strict=True))
        self.rows += len(targets)

    def compute(self) -> Tensor:
        return self.total / self.rows


class ExactMatch(TextMetric):
    """The share of predictions that equal their target, apart from white space around them."""

    def score(self, prediction: str, target: str) -> float:
        return float(prediction.strip() == target.strip())


class RougeL(TextMetric):
    """The F1 of the longest common subsequence of words, in any script."""

    # Scripts that are written without spaces are scored by character.
    _UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
    _WORD = regex.compile(rf"(?V1)[{_UNSPACED}--\p{{P}}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+")

    def score(self, prediction: str, target: str) -> float:
        prediction, target = (unicodedata.normalize("NFC", text) for text in (prediction, target))
        scores = rouge_score(
            prediction, target, rouge_keys="rougeL", normalizer=str.lower, tokenizer=self._WORD.findall
        )
        return float(scores["rougeL_fmeasure"])


class BoxAccuracy(TextMetric):
    """The share of predictions whose first box, `[x1,y1,x2,y2]`, is where the target's first is.

    Args:
        iou: A hit has an intersection over union of more than this.
    """

    _NUMBER = r"\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+))\s*"
    _BOX = re.compile(rf"\[{','.join([_NUMBER] * 4)}\]")

    def __init__(self, iou: float = 0.5) -> None:
        super().__init__()
        self.iou = iou

    def update(self, predictions: Sequence[str], targets: Sequence[str]) -> None:
        """A row whose target has no box is of another task, and doesn't count."""
        referring = [index for index, target in enumerate(targets) if self._BOX.search(target)]
        super().update([predictions[index] for index in referring], [targets[index] for index in referring])

    def score(self, prediction: str, target: str) -> float:
        found = [self._BOX.search(text) for text in (prediction, target)]
        ours, theirs = ([float(number) for number in box.groups()] if box else [0.0] * 4 for box in found)
        shared = _area([*map(max, ours[:2], theirs[:2]), *map(min, ours[2:], theirs[2:])])
        return float(shared > self.iou * (_area(ours) + _area(theirs) - shared))


def _area(box: Sequence[float]) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])
