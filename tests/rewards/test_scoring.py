"""Calling reward functions, checking what they return, and the built-in rewards."""

import asyncio
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TrainerState

from lit_ft import UsageError
from lit_ft.common.batch import Prediction
from lit_ft.generation.rollouts import Answer
from lit_ft.rewards.scoring import Rewards


def answer(text, target=None, row="r", **columns):
    prediction = Prediction(
        "", 0, row, "?", text, target, [], answer=text, target_answer=target, answer_with_calls=text
    )
    return Answer("?", text, [1], columns, prediction)


ANSWERS = [answer("a", row="first", Level=1), answer("bb", row="second")]


def score(specs, answers=ANSWERS, weights=None):
    columns = {name for scored in answers for name in scored.columns}
    return Rewards(specs, weights, "rewards").score(answers, columns, TrainerState())


def totals(*arguments, **options):
    return [scored.total for scored in score(*arguments, **options)[0]]


def test_the_total_is_the_weighted_sum_of_the_rewards_that_apply():
    specs = [lambda **_: [1, None], lambda **_: [3, None], lambda **_: [None, None]]
    scores, _ = score(specs, weights=[2, 0.5, 9])
    assert [scored.total for scored in scores] == [3.5, None]
    assert scores[0].by_name == {"lambda": 1, "lambda_2": 3, "lambda_3": None}


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, iter, lambda values: list(torch.tensor(values))])
def test_any_sequence_of_numbers_will_do(form):
    assert totals([lambda **_: form([True, False])]) == [1, 0]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([0, math.nan], "nan for the row second"),
        ([math.inf, 0], "inf for the row first"),
        ([0, "1"], "'1' for the row second"),
        ([0, torch.ones(2)], "for the row second"),
        ([0], "1 values for the 2 completions of the row first and 1 more"),
        (None, "None for the row first and 1 more. It must return a list"),
        (0.5, "must return a list"),
    ],
)
def test_a_bad_result_names_the_function_and_the_row(returned, message):
    def judge(**_):
        return returned

    with pytest.raises(UsageError, match=f"The reward judge returned .*{message}"):
        score([judge])


def test_a_function_gets_only_what_it_takes_and_columns_in_any_case():
    def scaled(completions, level, factor, absent=7):
        return [len(text) * factor + (cell or absent) for text, cell in zip(completions, level, strict=True)]

    assert totals([partial(scaled, factor=10)]) == [11, 27]


def test_async_functions_run_side_by_side_even_inside_a_running_loop():
    event = asyncio.Event()

    async def waits(**_):
        await asyncio.wait_for(event.wait(), 10)
        return [1, 2]

    async def signals(**_):
        event.set()
        return [10, 20]

    async def notebook_cell():
        return totals([waits, signals])

    assert asyncio.run(notebook_cell()) == [11, 22]


def test_an_async_failure_names_its_row():
    async def divides(completions, **_):
        return [1 / (len(text) - 2) for text in completions]

    with pytest.raises(UsageError, match="divides failed on the row second: ZeroDivisionError"):
        score([divides])


def test_logged_metrics_are_averaged_and_extras_go_to_their_samples():
    def logs(completions, log_metric, log_extra):
        log_metric("parsed", 1)
        log_metric("parsed", 0)
        log_extra("length", [len(text) for text in completions])
        return [0, 0]

    scores, metrics = score([logs])
    assert (metrics, [scored.extras for scored in scores]) == ({"parsed": 0.5}, [{"length": "1"}, {"length": "2"}])


def test_functions_of_one_file_share_it_and_it_may_import_its_neighbours(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/reward_neighbour.py").write_text("calls = []")
    source = "from reward_neighbour import calls\ncalls.append(0)\n"
    source += "def first(**_): return [len(calls)] * 2\nsecond = first\n"
    (tmp_path / "code/json.py").write_text(source)  # it must not replace the module of that name
    assert totals(["code/json.py:first", "code/json.py:second"]) == [2, 2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("broken.py", r"as in broken.py:NAME"),
        ("broken.py:reward", r"can't import broken.py:reward: NameError: .* \(broken.py, line 2\)"),
        ("math.pi", "can't be called"),
        ("no_such_package.reward", "No module named 'no_such_package'"),
    ],
)
def test_a_reward_that_cannot_be_loaded_says_why(tmp_path, spec, message):
    (tmp_path / "broken.py").write_text("\nundefined")
    with pytest.raises(UsageError, match=message):
        score([spec])


@pytest.mark.parametrize(
    ("name", "text", "target", "expected"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "no", "yes", 0),
        ("exact_match", "no", None, None),
        ("rouge_l", "a b", "a c", 0.5),
        ("json_match", '{"b": 1.0, "a": 2}', '{"a": 2, "b": 1}', 1),
        ("json_match", "{", '{"a": 2}', 0),
        ("json_match", "{}", "prose", None),
        ("json_valid", "[1]", None, 1),
        ("box_accuracy", "[0,0,9,9]", "[0,0,10,10]", 1),
        ("box_accuracy", "[0,0,9,9]", "a cat", None),
    ],
)
def test_scores_are_rewards_by_name(name, text, target, expected):
    assert totals([name], [answer(text, target)]) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("So she makes 18 dollars.", "She has 9 * 2 = <<9*2=18>>18 in 3 days.\n#### 18", 1),
        ("So she makes 3 dollars.", "She has 9 * 2 = <<9*2=18>>18 in 3 days.\n#### 18", 0),
        ("It is 1200", "#### 1,200", 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("2", r"2\sqrt{3}", 0),
        ("7", r"We get $3 + 4$, so \boxed{7}.", 1),
        ("7", "The answer is 7.", 1),
        ("", "7", 0),
        ("7", "nobody knows that", None),
    ],
)
def test_the_maths_reward_compares_final_results(text, target, expected):
    pytest.importorskip("math_verify")
    assert totals(["math"], [answer(text, target)]) == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{}", r"\boxed{{{}}}", r"$\text{{{}}}$", "1 + {}", r"\boxed{{1 + \text{{{}}}}}"])
def test_the_maths_reward_runs_no_code_that_a_model_writes(form):
    pytest.importorskip("math_verify")
    assert totals(["math"], [answer(form.format("open('made','w')"), "7")]) == [0]
    assert not Path("made").exists()
