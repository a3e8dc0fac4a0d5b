"""`lit-ft compare` ranks runs only on the same rows, and shows what differs."""

import base64
import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from lit_ft import DPO, CausalLM, FineTuneData, PredictionWriter
from lit_ft.reporting import report
from tests import tiny
from tests.objectives.ranking import pairs

ROWS = [
    {"id": f"<b>{index}", "prompt": f"the {word}", "completion": " sun"} for index, word in enumerate(tiny.WORDS[:12])
]


@pytest.fixture(scope="module")
def runs(llama, tmp_path_factory):
    """Return a folder of runs: three learning rates, one tested on other rows, and one with another tokenizer."""
    root = tmp_path_factory.mktemp("runs")
    chat = tiny.save_chat_model(root / "chat_model")
    settings = {"slow": (llama, 1e-6, ROWS), "fast": (llama, 0.02, ROWS), "twin": (llama, 0.0201, ROWS)}
    settings |= {"other": (llama, 0.02, ROWS[:8]), "chat": (chat, 0.02, ROWS)}
    with patch.object(report, "write_report"):
        for name, (model, lr, test) in settings.items():
            module = CausalLM(model, optim={"lr": lr}, generation={"max_new_tokens": 2})
            trainer = tiny.trainer(root / name, max_epochs=4, callbacks=[PredictionWriter()])
            trainer.fit(module, FineTuneData(ROWS, test=test, cache_dir=root / "cache"))
    return root


def rankings(cli, *folders):
    status, output, messages = cli("compare", *folders, "--json")
    assert status == 0, messages
    contents = json.loads(output)
    return contents, lambda score: [entry["runs"] for entry in contents["rankings"] if entry["score"] == score]


def test_runs_are_ranked_with_intervals_beside_the_options_that_differ(cli, runs):
    status, table, _ = cli("compare", runs / "slow", runs / "fast", runs / "twin")
    assert status == 0
    assert table.splitlines()[0].split() == ["run", "model.optim.lr", "steps", "time", "memory"]
    assert re.search(
        r"exact_match on the test set test, 12 rows:\n.*\n +fast .*\n +twin .*the same\n +slow .* worse", table
    )

    page = Path("compare.html").read_text()
    assert "disagree on 12 of the 12 rows" in page and "&lt;b&gt;0" in page and "<b>" not in page
    [curve] = re.findall(r"base64,([^\"]+)", page)
    assert all(f">{name}<" in base64.b64decode(curve).decode() for name in ("slow", "fast", "twin"))


def test_runs_on_other_rows_are_not_ranked_together_and_losses_need_the_same_tokens(cli, runs):
    contents, ranked_by = rankings(cli, runs / "slow", runs / "fast", runs / "other", runs / "chat")

    def names(score):
        return sorted(sorted(place["run"] for place in places) for places in ranked_by(score))

    assert names("exact_match") == [["chat", "fast", "slow"], ["other"]]
    assert names("loss") == [["chat"], ["fast", "slow"], ["other"]]
    assert "not ranked together" in contents["notes"][0]

    [[best, worst]] = [places for places in ranked_by("loss") if len(places) == 2]
    low, high = worst["change_interval"]
    assert 0 < low < worst["value"] - best["value"] < high and worst["verdict"] == "worse"


def test_a_run_without_its_rows_is_listed_alone_and_a_folder_without_a_run_is_refused(cli, runs):
    shutil.copytree(runs / "fast", "old", ignore=shutil.ignore_patterns("scores"))
    _, ranked_by = rankings(cli, runs / "fast", "old")
    assert [len(places) for places in ranked_by("loss")] == [1, 1]
    assert "holds no run" in cli("compare", runs / "fast", "nothing")[2]
    assert "two runs or more" in cli("compare", runs / "fast", runs / "fast")[2]


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_preference_losses_of_another_beta_are_not_ranked_together_and_their_accuracies_are(cli, llama):
    for beta in (0.1, 0.5):
        module = CausalLM(llama, objective=DPO(beta), generation={"max_new_tokens": 1})
        tiny.trainer(f"beta{beta}").fit(module, FineTuneData(pairs(4), pairs(4)))
    contents, ranked_by = rankings(cli, "beta0.1", "beta0.5")
    assert (len(ranked_by("loss")), len(ranked_by("reward_accuracy"))) == (2, 1)
    assert contents["runs"][1]["options"] == {"model.objective.beta": 0.5}
