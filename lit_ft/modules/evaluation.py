"""The scores of each named set, over one round of validation or testing."""

from collections.abc import Mapping

import torch
from torchmetrics import Metric

from lit_ft.common.batch import Prediction, TokenScores
from lit_ft.metrics.text import ExactMatch, RougeL, TokenMetrics


class Evaluation:
    """Not a module, so that no strategy casts or shards the metrics' sums."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.text_metrics = {"exact_match": ExactMatch(), "rouge_l": RougeL(), **metrics}
        self.generates_in_validation = False
        self.begin(torch.device("cpu"))

    def begin(self, device: torch.device) -> None:
        self._device = device
        self._tokens: dict[str, TokenMetrics] = {}
        self._texts: dict[str, dict[str, Metric]] = {}

    def add_scores(self, name: str, scores: TokenScores, apart: bool) -> None:
        for key in [name] if apart else [name, ""]:  # "" is all sets together
            if key not in self._tokens:
                dtype = torch.float32 if self._device.type == "mps" else torch.float64
                self._tokens[key] = TokenMetrics(dtype).to(self._device)
            self._tokens[key].update(scores.loss, scores.correct, scores.tokens)

    def add_predictions(self, name: str, predictions: list[Prediction]) -> None:
        if name not in self._texts:
            self._texts[name] = {key: metric.clone().to(self._device) for key, metric in self.text_metrics.items()}
        pairs = [(row.prediction, row.target) for row in predictions if row.target is not None]
        for metric in self._texts[name].values() if pairs else ():
            metric.update(*map(list, zip(*pairs, strict=True)))

    def results(self, stage: str) -> dict[str, float]:
        """Over all ranks, which call this together."""
        results = {}
        for name in filter(None, self._tokens):
            values = {**self._tokens[name].compute()}
            for key, metric in self._texts.get(name, {}).items():
                value = metric.compute()
                values.update(
                    {f"{key}_{part}": v for part, v in value.items()} if isinstance(value, dict) else {key: value}
                )
            results.update({f"{stage}/{name}/{key}": float(value) for key, value in values.items()})
        if "" in self._tokens:
            results[f"{stage}/loss"] = float(self._tokens[""].compute()["loss"])
        return results
