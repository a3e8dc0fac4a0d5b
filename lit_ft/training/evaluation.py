"""The scores of each named set, over one round of validation or testing.

A set is one validation or test data set. A batch is computed in passes, which are parts of it that fit in memory. A
pass may hold a filler: a dummy sequence that a rank without work computes to stay in step with the others.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torchmetrics import Metric

from lit_ft.common.batch import MAIN, Batch, Encoded, EvalBatch, Prediction
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.generation.predictor import Predictor
from lit_ft.generation.sampler import Settings, answers_per_prompt
from lit_ft.metrics.structured import StructuredScores
from lit_ft.metrics.text import ExactMatch, RougeL
from lit_ft.objectives.choices import MultipleChoice
from lit_ft.objectives.forward import StreamLoss, forward
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.supervised import Supervised
from lit_ft.parallel import Backend

_ALL_SETS = ""
"""The name under which the sums of the overall loss are kept."""
_OBJECTIVES_BY_ROWS: dict[str, type[Objective]] = {"choices": MultipleChoice}
"""The objective for each kind of rows that the model's own doesn't take. The default is `Supervised`."""


@dataclass
class _ScoreSums:
    """The sums of a set's scores, and the totals that they will be divided by, such as its number of tokens."""

    sums: dict[tuple[str, str], float] = field(default_factory=dict)
    """Each sum, by the name of its score and the name of its total."""
    totals: Counter[str] = field(default_factory=Counter)

    def add(self, sums: Iterable[tuple[tuple[str, str], float]], totals: Mapping[str, int]) -> None:
        """Add the sums and totals of a pass, or of another rank."""
        self.totals.update(totals)
        for key, value in sums:
            self.sums[key] = self.sums.get(key, 0.0) + value

    def means(self) -> dict[str, float]:
        """Return each score: its sums, each divided by its total, added up. A total of zero gives NaN."""
        is_cross_entropy = ("token_accuracy", "tokens") in self.sums
        means: dict[str, float] = {}
        for (score, total), value in self.sums.items():
            mean = value / self.totals[total] if self.totals[total] else torch.nan
            means[score] = means.get(score, 0.0) + mean
            if score == "loss" and is_cross_entropy:
                # torch's `exp` gives infinity where Python's would raise.
                means["perplexity"] = float(torch.tensor(means[score], dtype=torch.float64).exp())
        return means


