"""Continual-learning metrics, which say what a model kept and what it gained over a sequence of tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric


class SequenceMetric(Metric):
    """The base of metrics that summarize every task's score at every stage of a task sequence.

    A task sequence trains one model on several datasets in turn. Call `update` with the starting model's scores, and
    again after each task has been trained on. Each call is one stage.
    """

    full_state_update = False
    higher_is_better = True
    scores_by_stage: list[Tensor]

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)  # the scores have been reduced across ranks already
        self.add_state("scores_by_stage", [], dist_reduce_fx=None)

    def update(self, scores: Sequence[float] | Tensor) -> None:
        """Record the next stage's score on each task of the whole sequence."""
        self.scores_by_stage.append(torch.as_tensor(scores, dtype=torch.float64))

    def compute(self) -> Tensor:
        """Return the metric's mean over the tasks trained on so far, or NaN while those are too few."""
        trained_tasks = len(self.scores_by_stage) - 1
        scores = torch.stack(self.scores_by_stage)[:, :trained_tasks]  # (1 + tasks, tasks)
        return self.for_each_task(scores[0], scores[1:]).mean()

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        """Return the metric's value for each task that it applies to.

        Args:
            start: The starting model's scores, `(tasks,)`.
            after: `after[i, j]` is the score on task `j` after training on task `i`, `(tasks, tasks)`.
        """
        raise NotImplementedError


class Average(SequenceMetric):
    """The final model's mean score over the tasks."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        """Return the final score on each task."""
        return after[-1:]  # a slice, which is empty before the first task


class BackwardTransfer(SequenceMetric):
    """The mean change in the earlier tasks' scores since each was trained on."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        """Return, for each task but the last, its final score minus its score just after it was trained on."""
        change = after[-1:] - after.diagonal()  # (1, tasks)
        return change[:, :-1]


class ForwardTransfer(SequenceMetric):
    """The mean gain of the later tasks over the starting model, just before each was trained on."""

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        """Return, for each task but the first, its score just before it was trained on minus its starting score."""
        return after.diagonal(1) - start[1:]


class Forgetting(SequenceMetric):
    """The mean fall of the earlier tasks from the best score that each has had since it was trained on."""

    higher_is_better = False

    def for_each_task(self, start: Tensor, after: Tensor) -> Tensor:
        """Return, for each task but the last, its best score since it was trained on minus its final score.

        The final stage doesn't count towards the best, so a task that ends above its earlier best has a negative value.
        """
        falls = []
        for task in range(len(after) - 1):
            best_before_final = after[task:-1, task].max()
            falls.append(best_before_final - after[-1, task])
        return start.new_tensor(falls)
