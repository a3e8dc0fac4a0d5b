"""The diagonal Fisher: the sum over examples of each one's squared gradient.

It is divided by the same sum for the logits. A penalty weighted by it is then about the squared change of the logits,
whatever is trained, however long the examples are and however sure the model is of them.
"""

import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.callbacks.ewc.squared_gradients import (
    BatchLoss,
    ParameterMap,
    Squares,
    by_layer,
    can_go_by_layer,
    of_one_example,
)
from lit_ft.common.batch import Batch, upload
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.common.overrides import in_eval_mode
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import CrossEntropy, LogitSum, cross_entropy


def estimate_fisher(engine: Engine, batches: Iterable[Batch], sampled: bool) -> dict[str, Tensor]:
    """This rank's shards of the Fisher. All ranks call it together, each with as many batches."""
    backend, trainable, likelihood = engine.backend, engine.trainable(), _Likelihood(sampled)
    totals: dict[str, Tensor] = {}

    layout, method = ParameterMap(engine), None
    with in_eval_mode(engine.network), torch.enable_grad(), _differentiable_in_eval_mode(engine.network):
        for batch in batches:
            method = method or _choose_method(layout, batch)
            for name, square in method(layout, batch, partial(likelihood.term, engine.network.device)):
                totals[name] = totals[name].add_(square) if name in totals else square
    scale = float(backend.all_reduce(likelihood.squared_gradient.to(backend.device)))
    if not 0 < scale < np.inf:
        raise UsageError(f"The Fisher can't be estimated: the gradient of these examples' logits is {scale}.")
    return {
        n: (totals[n] if backend.shards_weights else layout.over_ranks(n, totals.pop(n))).div_(scale) for n in trainable
    }


def _differentiable_in_eval_mode(network: nn.Module) -> AbstractContextManager[object]:
    """cuDNN's recurrent layers have no backward pass in eval mode, so do without cuDNN."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
    return torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()


Method = Callable[[ParameterMap, Batch, BatchLoss], Squares]


def _by_batch(layout: ParameterMap, batch: Batch, term: BatchLoss) -> Squares:
    ids = batch.inputs["input_ids"]
    inputs = {**batch.inputs, "example": torch.arange(len(ids))[:, None].expand_as(ids)}  # so that no token is shared
    for part in layout.engine.passes(replace(batch, inputs=inputs)):
        yield from by_layer(layout, part, term)


def _one_by_one(layout: ParameterMap, batch: Batch, term: BatchLoss) -> Squares:
    for index in range(max(layout.engine.backend.all_gather_object(len(batch)))):  # as many as any other rank
        yield from of_one_example(layout, batch.select([index]) if index < len(batch) else batch.filler(), term)


def _choose_method(layout: ParameterMap, batch: Batch) -> Method:
    """Going by layer misses a weight that is used outside its own layer, so two examples try it first."""
    if layout.network.checkpointed or not can_go_by_layer(layout):  # it would keep each layer's input
        return _one_by_one
    trial, sums, device = batch.select(range(min(2, len(batch)))), [], layout.engine.network.device
    for method in (_one_by_one, _by_batch):
        found = dict.fromkeys(layout.slots, 0.0)
        for name, square in method(layout, trial, partial(_unlikely, device)):
            found[name] += float(square.sum())
        sums.append(layout.engine.backend.all_reduce(torch.tensor(list(found.values()))))
    tolerance = 1e-3 if layout.engine.network.compute_dtype == torch.float32 else 0.3
    agree = (sums[0] - sums[1]).abs() <= tolerance * (sums[0] + 1e-3 * sums[0].mean())
    return _by_batch if agree.all() else _one_by_one


def _unlikely(device: torch.device, batch: Batch) -> LogitSum:
    """Where a model is sure of the label, the gradient is mostly rounding, and no two ways agree."""
    return LogitSum(cross_entropy, upload(batch.targets // 2, device).__getitem__)


class _Likelihood(CrossEntropy):
    """The cross-entropy of the data's labels, or of labels drawn from the model."""

    def __init__(self, sampled: bool) -> None:
        self.sampled, self.squared_gradient = sampled, torch.zeros(())

    def term(self, device: torch.device, batch: Batch) -> LogitSum:
        return LogitSum(self, upload(_draws(batch) if self.sampled else batch.targets, device).__getitem__)

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.sampled:
            below = logits.softmax(-1).cumsum_(-1)
            targets = torch.searchsorted(below, targets[:, None] * below[:, -1:])[:, 0]
        loss, grad = super().with_gradient(logits, targets)
        self.squared_gradient = self.squared_gradient + torch.linalg.vector_norm(grad).square()
        return loss, grad


def _draws(batch: Batch) -> Tensor:
    """A uniform number for each trained position. It follows from the example alone, not from its batch or rank."""
    ids, real = (batch.inputs[name].numpy() for name in ("input_ids", "attention_mask"))
    draws = [
        np.random.default_rng([run_seed(), zlib.crc32(own[mask == 1].tobytes())]).random(count, dtype=np.float32)
        for own, mask, count in zip(ids, real, batch.trained.sum(1).tolist(), strict=True)
    ]
    return torch.from_numpy(np.concatenate(draws))