class Evaluation:
    """Collects the losses, and the scores of generated answers, over a round of validation, testing or prediction.

    It is not a torch module, so that no strategy casts or shards the metrics' sums.

    Attributes:
        text_metrics: The metrics of generated text, by name. Each set gets its own copies.
        generates_in_validation: Whether validation generates answers too, as testing always does.
    """

    def __init__(self, objective: Objective, metrics: Mapping[str, Metric], generation: Settings) -> None:
        """`metrics` are the user's own, and `generation` holds the generation settings."""
        self._objective = objective
        self._generation = generation
        self.text_metrics = {"exact_match": ExactMatch(), "rouge_l": RougeL(), **metrics}
        self.generates_in_validation = False
        self.reset()

    def reset(self) -> None:
        """Forget all that has been collected, for a new round."""
        self._sums_by_set: dict[str, _ScoreSums] = defaultdict(_ScoreSums)
        self._text_metrics_by_set: dict[str, dict[str, Metric]] = {}
        self._structured_by_set: dict[str, StructuredScores] = defaultdict(StructuredScores)
        self._predictor: Predictor | None = None

    def add(self, engine: Engine, batch: EvalBatch, generate: bool, all_samples: bool = False) -> list[Prediction]:
        """Score the batch's sequences, and with `generate` also answer its prompts. Return the answers, if any.

        Only with `all_samples` does a prompt get more than the first of its `num_return_sequences` answers.
        """
        if batch.scored is not None:
            self._add_losses(engine, batch, batch.scored)
        if batch.to_sample is not None:
            self._add_sampled(batch, batch.to_sample, engine.backend)
        if not generate or batch.prompts is None:
            return []

        if self._predictor is None:
            samples = answers_per_prompt(self._generation) if all_samples else 1
            self._predictor = Predictor(engine, self._generation, run_seed(), samples=samples)
        predictions = self._predictor(batch)
        self._add_predictions(batch.set, predictions, engine.network.device)
        return predictions

    def _add_losses(self, engine: Engine, batch: EvalBatch, sequences: Batch) -> None:
        """Run the objective on the batch's `sequences`, and add its sums to those of their set and of all sets.

        A set whose kind of rows the model's objective doesn't take is scored by an objective that does.
        """
        objective = self._objective
        if batch.kind != objective.rows:
            objective = _OBJECTIVES_BY_ROWS.get(batch.kind, Supervised)()
        losses = {MAIN: StreamLoss(objective.validate)}

        for pass_batch in engine.passes(sequences):
            with engine.backend.inference(engine.network):
                _, sums = engine.network(partial(forward, engine.network, pass_batch, losses))
            values = [((score, total), float(value)) for score, _, total, value in sums]
            without_fillers = pass_batch.select((pass_batch.streams == MAIN).nonzero()[0])
            self._add_sums(batch, values, without_fillers.totals)

    def _add_sampled(self, batch: EvalBatch, prompts: Mapping[int, Encoded], backend: Backend) -> None:
        """Have the objective sample and score answers to the batch's prompts, and add up its scores."""
        means = self._objective.validate_prompts(prompts)
        if backend.rank > 0:  # each rank has the scores of all
            means = {}
        sums = [((score, score), mean.total) for score, mean in means.items()]
        self._add_sums(batch, sums, {score: mean.size for score, mean in means.items()})

    def _add_sums(self, batch: EvalBatch, sums: list[tuple[tuple[str, str], float]], totals: Mapping[str, int]) -> None:
        """Add sums and their totals to those of the batch's set and, if it counts there, of all sets."""
        self._sums_by_set[batch.set].add(sums, totals)
        if batch.in_overall_loss:
            self._sums_by_set[_ALL_SETS].add(sums, totals)

    def _add_predictions(self, set_name: str, predictions: list[Prediction], device: torch.device) -> None:
        """Compare the predictions with their targets: as text, and as tool calls, JSON or class labels.

        Reasoning is left out of both sides, so an answer is compared with the target's answer.
        """
        if set_name not in self._text_metrics_by_set:
            copies = {name: metric.clone().to(device) for name, metric in self.text_metrics.items()}
            self._text_metrics_by_set[set_name] = copies

        for prediction in predictions:
            self._structured_by_set[set_name].update(prediction)

        with_targets = [prediction for prediction in predictions if prediction.target is not None]
        if with_targets:
            for metric in self._text_metrics_by_set[set_name].values():
                answers = [prediction.answer_with_calls for prediction in with_targets]
                targets = [prediction.target_answer for prediction in with_targets]
                metric.update(answers, targets)

    def results(self, stage: str, backend: Backend) -> dict[str, float]:
        """Return the scores over all ranks, as `<stage>/<set>/<score>` and `<stage>/loss`.

        `stage` is `val` or `test`. All ranks call this together.
        """
        gathered = backend.all_gather_object((self._sums_by_set, self._structured_by_set))

        def means_of(set_name: str) -> dict[str, float]:
            merged = _ScoreSums()
            for sums_by_set, _ in gathered:
                merged.add(sums_by_set[set_name].sums.items(), sums_by_set[set_name].totals)
            return merged.means()

        results: dict[str, float] = {}
        for set_name in [name for name in self._sums_by_set if name != _ALL_SETS]:
            scores = means_of(set_name) | self._text_scores(set_name)
            scores |= StructuredScores.compute([structured_by_set[set_name] for _, structured_by_set in gathered])
            results |= {f"{stage}/{set_name}/{name}": float(value) for name, value in scores.items()}

        if _ALL_SETS in self._sums_by_set:
            results[f"{stage}/loss"] = means_of(_ALL_SETS)["loss"]
        return results

    def _text_scores(self, set_name: str) -> dict[str, float]:
        """Return the values of a set's text metrics. One that computes a dict gives a score for each of its keys."""
        scores: dict[str, float] = {}
        for name, metric in self._text_metrics_by_set.get(set_name, {}).items():
            computed = metric.compute()
            if isinstance(computed, dict):
                scores |= {f"{name}_{key}": float(value) for key, value in computed.items()}
            else:
                scores[name] = float(computed)
        return scores
