"""The view of a model's predictions that an objective is given.

An objective is a loss, such as supervised training's or DPO's. The trained positions are those whose next token has a
label. The head is the LM head, which computes their logits a chunk at a time.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Batch, upload
from lit_ft.compute.head import ClosedForm, LogitSum, TokenLoss, cross_entropy, sum_over_logits, token_log_probs
from lit_ft.compute.network import Network, States


class _LogProbs(NamedTuple):
    """The trained tokens' log-probabilities at one temperature, and what carries their gradient on to the model."""

    values: Tensor
    """A leaf of the autograd graph, (trained tokens,)."""
    distinct_index: Tensor
    """For each trained position, its index among the distinct predictions."""
    distinct_gradients: Tensor | None
    """The gradient of each distinct log-probability with respect to its hidden state, if it was taken early."""


class ModelOutput:
    """A model's predictions at a batch's trained positions, without a matrix of (tokens, vocabulary) being kept.

    Nothing is computed before it is asked for.

    Args:
        forward: Runs the model's backbone on the batch.
        batch: The batch, on the host.
        device: The model's device.
        frozen: Whether the model is never trained, like a teacher or a reference, so that no gradient is taken.
    """

    def __init__(self, forward: Callable[[], States], batch: Batch, device: torch.device, frozen: bool = False) -> None:
        self.device = device
        self._forward = forward
        self._batch = batch
        self._differentiable = torch.is_grad_enabled() and not frozen
        self._log_probs_by_temperature: dict[float, _LogProbs] = {}

    @cached_property
    def states(self) -> States:
        """The hidden states at the trained positions, and the head that turns them into logits."""
        return self._forward()

    @property
    def vocabulary(self) -> int:
        """The number of logits at each position."""
        return self.states.head.vocabulary

    @cached_property
    def labels(self) -> Tensor:
        """The ids of the trained tokens, one sequence after another, (trained tokens,)."""
        return upload(self._batch.targets, self.device)

    @cached_property
    def lengths(self) -> Tensor:
        """Each sequence's number of trained tokens, (sequences,)."""
        return upload(self._batch.trained.sum(1), self.device)

    @property
    def log_probs(self) -> Tensor:
        """Each trained token's log-probability, (trained tokens,), with a gradient.

        It is a leaf of the autograd graph. `reduce` carries its gradient on through the head.
        """
        return self.log_probs_at(1.0)

    def log_probs_at(self, temperature: float) -> Tensor:
        """Return `log_probs` as they are once the logits have been divided by a temperature."""
        if temperature not in self._log_probs_by_temperature:
            self._log_probs_by_temperature[temperature] = self._compute_log_probs(temperature)
        return self._log_probs_by_temperature[temperature].values

    def _compute_log_probs(self, temperature: float) -> _LogProbs:
        hidden, head = self.states.hidden, self.states.head
        distinct, distinct_index = self._distinct_predictions()

        # Taking the hidden states' gradients here saves a second run of the head. That run is still needed if the head
        # is trained, if fp16 scales the loss, or if ranks divide the positions (sequence parallelism).
        _, ranks = head.share
        with_gradients = self._differentiable and not (head.parameters or head.loss_scale or ranks > 1)
        values, gradients = token_log_probs(head, hidden[distinct], self.labels[distinct], temperature, with_gradients)
        return _LogProbs(values[distinct_index].requires_grad_(self._differentiable), distinct_index, gradients)

    def _distinct_predictions(self) -> tuple[Tensor, Tensor]:
        """Find the trained positions that predict the same target from the same hidden state, to score them once.

        Packing computes a prefix that several sequences share only once. So if two preference pairs have the same
        prompt and chosen answer, say, their positions in that answer have the same hidden states.

        Returns:
            The first position of each distinct prediction, (distinct,), and each position's index among those,
            (trained tokens,).
        """
        states, targets = self.states, self._batch.targets
        packed_tokens = (
            torch.arange(len(targets)) if states.packed_index is None else states.packed_index[: len(targets)]
        )
        prediction_ids = packed_tokens * states.head.vocabulary + targets
        _, first, inverse = np.unique(prediction_ids, return_index=True, return_inverse=True)
        return upload(torch.from_numpy(first), self.device), upload(torch.from_numpy(inverse), self.device)

    @cached_property
    def sequence_log_probs(self) -> Tensor:
        """The sum of `log_probs` over each sequence, (sequences,)."""
        # The positions are found on the host. With a mask, the backward pass would wait for the device to count them.
        trained = self._batch.trained
        positions = upload(trained.flatten().nonzero()[:, 0], self.device)
        padded = self.log_probs.new_zeros(trained.numel()).scatter(0, positions, self.log_probs)
        return padded.view(trained.shape).sum(1)

    def logits(self, positions: slice) -> Tensor:
        """Compute the logits, (positions, vocabulary), of a slice of the trained positions, without a gradient.

        Distillation takes a teacher's as its targets.
        """
        states = self.states
        with torch.no_grad():
            return states.head(states.hidden[positions])

    def over_logits(self, function: TokenLoss, targets: Callable[[slice], Tensor] | None = None) -> LogitSum:
        """Return the deferred sum of `function(logits, targets)` over the trained positions.

        `targets` returns the targets for a slice of the positions. By default they are the labels.
        """
        return LogitSum(function, targets or self.labels.__getitem__)

    def reduce(self, values: Sequence[Tensor | LogitSum], weights: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        """Combine what objectives returned into one loss.

        Nothing is averaged here. To get a mean, the caller puts the division by the step's count into the weight.

        Args:
            values: Deferred sums over the logits, and tensors, which may depend on `log_probs`.
            weights: The factor of each value's sum in the loss. For a `LogitSum` it multiplies that sum's own `weight`.

        Returns:
            The weighted total, a scalar ready for backward, and each value's sum for logging, which includes a
            `LogitSum`'s own `weight` but not `weights`. Under sequence parallelism each rank returns a part of both,
            and the parts add up to the whole.
        """
        weighted = list(zip(values, weights, strict=True))
        logit_terms = [value * weight for value, weight in weighted if isinstance(value, LogitSum)]
        tensor_terms = [value.sum() * weight for value, weight in weighted if isinstance(value, Tensor) and weight]
        tensor_total = sum(tensor_terms, torch.zeros((), device=self.device))

        # The tensors' graph ends at `log_probs`. A term whose value is zero carries their gradient on to the model.
        gradient_carrier: Tensor | float = 0.0
        for temperature, log_probs, grad_log_probs in self._gradients_of_log_probs(tensor_total):
            if log_probs.distinct_gradients is None:
                # The cross-entropy is minus the log-probability, hence the sign.
                labels_and_weights = torch.stack([self.labels.float(), -grad_log_probs], 1)
                logit_terms.append(LogitSum(_WeightedCrossEntropyGradient(temperature), labels_and_weights.__getitem__))
            else:
                grad_hidden = log_probs.distinct_gradients[log_probs.distinct_index] * grad_log_probs[:, None]
                surrogate = (self.states.hidden * grad_hidden).sum()
                gradient_carrier = gradient_carrier + (surrogate - surrogate.detach())

        logit_total, logit_sums = sum_over_logits(self.states.head, self.states.hidden, logit_terms)

        # Each rank has summed the logits of its own positions only, but has the tensors whole, so it divides those.
        _, ranks = self.states.head.share
        remaining_logit_sums = iter(logit_sums)
        sums = []
        for value in values:
            if isinstance(value, LogitSum):
                sums.append(next(remaining_logit_sums) * value.weight)
            else:
                sums.append(value.detach().float().sum() / ranks)
        return tensor_total.detach() / ranks + logit_total + gradient_carrier, sums

    def _gradients_of_log_probs(self, loss: Tensor) -> list[tuple[float, _LogProbs, Tensor]]:
        """Return each temperature whose log-probabilities a loss depends on, with those and their gradient."""
        if not loss.requires_grad:
            return []
        computed = self._log_probs_by_temperature
        gradients = torch.autograd.grad(loss, [log_probs.values for log_probs in computed.values()], allow_unused=True)
        return [
            (temperature, log_probs, gradient)
            for (temperature, log_probs), gradient in zip(computed.items(), gradients, strict=True)
            if gradient is not None
        ]


def output_of(network: Network, batch: Batch) -> ModelOutput:
    """Return a network's predictions for a whole batch, under its present weights."""
    return ModelOutput(partial(network.states, batch.inputs, batch.trained), batch, network.device)


class _WeightedCrossEntropyGradient(ClosedForm):
    """A loss whose value is zero, and whose gradient is that of a cross-entropy with a weight for each token.

    `ModelOutput.reduce` uses it to carry the gradient of `log_probs` back through the head.
    """

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return zero and the weighted gradient. `targets` is (tokens, 2): each token's label and its weight."""
        if self._temperature != 1:
            logits.div_(self._temperature)
        grad_logits = cross_entropy.with_gradient(logits, targets[:, 0].long())[1]
        return grad_logits.new_zeros(()), grad_logits.mul_(targets[:, 1:].float() / self._temperature)
