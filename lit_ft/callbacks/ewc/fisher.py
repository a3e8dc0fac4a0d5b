"""Estimates the diagonal Fisher information: the sum over examples of each example's squared gradient.

EWC (Elastic Weight Consolidation) takes it as a measure of how much each weight matters, and scales its penalty for
moving that weight by it.

The sum is divided by the sum of the squared gradients of the logits. The penalty is then about the squared change of
the logits, whatever is trained, however long the examples are and however sure the model is of them.
"""

import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.callbacks.ewc.by_layer import can_square_by_layer, square_gradients_by_layer
from lit_ft.callbacks.ewc.score_likelihood import data_targets, score_gradient
from lit_ft.callbacks.ewc.squared_gradients import (
    BatchLoss,
    ParameterMap,
    SquaredGradients,
    square_gradient_of_example,
)
from lit_ft.common.batch import Batch, upload
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.common.overrides import in_eval_mode
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import CrossEntropy, LogitSum, cross_entropy
from lit_ft.models.classifier.head import ScoreHead

SquaringMethod = Callable[[ParameterMap, Batch, BatchLoss], SquaredGradients]
"""A way to square the gradients of a batch's examples. It may yield a parameter several times, to be summed."""

_TRIAL_EXAMPLES = 2
_FP32_TOLERANCE = 1e-3
_16_BIT_TOLERANCE = 0.3
_NOISE_FLOOR = 1e-3
"""In `_choose_method`, a parameter's sum is too small to compare if it is below this fraction of the mean sum."""


def estimate_fisher(engine: Engine, batches: Iterable[Batch], sample_labels: bool) -> dict[str, Tensor]:
    """Estimate the diagonal Fisher, and return this rank's fp32 shard of it for each trainable parameter.

    All ranks call this together, each with the same number of batches. With `sample_labels` the labels are drawn from
    the model, which gives the true Fisher. Otherwise they are the data's, which gives the empirical one.
    """
    backend = engine.backend
    head = engine.spec.score_head
    likelihood = _FisherLikelihood(sample_labels) if head is None else _ScoreLikelihood(sample_labels, head)
    loss_of = partial(likelihood.loss_of, engine.network.device)
    parameters = ParameterMap(engine)

    totals: dict[str, Tensor] = {}
    method = None
    with in_eval_mode(engine.network), torch.enable_grad(), _differentiable_in_eval_mode(engine.network):
        for batch in batches:
            if method is None:
                method = _choose_method(parameters, batch)
            for name, square in method(parameters, batch, loss_of):
                totals[name] = totals[name].add_(square) if name in totals else square

    scale = float(backend.all_reduce(likelihood.squared_logit_gradient.to(backend.device)))
    if not 0 < scale < np.inf:
        raise UsageError(f"The Fisher can't be estimated: the gradient of these examples' logits is {scale}.")

    fisher = {}
    for name in engine.trainable():
        if not backend.shards_weights:  # with sharded weights, each square is summed over the ranks as it is made
            totals[name] = parameters.reduce_scatter(name, totals[name])
        fisher[name] = totals[name].div_(scale)
    return fisher


def _differentiable_in_eval_mode(network: nn.Module) -> AbstractContextManager[object]:
    """Return a context that turns cuDNN off for a recurrent network, as its RNNs have no backward in eval mode."""
    is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
    return torch.backends.cudnn.flags(enabled=False) if is_recurrent else nullcontext()


def _square_in_batches(parameters: ParameterMap, batch: Batch, loss_of: BatchLoss) -> SquaredGradients:
    """Square each example's gradient with one backward pass for as many examples as fit in memory."""
    # The network computes a prefix that examples share only once, which would mix their gradients. An extra input that
    # differs between the examples leaves no token shared.
    input_ids = batch.inputs["input_ids"]
    example_numbers = torch.arange(len(input_ids))[:, None].expand_as(input_ids)  # (sequences, positions)
    unshared = replace(batch, inputs={**batch.inputs, "example": example_numbers})

    for pass_batch in parameters.engine.passes(unshared):
        yield from square_gradients_by_layer(parameters, pass_batch, loss_of)


def _square_one_by_one(parameters: ParameterMap, batch: Batch, loss_of: BatchLoss) -> SquaredGradients:
    """Square each example's gradient with a backward pass of its own.

    Ranks must make the same number of passes, so one with fewer examples runs fillers: dummy batches with no loss.
    """
    pass_count = max(parameters.engine.backend.all_gather_object(len(batch)))
    for index in range(pass_count):
        example = batch.select([index]) if index < len(batch) else batch.filler()
        yield from square_gradient_of_example(parameters, example, loss_of)


