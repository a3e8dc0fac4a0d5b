"""The scores of each named set, over one round of validation or testing.

A set is one validation or test data set. A batch is computed in passes, which are parts of it that fit in memory. A
pass may hold a filler: a dummy sequence that a rank without work computes to stay in step with the others.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torchmetrics import Metric

from lit_ft.common.batch import Batch, Encoded, EvalBatch, Prediction
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.generation.predictor import Predictor
from lit_ft.generation.sampler import Settings, answers_per_prompt
from lit_ft.metrics.intervals import Measured, values_of_ratios
from lit_ft.metrics.set_sums import UNKNOWN_ROW, SetSums
from lit_ft.metrics.structured import StructuredScores
from lit_ft.metrics.text import ExactMatch, RougeL, TextMetric
from lit_ft.objectives.by_row import sums_by_group
from lit_ft.objectives.choices import MultipleChoice
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.supervised import Supervised
from lit_ft.parallel import Backend

_OBJECTIVES_BY_ROWS: dict[str, type[Objective]] = {"choices": MultipleChoice}
"""The objective for each kind of rows that the model's own doesn't take. The default is `Supervised`."""
_ROWS_BETWEEN_SETS = 2**32
"""In the loss over all sets, each set's row numbers start this far after the last set's, so that none collide."""


class Evaluation:
    """Collects the losses, and the scores of generated answers, over a round of validation, testing or prediction.

    It is not a torch module, so that no strategy casts or shards the metrics' sums.

    Attributes:
        text_metrics: The metrics of generated text, by name. Each set gets its own copies.
        generates_in_validation: Whether validation generates answers too, as testing always does.
        measured: The latest round's scores with their row values, by `<set>/<score>`, and `loss` over all sets.
        token_scores: The names of those that are computed on tokens, and so depend on the tokenizer and the template.
    """

    def __init__(self, objective: Objective, metrics: Mapping[str, Metric], generation: Settings) -> None:
        """`metrics` are the user's own, and `generation` holds the generation settings."""
        self._objective = objective
        self._generation = generation
        self.text_metrics = {"exact_match": ExactMatch(), "rouge_l": RougeL(), **metrics}
        self.generates_in_validation = False
        self.measured: dict[str, Measured] = {}
        self.token_scores: set[str] = set()
        self.reset()

    @property
    def ranking_scores(self) -> list[str]:
        """The scores for which higher is better, as far as their names are known before any is computed."""
        return [*self.text_metrics, "token_accuracy"]

    def findings(self) -> dict[str, object]:
        """Return what the latest validation adds to a fit's `run.json`, by key."""
        return {}

    def reset(self) -> None:
        """Forget all that has been collected, for a new round."""
        self._sums_by_set: dict[str, SetSums] = defaultdict(SetSums)
        self._answer_sums_by_set: dict[str, SetSums] = defaultdict(SetSums)
        self._sets_in_overall_loss: set[str] = set()
        self._text_metrics_by_set: dict[str, dict[str, Metric]] = {}
        self._structured_by_set: dict[str, StructuredScores] = defaultdict(StructuredScores)
        self._predictor: Predictor | None = None

    def add(self, engine: Engine, batch: EvalBatch, generate: bool, all_samples: bool = False) -> list[Prediction]:
        """Score the batch's sequences, and with `generate` also answer its prompts. Return the answers, if any.

        Only with `all_samples` does a prompt get more than the first of its `num_return_sequences` answers.
        """
        if batch.in_overall_loss:
            self._sets_in_overall_loss.add(batch.set)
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
        """Run the objective on the batch's `sequences`, and add each row's sums to those of their set.

        A set whose kind of rows the model's objective doesn't take is scored by an objective that does.
        """
        objective = self._objective
        if batch.kind != objective.rows:
            objective = _OBJECTIVES_BY_ROWS.get(batch.kind, Supervised)()
        set_sums = self._sums_by_set[batch.set]
        knows_rows = len(batch.rows) == len(set(sequences.groups))  # a user's collator may join or split sequences

        for pass_batch in engine.passes(sequences):
            with engine.backend.inference(engine.network), torch.no_grad():
                # The result is in a list, because ZeRO 3 looks into whatever a forward pass returns.
                work = partial(sums_by_group, engine.network, pass_batch, objective.validate)
                [(groups, totals, terms)] = engine.network(lambda work=work: [work()])
            for term in terms:
                set_sums.declare(term.score, term.total)
            for place, (group, group_totals) in enumerate(zip(groups, totals, strict=True)):
                counted = set()  # two terms may be divided by the same total, which must count once
                for score, total, sums, is_by_group in terms:
                    row = batch.rows[group] if knows_rows and is_by_group else UNKNOWN_ROW
                    count = 0 if (score, total) in counted else group_totals.get(total, 0)
                    set_sums.add(score, total, row, float(sums[place]), count)
                    counted.add((score, total))

    def _add_sampled(self, batch: EvalBatch, prompts: Mapping[int, Encoded], backend: Backend) -> None:
        """Have the objective sample and score answers to the batch's prompts, and add up its scores."""
        set_sums = self._sums_by_set[batch.set]
        for score, mean in self._objective.validate_prompts(prompts).items():
            set_sums.declare(score, score)
            if backend.rank == 0:  # each rank has the scores of all
                for row, (total, size) in (mean.by_prompt or {UNKNOWN_ROW: (mean.total, mean.size)}).items():
                    set_sums.add(score, score, row, total, size)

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
        if not with_targets:
            return
        for name, metric in self._text_metrics_by_set[set_name].items():
            answers = [prediction.answer_with_calls for prediction in with_targets]
            metric.update(answers, [prediction.target_answer for prediction in with_targets])
            if isinstance(metric, TextMetric):
                for index, score in metric.latest_scores.items():
                    self._answer_sums_by_set[set_name].add(name, "rows", with_targets[index].number, score, 1)

    def results(self, stage: str, backend: Backend) -> dict[str, float]:
        """Return the scores over all ranks, as `<stage>/<set>/<score>` and `<stage>/loss`.

        `stage` is `val` or `test`. All ranks call this together.
        """
        self.measured = self._measure(backend)
        return {f"{stage}/{name}": score.value for name, score in self.measured.items()}

    def _measure(self, backend: Backend) -> dict[str, Measured]:
        """Return the scores of all ranks' rows, by `<set>/<score>`, and `loss` over all sets."""
        gathered = backend.all_gather_object((self._sums_by_set, self._answer_sums_by_set, self._structured_by_set))
        measured: dict[str, Measured] = {}
        overall = SetSums()
        self.token_scores = {"loss"}
        for set_number, set_name in enumerate(list(self._sums_by_set)):
            sums, answer_sums = SetSums(), SetSums()
            for sums_by_set, answer_sums_by_set, _ in gathered:
                sums.merge(sums_by_set[set_name])
                answer_sums.merge(answer_sums_by_set[set_name])
            if set_name in self._sets_in_overall_loss:
                overall.merge(sums, row_offset=set_number * _ROWS_BETWEEN_SETS)

            of_objective = sums.measure()
            if "accuracy_norm" not in of_objective and self._objective.sampling is None:
                self.token_scores.update(f"{set_name}/{score}" for score in of_objective)
            structured = StructuredScores.measure([structured_by_set[set_name] for *_, structured_by_set in gathered])
            scores = of_objective | self._text_scores(set_name, answer_sums)
            scores |= {name: Measured.mean_of(values) for name, values in structured.items()}
            measured |= {f"{set_name}/{name}": score for name, score in scores.items()}

        if overall.ratios:
            measured["loss"] = overall.measure()["loss"]
        return measured

    def _text_scores(self, set_name: str, answer_sums: SetSums) -> dict[str, Measured]:
        """Return the values of a set's text metrics. One that computes a dict gives a score for each of its keys."""
        scores: dict[str, Measured] = {}
        for name, metric in self._text_metrics_by_set.get(set_name, {}).items():
            computed = metric.compute()
            if isinstance(computed, dict):
                scores |= {f"{name}_{key}": Measured(float(value)) for key, value in computed.items()}
            else:
                ratio = answer_sums.ratios.get((name, "rows"))
                scores[name] = Measured(float(computed), values_of_ratios([ratio]) if ratio else None)
        return scores
