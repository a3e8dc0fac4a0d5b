"""Metrics that compare each generated text with its target."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.text import rouge_score

# The scripts that are written without spaces between words, and so are scored by character.
_UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_UNSPACED_CHARACTER = rf"[{_UNSPACED_SCRIPT}--\p{{P}}]\p{{M}}*"  # not punctuation, and with its combining marks
_SPACED_WORD = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED_SCRIPT}]+"  # letters, digits and marks of any other script
_WORD = regex.compile(rf"(?V1){_UNSPACED_CHARACTER}|{_SPACED_WORD}")  # `(?V1)` turns on `--`, the difference of sets

_COORDINATE = r"\s*([-+]?(?:\d+(?:\.\d*)?|\.\d+))\s*"
_BOX = re.compile(rf"\[{_COORDINATE},{_COORDINATE},{_COORDINATE},{_COORDINATE}\]")


class TextMetric(Metric):
    """The base of metrics that are the mean over rows of `score(prediction, target)`."""

    full_state_update = False
    higher_is_better = True
    total: Tensor
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")
        self.latest_scores: dict[int, float] = {}
        """The score of each row of the latest batch that counts, by its index in that batch."""

    def score(self, prediction: str, target: str) -> float:
        """Return the score of one row's prediction."""
        raise NotImplementedError

    def applies_to(self, target: str) -> bool:
        """Return whether a row with this target counts."""
        return True

    def update(self, predictions: Sequence[str], targets: Sequence[str]) -> None:
        """Add the scores of a batch of rows."""
        pairs = enumerate(zip(predictions, targets, strict=True))
        self.latest_scores = {
            index: self.score(text, target) for index, (text, target) in pairs if self.applies_to(target)
        }
        self.total += sum(self.latest_scores.values())
        self.rows += len(self.latest_scores)

    def compute(self) -> Tensor:
        """Return the mean score of the rows so far."""
        return self.total / self.rows


class ExactMatch(TextMetric):
    """The share of predictions that equal their target, apart from white space around them."""

    def score(self, prediction: str, target: str) -> float:
        """Return 1 if the stripped texts are equal, and otherwise 0."""
        return float(prediction.strip() == target.strip())


class RougeL(TextMetric):
    """ROUGE-L, the F1 of the longest common subsequence of words, for text in any script."""

    def score(self, prediction: str, target: str) -> float:
        """Return the ROUGE-L F1 of two texts, ignoring case, punctuation and how accents are encoded."""
        scores = rouge_score(
            unicodedata.normalize("NFC", prediction),
            unicodedata.normalize("NFC", target),
            rouge_keys="rougeL",
            normalizer=str.lower,
            tokenizer=_WORD.findall,
        )
        return float(scores["rougeL_fmeasure"])


class BoxAccuracy(TextMetric):
    """The share of predictions whose first box, `[x1,y1,x2,y2]`, is where the target's first is.

    Args:
        iou: A hit has an intersection over union of more than this.
    """

    def __init__(self, iou: float = 0.5) -> None:
        super().__init__()
        self.iou = iou

    def applies_to(self, target: str) -> bool:
        """Return whether the target has a box. Other rows belong to another task, and don't count."""
        return _BOX.search(target) is not None

    def score(self, prediction: str, target: str) -> float:
        """Return 1 if the first boxes of the two texts overlap by more than `iou`, and otherwise 0."""
        predicted_box = _find_first_box(prediction)
        target_box = _find_first_box(target)
        intersection = predicted_box.intersect(target_box).area
        union = predicted_box.area + target_box.area - intersection
        return float(intersection > self.iou * union)


class _Box(NamedTuple):
    """A bounding box, by its top left and bottom right corners."""

    x1: float
    y1: float
    x2: float
    y2: float

    @property
    def area(self) -> float:
        """The box's area, which is 0 if its corners are the wrong way round."""
        return max(0, self.x2 - self.x1) * max(0, self.y2 - self.y1)

    def intersect(self, other: "_Box") -> "_Box":
        """Return the region that both boxes cover."""
        return _Box(max(self.x1, other.x1), max(self.y1, other.y1), min(self.x2, other.x2), min(self.y2, other.y2))


def _find_first_box(text: str) -> _Box:
    """Return the first `[x1,y1,x2,y2]` in a text, or an empty box if there is none."""
    match = _BOX.search(text)
    return _Box(*map(float, match.groups())) if match else _Box(0.0, 0.0, 0.0, 0.0)
