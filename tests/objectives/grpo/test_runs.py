"""GRPO in whole runs: its rows, validation, resuming, and what it says when something is wrong."""

import json
import math

import pytest

from lit_ft import GRPO, CausalLM, Checkpoints, FineTuneData, UsageError
from lit_ft.reporting.history import History
from tests import tiny
from tests.objectives.grpo.helpers import PROMPTS, fit, objective
from tests.objectives.grpo.rewards import Recorded, sparse
from tests.training.helpers import KillAt, Killed

pytestmark = pytest.mark.usefixtures("no_plots")


def groups_of(folder):
    return json.loads((folder / "run.json").read_text())["groups"]


def test_a_reward_gets_trls_arguments(talker):
    reward = Recorded()
    rows = [{"prompt": "the cat", "answer": [1, 2], "level": 3}, {"prompt": "a dog", "answer": "ran"}]
    fit(talker, objective(reward, num_generations=2), rows, data={"shuffle": False}, max_epochs=2)

    first, second = reward.calls
    by_prompt = {prompt: first["prompts"].index(prompt) for prompt in ("the cat", "a dog")}
    assert sorted(first["prompts"]) == ["a dog", "a dog", "the cat", "the cat"]
    assert [first["answer"][index] for index in by_prompt.values()] == [[1, 2], "ran"]
    assert [first["level"][index] for index in by_prompt.values()] == [3, None]
    assert first["completions"] == tiny.tokenizer().batch_decode(first["completion_ids"], skip_special_tokens=True)
    state = second["trainer_state"]
    assert (state.global_step, state.max_steps, state.epoch) == (1, 2, 1)


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_dialogues_completion_is_a_list_of_messages(talker, column):
    reward = Recorded()
    messages = [{"role": "system", "content": "a cat"}, {"role": "user", "content": "the dog"}]
    fit(talker, objective(reward), [{column: messages}])
    [call] = reward.calls
    text = tiny.tokenizer().decode(call["completion_ids"][0], skip_special_tokens=True)
    assert (call["prompts"][0], call["completions"][0]) == (messages, [{"role": "assistant", "content": text}])


def test_a_text_prompt_stays_text_under_a_chat_template(talker):
    reward = Recorded()
    fit(talker, objective(reward), [{"prompt": "the dog"}], model={"chat_template": "builtin"})
    assert reward.calls[0]["prompts"][0] == "the dog"
    assert isinstance(reward.calls[0]["completions"][0], str)


def test_samples_stay_within_max_length(talker):
    reward = Recorded()
    prompt_length = len(tiny.tokenizer().encode("the dog"))
    fit(talker, objective(reward), [{"prompt": "the dog"}], data={"max_length": prompt_length + 2})
    assert max(map(len, reward.calls[0]["completion_ids"])) == 2


def test_validation_scores_the_same_draws_under_any_batch_size(talker):
    scores = []
    for batch_size in (2, 5):
        reward = Recorded()
        data = FineTuneData(val={"held": PROMPTS, "text": [{"text": "the cat sat"}]}, batch_size=batch_size)
        scores += tiny.trainer("run").validate(CausalLM(talker, objective=objective(reward)), data, verbose=False)[:1]

    rewards = [value for call in reward.calls for value in call["rewards"]]
    assert len(rewards) == 24
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0]["val/held/reward"] == pytest.approx(sum(rewards) / 24) == -scores[0]["val/loss"]
    assert scores[0]["val/text/perplexity"] > 1


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_iterations": 3, "beta": 0.5}], ids=["plain", "iterated"])
def test_a_killed_run_ends_as_an_unbroken_one(talker, tmp_path, options):
    unbroken = fit(talker, objective(sparse, **options), folder=tmp_path / "a", max_epochs=2)
    with pytest.raises(Killed):
        callbacks = [KillAt(2), Checkpoints(every_steps=1)]
        fit(talker, objective(sparse, **options), folder=tmp_path / "b", max_epochs=2, callbacks=callbacks)

    other_division = {"data": {"batch_size": 1}, "accumulate_grad_batches": 3, "max_epochs": 2}
    resumed = fit(talker, objective(sparse, **options), folder=tmp_path / "b", ckpt_path="last", **other_division)
    assert tiny.update_error(tiny.weights(CausalLM(talker)), tiny.weights(resumed), tiny.weights(unbroken)) < 1e-4
    assert groups_of(tmp_path / "b") == groups_of(tmp_path / "a")
    assert {group["step"] for group in groups_of(tmp_path / "b")} == {0, 3 * options.get("num_iterations", 1)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda values: 1 / 0, r"flaky failed on the row r4: ZeroDivisionError: .* \(test_runs.py, line \d+\)"),
        pytest.param(lambda values: values[1:], "flaky returned 11 values for the 12", marks=pytest.mark.slow),
    ],
    ids=["raises", "too_few"],
)
@pytest.mark.slow
def test_a_failing_reward_stops_the_run_with_a_checkpoint(talker, tmp_path, fault, message):
    def flaky(id, **kwargs):
        return fault(sparse(**kwargs)) if "r4" in id else sparse(**kwargs)

    options = {"folder": tmp_path / "run", "data": {"shuffle": False}}
    with pytest.raises(UsageError, match=f"{message}.* ckpt_path=last resumes after step 1"):
        fit(talker, objective(flaky), **options)

    resumed = fit(talker, objective(sparse), ckpt_path="last", **options)
    unbroken = fit(talker, objective(sparse), data={"shuffle": False})
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) < 1e-7


