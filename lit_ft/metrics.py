"""The scores of a run, as torchmetrics classes."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.text import rouge_score


class TokenMetrics(Metric):
    """Loss, perplexity and accuracy, in which every trained token weighs the same."""

    full_state_update = False
    sums: Tensor

    def __init__(self, dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(3, dtype=dtype), dist_reduce_fx="sum")

    def update(self, loss: Tensor, correct: Tensor, tokens: int) -> None:
        self.sums += torch.stack([part.to(self.sums) for part in (loss, correct, torch.tensor(tokens))])

    def compute(self) -> dict[str, Tensor]:
        loss, accuracy = self.sums[:2] / self.sums[2]
        return {"loss": loss, "perplexity": loss.exp(), "token_accuracy": accuracy}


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
    _UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
    _WORD = re.compile(f"[{_UNSPACED}]|[^\\W_{_UNSPACED}]+")

    def score(self, prediction: str, target: str) -> float:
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


class SequenceMetric(Metric):
    """A figure of the matrix whose row `i` has every task's score after `i` tasks. Update it with one row at a time."""

    full_state_update = False
    higher_is_better = True
    rows: list[Tensor]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # scores are over all ranks already
        self.add_state("rows", [], dist_reduce_fx=None)

    def update(self, scores: Sequence[float] | Tensor) -> None:
        self.rows.append(torch.as_tensor(scores, dtype=torch.float64))

    def compute(self) -> Tensor:
        """Over the tasks that have been trained on. It is NaN while they are too few."""
        matrix = torch.stack(self.rows)[:, : len(self.rows) - 1]
        return self.for_each_task(matrix[0], matrix[1:]).mean()

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        raise NotImplementedError


class Average(SequenceMetric):
    """The final model's mean score."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        return after[-1:]


class BackwardTransfer(SequenceMetric):
    """How earlier tasks' scores have changed since each was trained on."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        return (after[-1:] - after.diagonal())[:, :-1]


class ForwardTransfer(SequenceMetric):
    """What later tasks gained over the starting model, just before they were trained on."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        return after.diagonal(1) - start[1:]


class Forgetting(SequenceMetric):
    """How far earlier tasks have fallen from their best score since they were trained on."""

    higher_is_better = False

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        return start.new_tensor([after[task:-1, task].max() - after[-1, task] for task in range(len(after) - 1)])
