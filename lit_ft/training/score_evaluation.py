"""The scores of a classifier or a reward model on each named set, over one round of evaluation."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from lit_ft.common.batch import MAIN, Batch, Encoded, EvalBatch, Group, ScoredRow
from lit_ft.compute.classifier import score_sequences
from lit_ft.compute.engine import Engine
from lit_ft.metrics import classification
from lit_ft.metrics.classification import Outcome
from lit_ft.metrics.intervals import Measured
from lit_ft.models.classifier.head import Problem, ScoreHead
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.scores import Classification, PairwiseReward, names_in
from lit_ft.parallel import Backend
from lit_ft.reporting.mistakes import Mistakes, SetMistakes, as_line
from lit_ft.training.evaluation import Evaluation

_SCORES_OF_PROBLEM: dict[Problem, Callable[[Sequence[Outcome]], dict[str, Measured]]] = {
    "single_label_classification": classification.class_scores,
    "multi_label_classification": classification.multi_label_scores,
    "regression": classification.value_scores,
    "reward": classification.pair_scores,
}


class ScoreEvaluation(Evaluation):
    """Collects what becomes of each row under a score head. Nothing is generated."""

    def __init__(self, objective: Objective, head: ScoreHead) -> None:
        self._head = head
        self._latest_mistakes: dict[str, SetMistakes] = {}
        self._validation_mistakes: dict[str, SetMistakes] = {}
        super().__init__(objective, {}, {})

    @property
    def ranking_scores(self) -> list[str]:
        """The scores for which higher is better."""
        return ["accuracy", "macro_f1", "micro_f1", "correlation", "rank_correlation", "reward_margin"]

    def reset(self) -> None:
        """Forget all that has been collected, for a new round."""
        self._outcomes: dict[str, dict[int, Outcome]] = defaultdict(dict)
        """Each set's rows, by their index in it."""
        self._mistakes: dict[str, Mistakes] = defaultdict(Mistakes)

    def add(self, engine: Engine, batch: EvalBatch, generate: bool, all_samples: bool = False) -> list[ScoredRow]:
        """Score the batch's rows, and with `generate` return the result of each."""
        assert batch.scored is not None and batch.groups is not None
        outcomes, mistakes = self._outcomes[batch.set], self._mistakes[batch.set]  # a rank without rows has the set too
        numbered_groups = list(batch.groups.items())

        rows = []
        for pass_batch in engine.passes(batch.scored):
            with engine.backend.inference(engine.network):
                scores = score_sequences(engine.network, pass_batch).cpu()
            for place, group_batch, group_scores in _split_into_groups(pass_batch, scores):
                number, group = numbered_groups[place]
                row = ScoredRow(batch.set, number, group[0].id, group[0].text or "", "", columns=group[0].columns)
                if len(group) == 2:
                    outcomes[number] = self._judge_pair(row, group, group_batch, group_scores)
                else:
                    self._fill_in_prediction(row, group_scores[0], with_probabilities=generate)
                    if "label" in group[0].fields:
                        outcomes[number] = self._judge_label(row, group[0], group_scores)
                mistakes.add(as_line(row))
                rows.append(row)
        return sorted(rows, key=lambda row: row.number) if generate else []

    def _fill_in_prediction(self, row: ScoredRow, scores: Tensor, with_probabilities: bool) -> None:
        """Give a row the prediction that its scores, (outputs,), stand for."""
        head = self._head
        if head.is_scalar:
            row.prediction = float(scores)
            return

        if head.problem == "single_label_classification":
            probabilities = scores.softmax(0)
            row.prediction = head.labels[int(scores.argmax())]
            row.confidence = float(probabilities.max())
        else:
            probabilities = scores.sigmoid()
            row.prediction = [head.labels[index] for index in (scores > 0).nonzero()[:, 0].tolist()]
            row.confidence = float(scores.abs().sigmoid().prod())  # that each class is decided right
        if with_probabilities:
            row.probabilities = dict(zip(head.labels, probabilities.tolist(), strict=True))

    def _judge_label(self, row: ScoredRow, sequence: Encoded, scores: Tensor) -> Outcome:
        """Give a row its target, and return its outcome. `scores` is (1, outputs)."""
        head, label = self._head, sequence.fields["label"]
        if head.is_scalar:
            row.target = float(cast(str, label))
        else:
            row.target = cast(str, label) if head.problem == "single_label_classification" else names_in(label)

        loss = None
        is_unknown_class = isinstance(row.target, str) and row.target not in head.index_of
        if isinstance(self._objective, Classification) and not is_unknown_class:
            loss = float(self._objective.losses(scores, self._objective.targets([label])))
        return Outcome(row.prediction, row.target, row.confidence, loss)

    def _judge_pair(self, row: ScoredRow, pair: Group, batch: Batch, scores: Tensor) -> Outcome:
        """Give a row its pair's texts and rewards, and return its outcome. `scores` is (2, 1)."""
        chosen, rejected = (sequence.text or "" for sequence in pair)
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        row.text = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1] or shared
        chosen_reward, rejected_reward = scores[:, 0].tolist()
        row.pair = {
            "chosen": chosen.removeprefix(row.text),
            "rejected": rejected.removeprefix(row.text),
            "chosen_reward": chosen_reward,
            "rejected_reward": rejected_reward,
        }

        lead = scores[0] - scores[1]
        row.target = "chosen"
        row.prediction = "chosen" if lead > 0 else "rejected" if lead < 0 else "tie"
        row.confidence = float(lead.abs().sigmoid())
        loss = cast(PairwiseReward, self._objective).losses(scores, batch)
        return Outcome(float(lead), row.target, row.confidence, float(loss))

    def results(self, stage: str, backend: Backend) -> dict[str, float]:
        """Return the scores over all ranks, and keep a validation's mistakes for the report."""
        results = super().results(stage, backend)
        if stage == "val":
            self._validation_mistakes = self._latest_mistakes
        return results

    def _measure(self, backend: Backend) -> dict[str, Measured]:
        self._latest_mistakes = {}
        gathered = backend.all_gather_object((self._outcomes, self._mistakes))
        results: dict[str, Measured] = {}
        of_all_sets: list[Outcome] = []
        for set_name in self._outcomes:
            by_number: dict[int, Outcome] = {}
            mistakes = Mistakes()
            for outcomes_by_set, mistakes_by_set in gathered:
                by_number |= outcomes_by_set[set_name]
                mistakes.merge(mistakes_by_set[set_name])
            self._latest_mistakes[set_name] = mistakes.summary()

            outcomes = [by_number[number] for number in sorted(by_number)]
            scores = {"loss": classification.mean_loss(outcomes), **_SCORES_OF_PROBLEM[self._head.problem](outcomes)}
            results |= {f"{set_name}/{name}": value for name, value in scores.items()}
            of_all_sets += outcomes

        if of_all_sets:
            results["loss"] = classification.mean_loss(of_all_sets)
        return results

    def findings(self) -> dict[str, object]:
        """Return the model's outputs, and its mistakes in the latest validation."""
        return {"score_head": self._head.to_stored(), "mistakes": self._validation_mistakes}


def _split_into_groups(batch: Batch, scores: Tensor) -> Iterator[tuple[int, Batch, Tensor]]:
    """Yield each group of a pass that is no filler: its place among those collated, its sequences and their scores."""
    sequences = np.flatnonzero(batch.streams == MAIN)
    for place in np.unique(batch.groups[sequences]).tolist():
        is_member = batch.groups[sequences] == place
        yield place, batch.select(sequences[is_member]), scores[is_member]