@pytest.mark.parametrize(
    ("value", "length", "advice"),
    [(0, 20, "supervised steps"), (None, 20, "Every reward was None"), (0, 1, "Raise max_completion_length")],
)
def test_a_run_without_signal_says_what_to_try(llama, talker, caplog, value, length, advice):
    grpo = objective(lambda completions: [value] * len(completions), max_completion_length=length)
    base = llama if length == 1 else talker
    module = fit(base, grpo, PROMPTS[:3], data={"batch_size": 1})
    assert "taught nothing" in caplog.text and advice in caplog.text
    assert tiny.largest_difference(tiny.weights(module), tiny.weights(CausalLM(base))) == 0


def takes_solution(completions, solution):
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("reward", "rows", "message"),
    [
        (takes_solution, PROMPTS, "takes 'solution', and no row has that column.* id, prompt"),
        ("exact_match", PROMPTS, "no row has one"),
        ("exact_match", [{"instruction": "the cat"}], "no row has one"),
        ("exact", PROMPTS, "Did you mean 'exact_match'"),
        ("gone.py:reward", PROMPTS, "there is no file gone.py"),
        (sparse, [{"text": "the cat"}], r"prompt: text"),
    ],
)
def test_unusable_rewards_and_rows_are_refused_before_the_weights_load(talker, reward, rows, message):
    module = CausalLM(talker, objective=objective(reward))
    with pytest.raises(UsageError, match=message):
        tiny.trainer().fit(module, FineTuneData(rows))
    assert not module.is_loaded


@pytest.mark.parametrize(
    "options",
    [
        {"reward_funcs": []},
        {"reward_weights": [1, 2]},
        {"reward_weights": [math.nan]},
        {"num_generations": 1},
        {"max_completion_length": None},
        {"temperature": 0},
        {"beta": -1},
        {"loss_type": "bnpo"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(UsageError, match=f"GRPO.{next(iter(options))}"):
        GRPO(**{"reward_funcs": sparse, **options})


@pytest.mark.slow
def test_the_command_line_takes_rewards_from_a_file(talker, cli, tmp_path):
    (tmp_path / "mine.py").write_text("def short(completions, **kwargs):\n    return [-len(c) for c in completions]\n")
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(4))
    options = ["--model.pretrained", talker, "--data.train", rows, "--data.val", rows, "--data.test", rows]
    options += ["--model.objective.max_completion_length=4", "--model.generation={max_new_tokens: 2}"]
    options += ["--model.objective.reward_funcs=[mine.py:short, rouge_l]", "--trainer.default_root_dir=run"]
    status, _, errors = cli("fit", "-c", "lora", "-c", "grpo", *options)
    assert status == 0, errors

    *_, last, tested = History.from_run_folder(tmp_path / "run").records
    assert tested["test/rows/reward"] == pytest.approx(last["val/rows/reward"])  # the rows and the seeds are the same
    assert last["val/rows/reward"] == pytest.approx(last["val/rows/reward_short"] + last["val/rows/reward_rouge_l"])
    status, output, errors = cli("test", "-c", "run/config.yaml", "--ckpt_path", "last")
    assert status == 0 and "exact_match" in output + errors and "reward_short" in output + errors
