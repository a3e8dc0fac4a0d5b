"""A 95% interval is one: with no real change, it excludes zero about one time in twenty."""

import numpy as np
import pytest

from lit_ft.metrics.intervals import (
    Estimate,
    change_between,
    mean_of,
    values_of_correlation,
    values_of_macro_f1,
    values_of_ratios,
)


def test_the_worked_example_is_within_the_noise():
    before = np.array([0] * 2 + [1] * 5 + [1] * 43)
    after = np.array([1] * 2 + [0] * 5 + [1] * 43)
    change = change_between(before, after)
    assert (change.value, change.margin / 2.0096) == pytest.approx((-0.060, 0.053), abs=5e-4)  # t for 49 degrees
    assert not change.excludes_zero and change.decimals == 2


@pytest.mark.parametrize(("rows", "quantile"), [(2, 12.706), (5, 2.776), (6, 2.571), (11, 2.228), (1001, 1.962)])
def test_the_margin_is_students(rows, quantile):
    values = np.arange(rows)
    assert mean_of(values).margin == pytest.approx(quantile * values.std(ddof=1) / rows**0.5, rel=5e-3)


def accuracies(rng, rows):
    difficulty = rng.beta(1, 1, rows)
    return [(rng.random(rows) < difficulty).astype(float) for _ in range(2)]


def token_losses(rng, rows):
    """A row's tokens rise and fall together, so an interval that took them as independent would be far too narrow."""
    tokens, difficulty = rng.integers(1, 200, rows), rng.gamma(2, 1, rows)
    sums = [tokens * (difficulty + rng.normal(0, 0.3, rows)) for _ in range(2)]
    return [values_of_ratios([dict(enumerate(zip(losses, tokens, strict=True)))]) for losses in sums]


def macro_f1s(rng, rows):
    targets = rng.choice(list("abc"), rows, p=[0.5, 0.3, 0.2])
    predictions = [np.where(rng.random(rows) < 0.6, targets, rng.choice(list("abc"), rows)) for _ in range(2)]
    return [values_of_macro_f1(answers.tolist(), targets.tolist(), set("abc")) for answers in predictions]


def correlations(rng, rows):
    targets = rng.normal(size=rows)
    return [values_of_correlation(targets + rng.normal(size=rows), targets) for _ in range(2)]


@pytest.mark.parametrize("simulate", [accuracies, token_losses, macro_f1s, correlations])
def test_with_no_real_change_one_interval_in_twenty_excludes_zero(simulate):
    rng = np.random.default_rng(0)
    excluded = [change_between(*simulate(rng, 80)).excludes_zero for _ in range(1500)]
    assert 0.035 < np.mean(excluded) < 0.07


@pytest.mark.parametrize(("changed", "is_real"), [(0, False), (3, False), (5, False), (6, True)])
@pytest.mark.parametrize("rows", [6, 50])
def test_a_few_rows_that_all_change_one_way_are_chance(rows, changed, is_real):
    assert change_between(np.zeros(rows), np.arange(rows) < changed).excludes_zero == is_real


def test_row_values_have_the_score_as_their_mean():
    assert values_of_ratios([{0: (6, 2), 5: (1, 2)}, {5: (3, 1)}]).mean() == pytest.approx(7 / 4 + 3)
    assert values_of_macro_f1(["a", "a", "b", "?"], ["a", "b", "b", "b"], {"a", "b"}).mean() == pytest.approx(
        (2 / 3 + 1 / 2) / 2
    )
    first, second = np.random.default_rng(0).random((2, 9))
    assert values_of_correlation(first, second).mean() == pytest.approx(np.corrcoef(first, second)[0, 1])


@pytest.mark.parametrize(("margin", "decimals"), [(0.107, 2), (0.05, 2), (0.021, 3), (1e-9, 4), (40, 0), (np.nan, 3)])
def test_only_digits_that_mean_something_are_shown(margin, decimals):
    assert Estimate(0.5, margin).decimals == decimals
