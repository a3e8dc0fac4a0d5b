"""The scores of each named set, over one round of validation or testing."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

from lit_ft.common.batch import MAIN, EvalBatch, Prediction
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.generation.predictor import Predictor
from lit_ft.metrics.structured import StructuredScores
from lit_ft.metrics.text import ExactMatch, RougeL
from lit_ft.objectives.choices import MultipleChoice
from lit_ft.objectives.forward import StreamLoss, forward
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.supervised import Supervised
from lit_ft.parallel import Backend

_ALL_SETS = ""
_OTHERS: dict[str, type[Objective]] = {"choices": MultipleChoice}


class Evaluation:
    """Not a module, so that no strategy casts or shards the metrics' sums."""

    def __init__(self, objective: Objective, metrics: Mapping[str, Metric], generation: dict[str, Any]) -> None:
        self._objective, self._generation = objective, generation
        self.text_metrics = {"exact_match": ExactMatch(), "rouge_l": RougeL(), **metrics}
        self.generates_in_validation = False
        self.reset()

    def reset(self) -> None:
        self._sums: dict[str, Counter[Any]] = defaultdict(Counter)
        """For each set: the sum for each pair of a score and a total, and the count for each total."""
        self._texts: dict[str, dict[str, Metric]] = {}
        self._structured: dict[str, StructuredScores] = defaultdict(StructuredScores)
        self._predictor: Predictor | None = None

    def add(self, engine: Engine, batch: EvalBatch, generate: bool) -> list[Prediction]:
        if batch.scored is not None:
            objective = self._objective if batch.rows == self._objective.rows else _OTHERS.get(batch.rows, Supervised)()
            for part in engine.passes(batch.scored):
                with engine.backend.inference(engine.network):
                    _, sums = engine.network(
                        partial(forward, engine.network, part, {MAIN: StreamLoss(objective.validate)})
                    )
                totals = part.select((part.streams == MAIN).nonzero()[0]).totals
                for name in [batch.set, _ALL_SETS] if batch.in_overall_loss else [batch.set]:
                    self._sums[name].update(totals)
                    for score, _, total, value in sums:
                        self._sums[name].update({(score, total): float(value)})
        if not generate or batch.prompts is None:
            return []
        self._predictor = self._predictor or Predictor(engine, self._generation, run_seed())
        predictions = self._predictor(batch)
        if batch.set not in self._texts:
            self._texts[batch.set] = {
                key: one.clone().to(engine.network.device) for key, one in self.text_metrics.items()
            }
        for row in predictions:
            self._structured[batch.set].update(row)
        pairs = [(row.answer_with_calls, row.target_answer) for row in predictions if row.target is not None]
        for metric in self._texts[batch.set].values() if pairs else ():
            metric.update(*map(list, zip(*pairs, strict=True)))
        return predictions

    def results(self, stage: str, backend: Backend) -> dict[str, float]:
        """The scores over all ranks, which call this together."""
        results = {}
        of_ranks, structured = zip(*backend.all_gather_object((self._sums, self._structured)), strict=True)
        for name in sorted(self._sums, key=lambda name: name == _ALL_SETS):
            sums: Counter[Any] = Counter()
            for own in of_ranks:
                sums.update(own[name])
            scores = _means(sums)
            if name == _ALL_SETS:
                results[f"{stage}/loss"] = scores["loss"]
                continue
            for key, metric in self._texts.get(name, {}).items():
                value = metric.compute()
                scores |= {f"{key}_{part}": v for part, v in value.items()} if isinstance(value, dict) else {key: value}
            scores |= StructuredScores.compute([own[name] for own in structured])
            results |= {f"{stage}/{name}/{key}": float(value) for key, value in scores.items()}
        return results


def _means(sums: Mapping[Any, float]) -> dict[str, float]:
    means: dict[str, float] = {}
    for (score, total), value in ((key, value) for key, value in sums.items() if isinstance(key, tuple)):
        means[score] = means.get(score, 0.0) + (value / sums[total] if sums[total] else torch.nan)
        if score == "loss" and ("token_accuracy", "tokens") in sums:  # only then is the loss a cross-entropy
            means["perplexity"] = float(torch.tensor(means[score], dtype=torch.float64).exp())
    return means
