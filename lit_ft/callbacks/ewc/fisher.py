"""The diagonal Fisher: the sum over examples of each one's squared gradient.

It is divided by the same sum for the logits. A penalty weighted by it is then about the squared change of the logits,
whatever is trained, however long the examples are and however sure the model is of them.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.callbacks.ewc.squared_gradients import Squares, Subject, by_layer, can_go_by_layer, of_one_example
from lit_ft.common.batch import IGNORE, Tensors, run_seed
from lit_ft.common.errors import UsageError
from lit_ft.compute.head import CrossEntropy, Term
from lit_ft.compute.network import TermMaker
from lit_ft.compute.passes import select, weightless
from lit_ft.models.structure import in_eval_mode


def estimate_fisher(module: Any, batches: Iterable[Tensors], sampled: bool) -> dict[str, Tensor]:
    """This rank's parts. All ranks call it together, each with as many batches."""
    verbs, trainable, likelihood = module.verbs, module.trainable(), _Likelihood(sampled)
    totals: dict[str, Tensor] = {}

    def over_ranks(name: str, square: Tensor) -> Tensor:
        parameter = trainable[name]
        return verbs.part_of(parameter, verbs.sum(square)).to(verbs.master(parameter).device, copy=verbs.ranks > 1)

    subject, method = Subject(module), None
    with in_eval_mode(module.network), torch.enable_grad(), _differentiable_in_eval_mode(module.network):
        for tokens in batches:
            method = method or _choose_method(subject, tokens)
            for name, square in method(subject, tokens, likelihood.term):
                # Where no rank can hold the whole, ranks run the same passes and share out each square at once.
                square = over_ranks(name, square) if verbs.shards_weights else square
                totals[name] = totals[name].add_(square) if name in totals else square
    scale = float(verbs.sum(likelihood.squared_slope.to(verbs.device)))
    if not 0 < scale < np.inf:
        raise UsageError(f"The Fisher can't be estimated: the gradient of these examples' logits is {scale}.")
    return {n: (totals[n] if verbs.shards_weights else over_ranks(n, totals.pop(n))).div_(scale) for n in trainable}


def _differentiable_in_eval_mode(network: nn.Module) -> AbstractContextManager[Any]:
    """cuDNN's recurrent layers are not."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
    return torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()


Method = Callable[[Subject, Tensors, TermMaker], Squares]


def _by_batch(subject: Subject, tokens: Tensors, term: TermMaker) -> Squares:
    apart = torch.arange(len(tokens["input_ids"]))[:, None].expand_as(tokens["input_ids"])
    for part in subject.passes({**tokens, "example": apart}):  # so that no token is shared
        yield from by_layer(subject, part, term)


def _one_by_one(subject: Subject, tokens: Tensors, term: TermMaker) -> Squares:
    for example in _examples(subject, tokens):
        yield from of_one_example(subject, example, term)


def _examples(subject: Subject, tokens: Tensors) -> Iterator[Tensors]:
    """Each example alone, and weightless ones until this rank has had as many as any other."""
    lengths = tokens["attention_mask"].sum(1).tolist()
    for index in range(max(subject.verbs.from_all_ranks(len(lengths)))):
        yield select(tokens, [index], lengths[index]) if index < len(lengths) else weightless(tokens)


def _choose_method(subject: Subject, tokens: Tensors) -> Method:
    """Going by layer misses a weight that is used outside its own layer, so two examples try it first."""
    if not can_go_by_layer(subject):
        return _one_by_one
    lengths = tokens["attention_mask"].sum(1)[:2]
    trial, sums = select(tokens, list(range(len(lengths))), int(lengths.max())), []
    for method in (_one_by_one, _by_batch):
        found = dict.fromkeys(subject.slots, 0.0)
        for name, square in method(subject, trial, _unlikely):
            found[name] += float(square.sum())
        sums.append(subject.verbs.sum(torch.tensor(list(found.values()))))
    tolerance = 1e-3 if subject.network.compute_dtype == torch.float32 else 0.3
    agree = (sums[0] - sums[1]).abs() <= tolerance * (sums[0] + 1e-3 * sums[0].mean())
    return _by_batch if agree.all() else _one_by_one


def _unlikely(network: Any, tokens: Tensors, labels: Tensor) -> Term:
    """Where a model is sure of the label, the gradient is mostly rounding, and no two ways agree."""
    return Term("trial", CrossEntropy(), (labels // 2).__getitem__)


class _Likelihood(CrossEntropy):
    """Of the data's labels, or of labels drawn from the model."""

    def __init__(self, sampled: bool) -> None:
        self.sampled, self.squared_slope = sampled, torch.zeros(())

    def term(self, network: Any, tokens: Tensors, labels: Tensor) -> Term:
        return Term("fisher", self, (_draws(tokens).to(labels.device) if self.sampled else labels).__getitem__)

    def with_slope(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.sampled:
            below = logits.softmax(-1).cumsum_(-1)
            targets = torch.searchsorted(below, targets[:, None] * below[:, -1:])[:, 0]
        loss, slope = super().with_slope(logits, targets)
        self.squared_slope = self.squared_slope + torch.linalg.vector_norm(slope).square()
        return loss, slope


def _draws(tokens: Tensors) -> Tensor:
    """A uniform number for each trained position. It follows from the example alone, not from its batch or rank."""
    ids, labels, real = (tokens[name].cpu().numpy() for name in ("input_ids", "labels", "attention_mask"))
    draws = [
        np.random.default_rng([run_seed(), zlib.crc32(own[mask == 1].tobytes())]).random(count, dtype=np.float32)
        for own, mask, count in zip(ids, real, (labels[:, 1:] != IGNORE).sum(1), strict=True)
    ]
    return torch.from_numpy(np.concatenate(draws))
