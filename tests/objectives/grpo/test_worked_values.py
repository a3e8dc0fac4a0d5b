"""GRPO's formulas on values that were worked out by hand."""

import pytest
import torch

from lit_ft.objectives.grpo.advantages import compute_advantages
from lit_ft.objectives.grpo.loss import clipped_loss, importance_weights, kl_estimate


@pytest.mark.parametrize(("scaling", "best", "others"), [("group", 1.499700, -0.499900), ("none", 0.75, -0.25)])
def test_advantages(scaling, best, others):
    assert compute_advantages([[1, 0, 0, 0]], scaling) == [pytest.approx([best, *[others] * 3], abs=1e-6)]


def test_batch_scaling_divides_by_the_whole_steps_deviation():
    [first, second] = compute_advantages([[1, 0], [4, 4]], "batch")
    assert first == pytest.approx([0.5 / (2.061553 + 1e-4), -0.5 / (2.061553 + 1e-4)])
    assert second == [0, 0]


def test_a_sample_without_a_reward_is_left_out_of_its_group():
    assert compute_advantages([[1, None, 0], [None, None], [3, None]], "none") == [[0.5, 0, -0.5], [0, 0], [0, 0]]


def test_equal_rewards_have_no_advantage_despite_rounding():
    assert compute_advantages([[0.1] * 3, [1e9 + 0.1] * 7], "group") == [[0] * 3, [0] * 7]


def test_the_clip_acts_only_against_the_advantage():
    ratios = torch.tensor([1.5, 0.5, 0.5, 1.5])
    losses, is_clipped = clipped_loss(ratios, torch.tensor([1.0, -1, 1, -1]), 0.2, 0.2)
    assert losses.tolist() == pytest.approx([-1.2, 0.8, -0.5, 1.5])
    assert is_clipped.tolist() == [True, True, False, False]


def test_kl():
    assert float(kl_estimate(torch.tensor(0.3).log(), torch.tensor(0.2).log())) == pytest.approx(0.072132, abs=1e-6)


def test_importance_weights_are_zero_out_of_range():
    weights = importance_weights(torch.tensor([0.04, 0.06, 0.49, 0.51]).log(), torch.full((4,), 0.1).log())
    assert weights.tolist() == pytest.approx([0, 0.6, 4.9, 0])
