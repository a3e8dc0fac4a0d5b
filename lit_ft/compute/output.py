"""What an objective sees of a model."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Batch, upload
from lit_ft.compute.head import ClosedForm, LogitSum, TokenLoss, cross_entropy, sum_over_logits, token_log_probs
from lit_ft.compute.network import States


class ModelOutput:
    """A model's predictions at a batch's trained positions. No matrix of tokens × vocabulary is kept.

    Nothing is computed before it is asked for.
    """

    def __init__(self, forward: Callable[[], States], batch: Batch, device: torch.device, frozen: bool = False) -> None:
        self._forward, self._batch, self.device = forward, batch, device
        self._differentiable = torch.is_grad_enabled() and not frozen

    @cached_property
    def states(self) -> States:
        return self._forward()

    @cached_property
    def labels(self) -> Tensor:
        """The trained tokens, one sequence after another."""
        return upload(self._batch.targets, self.device)

    @cached_property
    def lengths(self) -> Tensor:
        """Each sequence's number of trained tokens."""
        return upload(self._batch.trained.sum(1), self.device)

    @cached_property
    def log_probs(self) -> Tensor:
        """Each trained token's log-probability, with a gradient."""
        (hidden, head, *_), targets = self.states, self._batch.targets
        # An answer that several pairs have is in the packed row once, and goes through the head once.
        places = torch.arange(len(targets)) if self.states.rows is None else self.states.rows[: len(targets)]
        _, first, inverse = np.unique(places * head.vocabulary + targets, return_index=True, return_inverse=True)
        self._first, self._inverse = (upload(torch.from_numpy(index), self.device) for index in (first, inverse))
        at_once = self._differentiable and not (head.parameters or head.loss_scale or head.share[1] > 1)
        values, self._gradients = token_log_probs(head, hidden[self._first], self.labels[self._first], at_once)
        return values[self._inverse].requires_grad_(self._differentiable)

    @cached_property
    def sequence_log_probs(self) -> Tensor:
        """For each sequence, the sum of `log_probs`."""
        trained = upload(self._batch.trained, self.device)
        return self.log_probs.new_zeros(trained.shape).masked_scatter(trained, self.log_probs).sum(1)

    def logits(self, positions: slice) -> Tensor:
        """The logits of some of the trained positions, without a gradient: a teacher's targets."""
        hidden, head, *_ = self.states
        with torch.no_grad():
            return head(hidden[positions])

    def over_logits(self, function: TokenLoss, targets: Callable[[slice], Tensor] | None = None) -> LogitSum:
        """The sum of `function(logits, targets)` over the trained positions. The default targets are the labels."""
        return LogitSum(function, targets or self.labels.__getitem__)

    def reduce(self, values: Sequence[Tensor | LogitSum], weights: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        """The weighted total of what objectives returned, ready for backward, and each value's own sum."""
        pairs = list(zip(values, weights, strict=True))
        terms = [value * weight for value, weight in pairs if isinstance(value, LogitSum)]
        direct = [value.sum() * weight for value, weight in pairs if isinstance(value, Tensor) and weight]
        total = sum(direct, torch.zeros((), device=self.device))
        direct_part: Tensor | float = 0.0
        if total.requires_grad:  # `log_probs` is a leaf, from which the gradient goes on through the head
            [per_token] = torch.autograd.grad(total, self.log_probs)
            if self._gradients is None:
                pairs_of = torch.stack([self.labels.float(), -per_token], 1)
                terms.append(LogitSum(_PerTokenWeights(), pairs_of.__getitem__))
            else:
                onward = self._gradients[self._inverse] * per_token[:, None]
                known = (self.states.hidden * onward).sum()
                direct_part = known - known.detach()
        rest, sums = sum_over_logits(self.states.head, self.states.hidden, terms)
        found, ranks = iter(sums), self.states.head.share[1]  # each has its part of `sums`, and all of the rest
        own = [next(found) * v.weight if isinstance(v, LogitSum) else v.detach().float().sum() / ranks for v in values]
        return total.detach() / ranks + rest + direct_part, own


class _PerTokenWeights(ClosedForm):
    """The gradient of a weighted cross-entropy, and no value. Its targets are pairs of a label and a weight."""

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        grad = cross_entropy.with_gradient(logits, targets[:, 0].long())[1]
        return grad.new_zeros(()), grad.mul_(targets[:, 1:].float())
