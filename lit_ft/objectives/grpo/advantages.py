"""Advantages: by how much each sample's reward leads the others of its group."""

import statistics
from collections.abc import Sequence
from typing import Literal

RewardScaling = Literal["group", "batch", "none"]
GroupRewards = Sequence[float | None]
"""The rewards of one prompt's samples, with None where no reward applies."""

_STD_EPSILON = 1e-4


def compute_advantages(groups: Sequence[GroupRewards], scaling: RewardScaling) -> list[list[float]]:
    """Return each reward less its group's mean, divided by the standard deviation of the group or of the step.

    A sample without a reward counts in neither, and has no advantage.
    """
    step_std = standard_deviation([reward for rewards in groups for reward in rewards])

    advantages = []
    for rewards in groups:
        known = [reward for reward in rewards if reward is not None]
        mean = statistics.mean(known or [0.0])  # it is exact, so equal rewards have an advantage of exactly 0
        std = step_std if scaling == "batch" else standard_deviation(rewards)
        scale = 1.0 if scaling == "none" else std + _STD_EPSILON
        advantages.append([0.0 if reward is None else (reward - mean) / scale for reward in rewards])
    return advantages


def standard_deviation(rewards: GroupRewards) -> float:
    """Return the sample standard deviation of the rewards that are not None, or 0 if there are fewer than two."""
    known = [reward for reward in rewards if reward is not None]
    return statistics.stdev(known) if len(known) > 1 else 0.0
