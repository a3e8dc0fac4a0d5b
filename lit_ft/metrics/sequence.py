"""What a model kept and gained over a sequence of tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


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
