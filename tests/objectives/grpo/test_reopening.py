"""Opening a GRPO run again, whose rewards may be gone, and using its objective again."""

from pathlib import Path

import pytest

from lit_ft import CausalLM, Checkpoints, FineTuneData
from lit_ft.common import user_code
from tests import tiny
from tests.objectives.grpo.helpers import PROMPTS, SGD, fit, objective
from tests.objectives.grpo.rewards import graded
from tests.training.helpers import KillAt, Killed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_plots")]
RESUME = ["fit", "--trainer.default_root_dir=run", "--ckpt_path=last", "--drift=false"]


def fit_until_killed(talker, reward):
    rows = tiny.write_jsonl("rows.jsonl", PROMPTS)
    with pytest.raises(Killed):
        fit(talker, objective(reward, beta=0.5), rows, "run", callbacks=[KillAt(1), Checkpoints(every_steps=1)])


def test_only_a_resume_imports_a_runs_reward(talker, cli, monkeypatch, caplog):
    Path("judge.py").write_text("from tests.objectives.grpo.rewards import graded\n")
    fit_until_killed(talker, "judge.py:graded")
    Path("judge.py").write_text("raise SystemError('it was imported')\n")
    monkeypatch.setattr(user_code, "_import_file", lambda path: pytest.fail(f"{path} was imported"))

    module = CausalLM.load_from_checkpoint(max(Path("run/checkpoints").iterdir()))
    assert type(module.objective).__name__ == "Supervised" and "pass objective=" in caplog.text
    for command in (
        ["export", "run", "exported"],
        [
            "predict",
            "-c",
            "run/config.yaml",
            "--ckpt_path=run/checkpoints/step-00000001.ckpt",
            "--data.predict=rows.jsonl",
            "--trainer.default_root_dir=predicted",
        ],
    ):
        status, _, errors = cli(*command)
        assert status == 0, errors

    Path("judge.py").unlink()
    status, _, errors = cli(*RESUME)
    assert status and "there is no file judge.py" in errors


def test_a_command_resumes_a_run_from_python_once_it_names_the_reward(talker, cli):
    fit_until_killed(talker, graded)
    status, _, errors = cli(*RESUME)
    assert status and "can't supply model.objective.reward_funcs" in errors

    reward = "--model.objective.reward_funcs=tests.objectives.grpo.rewards.graded"
    status, _, errors = cli(*RESUME, "--model.objective=GRPO", reward)
    assert status == 0, errors
    fit(talker, objective(graded, beta=0.5), "rows.jsonl", "unbroken")
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("unbroken")) < 1e-7


def test_a_resume_with_another_reward_says_so(talker, caplog):
    fit_until_killed(talker, "tests.objectives.grpo.rewards.graded")
    grpo = objective("tests.objectives.grpo.rewards.sparse", beta=0.5)
    fit(talker, grpo, "rows.jsonl", "run", ckpt_path="last")
    assert "model.objective.reward_funcs has changed" in caplog.text


def test_an_objective_keeps_nothing_of_an_earlier_fit(talker):
    def refit(module):
        # Three steps end the first fit in the middle of a batch's iterations.
        tiny.trainer(limit_train_batches=3).fit(module, FineTuneData(PROMPTS, batch_size=3))
        return tiny.weights(module)

    options = {"num_iterations": 2, "beta": 0.5}
    module = CausalLM(talker, objective=objective(graded, **options), optim=SGD)
    after_first = refit(module)
    assert tiny.largest_difference(refit(module.changed()), after_first) == 0

    fresh = CausalLM(talker, objective=objective(graded, **options), optim=SGD)
    fresh.engine.load_weights(after_first, "The first fit")
    assert tiny.largest_difference(refit(module), refit(fresh)) == 0