def _choose_method(parameters: ParameterMap, batch: Batch) -> SquaringMethod:
    """Return the batched method if a trial shows that it suits this model, or else the one that always works.

    The batched method goes layer by layer, and so misses a weight that is used outside its own layer. The trial runs
    both methods on the first examples of `batch`, and compares their sums.
    """
    # The batched method keeps each layer's input, which is the memory that activation checkpointing is there to save.
    if parameters.network.settings.checkpointed_blocks or not can_square_by_layer(parameters):
        return _square_one_by_one
    if not parameters.engine.spec.generates:  # a score head's weights are read without calling its layer
        return _square_one_by_one

    trial = batch.select(range(min(_TRIAL_EXAMPLES, len(batch))))
    expected = _sum_trial_squares(_square_one_by_one, parameters, trial)
    batched = _sum_trial_squares(_square_in_batches, parameters, trial)

    tolerance = _FP32_TOLERANCE if parameters.network.compute_dtype == torch.float32 else _16_BIT_TOLERANCE
    agrees = (expected - batched).abs() <= tolerance * (expected + _NOISE_FLOOR * expected.mean())
    return _square_in_batches if agrees.all() else _square_one_by_one


def _sum_trial_squares(method: SquaringMethod, parameters: ParameterMap, trial: Batch) -> Tensor:
    """Return the sum of each parameter's squared gradients by `method`, over all ranks, shaped `(parameters,)`."""
    sums = dict.fromkeys(parameters.owners, 0.0)
    for name, square in method(parameters, trial, partial(_loss_of_wrong_labels, parameters.network.device)):
        sums[name] += float(square.sum())
    return parameters.engine.backend.all_reduce(torch.tensor(list(sums.values())))


def _loss_of_wrong_labels(device: torch.device, batch: Batch) -> LogitSum:
    """Return the cross-entropy of arbitrary labels, each true token id divided by 2, for comparing the two methods.

    Where a model is sure of the label, the gradient is mostly rounding error, and no two methods agree.
    """
    labels = upload(batch.targets // 2, device)
    return LogitSum(cross_entropy, labels.__getitem__)


class _FisherLikelihood(CrossEntropy):
    """The cross-entropy of the data's labels, or of labels that are drawn from the model."""

    def __init__(self, sample_labels: bool) -> None:
        self.sample_labels = sample_labels
        self.squared_logit_gradient = torch.zeros(())
        """The running sum of the squared gradients of the logits, which the Fisher is divided by."""

    def loss_of(self, device: torch.device, batch: Batch) -> LogitSum:
        """Return this loss over the trained positions of `batch`, to be computed a chunk of logits at a time."""
        targets = upload(_uniform_draws(batch) if self.sample_labels else batch.targets, device)
        return LogitSum(self, targets.__getitem__)

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and its gradient, and add that gradient's square to the running sum.

        Args:
            logits: `(tokens, vocabulary)` in fp32. They are overwritten.
            targets: `(tokens,)` token ids, or if labels are sampled, the uniform numbers in [0, 1) that choose them.
        """
        if self.sample_labels:
            cumulative = logits.softmax(-1).cumsum_(-1)
            targets = torch.searchsorted(cumulative, targets[:, None] * cumulative[:, -1:])[:, 0]
        loss, grad = super().with_gradient(logits, targets)
        self.squared_logit_gradient = self.squared_logit_gradient + torch.linalg.vector_norm(grad).square()
        return loss, grad


class _ScoreLikelihood(_FisherLikelihood):
    """The same for a classifier or a reward model, whose labels are those of whole sequences."""

    def __init__(self, sample_labels: bool, head: ScoreHead) -> None:
        super().__init__(sample_labels)
        self._head = head

    def loss_of(self, device: torch.device, batch: Batch) -> LogitSum:
        """Return this loss over the scored sequences of `batch`."""
        outputs = len(self._head.labels)
        if self.sample_labels:
            targets = _uniform_draws(batch, outputs).view(-1, outputs)
        else:
            targets = data_targets(self._head, batch)
        return LogitSum(self, upload(targets, device).__getitem__)

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return zero, since only the gradient is used, and the gradient, whose square is added to the running sum."""
        grad = score_gradient(self._head, logits, targets, self.sample_labels)
        self.squared_logit_gradient = self.squared_logit_gradient + grad.square().sum()
        return grad.new_zeros(()), grad


def _uniform_draws(batch: Batch, per_position: int = 1) -> Tensor:
    """Draw uniform numbers in [0, 1) for each trained position, shaped `(trained tokens × per_position,)`.

    An example's numbers follow from the run's seed and its own tokens, and not from its batch or its rank.
    """
    input_ids = batch.inputs["input_ids"].numpy()
    attention_mask = batch.inputs["attention_mask"].numpy()
    trained_counts = batch.trained.sum(1).tolist()

    draws = []
    for token_ids, mask, trained_count in zip(input_ids, attention_mask, trained_counts, strict=True):
        example_seed = zlib.crc32(token_ids[mask == 1].tobytes())
        rng = np.random.default_rng([run_seed(), example_seed])
        draws.append(rng.random(trained_count * per_position, dtype=np.float32))
    return torch.from_numpy(np.concatenate(draws))
