"""A fit scores `data.test` before and after, keeps each row's scores, and says what got worse."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_ft import DPO, KTO, CausalLM, Checkpoints, FineTuneData, PredictionWriter
from lit_ft.compute import head
from lit_ft.reporting import row_scores
from lit_ft.reporting.changes import changes_of_run
from lit_ft.reporting.history import History
from tests import reference, tiny
from tests.objectives.grpo import helpers
from tests.objectives.ranking import pairs, verdicts
from tests.training.helpers import KillAt, Killed, fit, history

pytestmark = pytest.mark.usefixtures("no_plots")
TEST = tiny.rows(9, seed=4)
SHORT = {"generation": {"max_new_tokens": 2}}


def scores_of(records, prefix="test/"):
    return {name: value for name, value in records.items() if name.startswith(prefix)}


def scores_of_testing(model, folder):
    [scores] = tiny.trainer(folder).test(CausalLM(model, **SHORT), FineTuneData(test=TEST), verbose=False)
    return scores


def test_the_scores_are_those_of_testing_the_starting_model_and_the_result(llama):
    fit(llama, "run", [PredictionWriter()], model=SHORT, data={"test": TEST}, max_epochs=1)
    start, *_, final = history("run")
    assert scores_of(start) == pytest.approx(scores_of_testing(llama, "start"), rel=1e-5)
    assert scores_of(final) == pytest.approx(scores_of_testing("run", "final"), rel=1e-5) and final["step"] == 4
    assert (
        len(tiny.read_jsonl("run/predictions/start/test.jsonl"))
        == len(tiny.read_jsonl("run/predictions/test.jsonl"))
        == 9
    )
    assert "| test | loss | 9 |" in Path("run/model/README.md").read_text()

    fit(llama, "without", model=SHORT, data={"test": TEST}, max_epochs=1, limit_test_batches=0)
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("without")) == 0
    assert not any(scores_of(record) for record in history("without"))


@pytest.mark.slow
def test_a_run_that_resumes_in_another_folder_has_the_same_changes(llama):
    options = {"model": SHORT, "data": {"test": TEST}, "max_epochs": 1}
    fit(llama, "plain", **options)
    with pytest.raises(Killed):
        fit(llama, "killed", [KillAt(2), Checkpoints(every_steps=1)], **options)
    fit(llama, "moved", ckpt_path="killed/checkpoints/step-00000002.ckpt", **options)

    plain, moved = (changes_of_run(Path(run), History.from_run_folder(Path(run)), None) for run in ("plain", "moved"))
    assert [change.change_text for change in moved] == [change.change_text for change in plain]
    assert {change.stage for change in moved if change.score == "loss" and "±" in change.change_text} == {"test", "val"}
    assert json.loads(Path("moved/run.json").read_text())["cost"]["seconds"] > 0


def test_a_test_set_that_cannot_be_read_costs_the_fit_only_a_warning(llama, capsys):
    fit(llama, "run", data={"test": "missing.jsonl"}, max_epochs=1)
    assert "data.test can't be scored" in capsys.readouterr().err and Path("run/model").is_dir()


@pytest.mark.parametrize("options", [{}, {"pass_tokens": 20, "packing": False}])
def test_the_interval_of_a_mean_over_tokens_comes_from_each_rows_own_sum(llama, options, monkeypatch):
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 5 * len(tiny.tokenizer()))  # chunks that cut across the rows
    tiny.trainer("run").validate(CausalLM(llama, **options), FineTuneData(val=TEST, batch_size=4), verbose=False)

    model = reference.load(llama)
    examples = [reference.encode(tiny.tokenizer(), row) for row in TEST]
    tokens = np.array([int((labels != -100).sum()) for _, labels in examples])
    with torch.no_grad():
        sums = tokens * np.array([float(reference.model_loss(model, *example)) for example in examples])
    mean = sums.sum() / tokens.sum()
    score = row_scores.read(Path("run"), "val", 0)["val/loss"]
    assert score.rows == 9 and score.row_values == pytest.approx(
        mean + (sums - mean * tokens) / tokens.mean(), abs=1e-4
    )


def test_the_windows_of_a_long_text_are_one_row(llama):
    data = FineTuneData(val=[{"text": " ".join(tiny.WORDS)}, {"text": "the cat"}], max_length=8)
    tiny.trainer("run").validate(CausalLM(llama), data, verbose=False)
    assert row_scores.read(Path("run"), "val", 0)["val/loss"].rows == 2


@pytest.mark.parametrize(("objective", "rows"), [(DPO, pairs(7)), (KTO, verdicts(7))])
def test_a_preferences_rows_do_not_depend_on_their_batches_and_start_as_ties(llama, objective, rows):
    scores = []
    for size in (1, 7):
        data = FineTuneData(rows, rows, batch_size=4, eval_batch_size=size)
        tiny.trainer(f"run{size}").fit(CausalLM(llama, objective=objective(), optim={"lr": 1e-3}, **SHORT), data)
        scores.append(row_scores.read(Path(f"run{size}"), "val", 2))
    assert history("run1")[0]["val/val/reward_accuracy"] == 0.5
    for name, score in scores[0].items():
        assert len(score.row_values) == 7 and score.row_values == pytest.approx(scores[1][name].row_values, abs=1e-4)


def test_a_reward_has_a_value_for_each_prompt(llama):
    def by_row(id, **_):
        return [float(name[1:]) for name in id]

    helpers.fit(llama, helpers.objective(by_row), folder="run", data={"test": helpers.PROMPTS[:4]}, max_steps=1)
    assert row_scores.read(Path("run"), "test", 1)["test/reward"].row_values.tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_ruined_run_says_so(llama, cli):
    tiny.trainer("good", max_epochs=12).fit(CausalLM(llama, optim={"lr": 0.01}, **SHORT), FineTuneData(TEST))
    files = [
        f"--data.train={tiny.write_jsonl('other.jsonl', tiny.rows(8, 7))}",
        f"--data.test={tiny.write_jsonl('a.jsonl', TEST)}",
    ]
    options = [
        "--model.pretrained=good",
        "--model.optim.lr=0.01",
        "--model.generation.max_new_tokens=2",
        "--drift=false",
    ]
    _, _, messages = cli("fit", *options, *files, "--trainer.max_epochs=3")
    assert "Run finished after 3 steps, and is worse than its starting model." in messages
    assert re.search(r"test a +loss +9 +\d\.\d\d? +\d\.\d\d? +\+\d\.\d\d? ± \d\.\d\d? +worse", messages)


@pytest.mark.slow
def test_a_run_past_its_best_gives_the_command_that_exports_that_step(llama, cli):
    files = [
        f"--data.{stage}={tiny.write_jsonl(f'{stage}.jsonl', tiny.rows(16, seed))}"
        for seed, stage in enumerate(("train", "val"))
    ]
    options = [
        f"--model.pretrained={llama}",
        "--model.optim.lr=0.02",
        "--model.optim.schedule=constant",
        "--drift=false",
    ]
    options += ["--model.generation.max_new_tokens=1", "--data.batch_size=16", "--trainer.precision=32-true"]
    _, _, messages = cli("fit", *options, *files, "--trainer.max_epochs=30", "--trainer.default_root_dir=my run")
    best = min(history("my run"), key=lambda record: record["val/loss"])
    [command] = re.findall(
        rf"Warning: step {best['step']:.0f} was better than the result.* To export it: lit-ft (.*)", messages
    )
    assert len(list(Path("my run/scores").iterdir())) == 3

    assert cli(*shlex.split(command))[0] == 0
    assert f"after {best['step']:.0f} steps" in Path("my run/best/README.md").read_text()
    [scores] = tiny.trainer("check").validate(CausalLM("my run/best"), FineTuneData(val="val.jsonl"), verbose=False)
    assert scores["val/loss"] == pytest.approx(best["val/loss"], rel=1e-4)
