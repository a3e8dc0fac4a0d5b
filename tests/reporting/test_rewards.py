"""What the summary, the model card and the report say of a run that trains on rewards."""

import json
import math
from pathlib import Path

import pytest

from lit_ft.reporting import plots, summary
from lit_ft.reporting.folder import write_run
from lit_ft.reporting.history import History
from lit_ft.reporting.report import write_report
from tests.reporting.test_report import SCRIPT, Page


def history_of(rewards, no_signal, val=(), truncated=0):
    """Return the history of a run with these training metrics, and the validation reward at its start and end."""
    history = History()
    history.records = [{"step": 0, "epoch": 0}]
    for step, (reward, share) in enumerate(zip(rewards, no_signal, strict=True), 1):
        metrics = {"loss": 0, "reward": reward, "no_signal": share, "truncated": truncated, "grad_norm": 1}
        known = {f"train/{name}": value for name, value in metrics.items() if value is not None}
        history.records.append({"step": step, "epoch": 0, **known})
    for record, reward in zip((history.records[0], history.records[-1]), val, strict=False):
        record |= {"val/loss": -reward, "val/held/reward": reward, "val/held/loss": -reward, "val/held/no_signal": 0}
    return history


def summary_of(history, exported_step=None):
    history.write(Path("metrics.csv"))
    write_run(Path(), {"status": "finished", "exported_step": exported_step})
    return summary.format_fit_summary(Path())


def test_the_summary_speaks_of_the_reward_and_not_of_the_loss():
    rewards = [0.1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0]
    text = summary_of(history_of(rewards, [0.25] * 8))
    assert "reward went from 0.2 to 0.9, between the first 2 steps and the last 2" in text
    assert "loss" not in text and "signal" not in text
    assert "from 0.1 to 0.5" in summary_of(history_of(rewards, [0.25] * 8), exported_step=4)


def test_a_large_reward_that_dips_is_no_divergence():
    text = summary_of(history_of([100, 96], [0, 0], val=(100, 96)))
    assert "held  reward" in text and "diverged" not in text and "loss" not in text


def test_logits_that_are_not_finite_are_a_divergence():
    history = history_of([1, 0], [0, 0], val=(1, 0))
    history.records[-1]["val/held/loss"] = math.nan
    assert "diverged" in summary_of(history)


def test_steps_that_a_restart_undid_dont_count():
    history = history_of([0.1, 0.2, -9, -9, 0.7], [0, 0, 1, 1, 0])
    history.records[-1]["step"] = 2
    assert summary.findings(Path(), {}, history, []) == [
        "The training reward went from 0.1 to 0.7, between the first step and the last."
    ]


@pytest.mark.parametrize(
    ("history", "warns", "advice"),
    [
        (history_of([0, 0.1, 0, 0], [1, 0.6, 1, 1]), True, "partial credit"),
        (history_of([0, 0.1, 0, 0], [1, 0.6, 1, 1], truncated=1), True, "Raise max_completion_length"),
        (history_of([None] * 4, [1, 0.6, 1, 1]), True, "Every reward was None"),
        (history_of([0.5, 1, 1, 1], [0.6, 1, 1, 1]), False, "from 60% to 100% as the reward rose"),
    ],
    ids=["fails", "truncated", "none", "solved"],
)
def test_the_summary_says_if_most_groups_had_no_signal(history, warns, advice):
    text = summary_of(history)
    assert "90% of the groups had no signal" in text and advice in text
    assert ("Warning" in text) == warns


def test_the_curves_start_with_the_reward_and_show_only_real_losses():
    records = history_of([0, -1, 0.01, 0.01, 5], [0] * 5, val=(0, 1)).records
    records[-1] |= {"val/text/loss": 2, "train/reward_a": 1, "train/reward_b": 4, "val/held/reward_a": 1}

    main, details = plots.main_panel(records), plots.detail_panels(records)
    assert list(main.labels) == ["train/reward", "val/held/reward"]
    assert [list(panel.labels) for panel in details[:2]] == [
        ["train/reward_a", "val/held/reward_a"],
        ["train/reward_b"],
    ]
    assert [name for panel in details for name in panel.labels if "loss" in name] == ["val/text/loss"]

    [axes] = plots.panel_figure(records, main).axes
    assert axes.get_yscale() == "linear" and axes.get_ylim()[0] < -1


@pytest.mark.slow
def test_the_report_shows_groups_whole_and_as_text():
    def sample(text, reward):
        rewards = {SCRIPT: reward, "other": None}
        return {"text": text, "reward": reward, "rewards": rewards, "advantage": 0, "truncated": False, "extras": {}}

    long_text = f"start {SCRIPT * 300} end"
    samples = [sample("unscored", None), sample(long_text, -1), sample("best\0", 2), sample("best\0", 2)]
    samples[0]["extras"] = {SCRIPT: f"E{SCRIPT}"}
    group = {"id": SCRIPT, "prompt": f"P{SCRIPT}", "target": f"T{SCRIPT}", "samples": samples}
    groups = [{**group, "step": 0}, {**group, "step": 1200, "samples": samples[2:]}]
    Path("run.json").write_text(json.dumps({"version": 1, "groups": groups}))

    page = Page(write_report(Path()))
    assert "script" not in {tag for tag, _ in page.tags}
    assert all(f"{letter}{SCRIPT}" in page.text for letter in "PTE")
    early, _, late = page.text.partition("Groups after 1,200 steps")
    assert early.index("sampled 2 times") < early.index("best\\x00") < early.index("start <") < early.index("unscored")
    assert long_text in early.replace(f"{len(long_text) - 700:,} more characters", "")
    assert "no signal" in late and "no signal" not in early
