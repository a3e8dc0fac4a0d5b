"""The loss of each sampled token. All arguments and results that are tensors are (tokens,)."""

from typing import NamedTuple

import torch
from torch import Tensor

# A remote sampler's token is left out if its probability here and there differ by a factor outside this range.
_MIN_IMPORTANCE_WEIGHT = 0.5
_MAX_IMPORTANCE_WEIGHT = 5.0


class ClippedLoss(NamedTuple):
    """PPO's clipped surrogate loss."""

    losses: Tensor
    is_clipped: Tensor
    """Whether the clip has taken the token's gradient away."""


def clipped_loss(ratios: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> ClippedLoss:
    """Return `−min(r A, clip(r) A)`, where each ratio `r` is a token's probability over that when it was sampled."""
    unclipped = ratios * advantages
    clipped = ratios.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages
    is_clipped = clipped < unclipped
    return ClippedLoss(-torch.where(is_clipped, clipped, unclipped), is_clipped)


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Return Schulman's k3 estimate of KL(model ‖ reference), which is never negative, from the model's samples."""
    log_ratios = reference_log_probs - log_probs
    return log_ratios.expm1() - log_ratios


def importance_weights(old_log_probs: Tensor, sampler_log_probs: Tensor) -> Tensor:
    """Return the factors that correct for a sampler whose distribution is not quite the trained model's."""
    weights = (old_log_probs - sampler_log_probs).exp()
    return weights.where((weights >= _MIN_IMPORTANCE_WEIGHT) & (weights <= _MAX_IMPORTANCE_WEIGHT), 0.0)
