"""The stages of `make gpu-check` run on the stand-in, and its file holds all that was known when a stage was cut."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.processes import ROOT


@pytest.fixture
def script(monkeypatch):
    """Return a function that imports a script of `benchmarks/`."""
    monkeypatch.syspath_prepend(Path(ROOT, "benchmarks"))
    return importlib.import_module


@pytest.mark.stand_in
@pytest.mark.parametrize(("name", "check_count"), [("decoding", 6), ("training", 2), ("plan", 12)])
def test_a_stage_measures_what_its_checks_need(script, name, check_count, monkeypatch, capsys):
    [stage] = [stage for stage in script("gpu_check").stages_for("stand_in") if stage.name == name]
    monkeypatch.setattr(sys, "argv", stage.command)
    script(stage.command[0]).main()

    output, messages = capsys.readouterr()
    lines = [json.loads(line.removeprefix("RESULT ")) for line in output.splitlines() if line.startswith("RESULT ")]
    outcomes = [check["outcome"] for check in stage.judge(lines)]
    assert len(outcomes) == check_count and "failed" not in outcomes
    assert "slower code" not in messages


def test_an_install_for_development_has_the_packages_that_the_check_asks_for(script):
    gpu_check = script("gpu_check")
    pyproject = Path(ROOT, "pyproject.toml").read_text(encoding="utf-8")
    # A package that is no longer a dependency would still be in an old venv.
    assert [name for name in gpu_check.NEEDED_PACKAGES if f'"{name}' not in pyproject] == []
    gpu_check.require_packages()


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_keeps_its_results(script):
    gpu_check = script("gpu_check")
    program = (
        "import common, time; print('X is not used, and slower code is: why.'); "
        "common.report(case='a', planned_bytes=100, step_bytes=[50, 101]); time.sleep(60)"
    )
    stage = gpu_check.Stage("plan", [program], 2, script("gpu_targets").plan)
    gpu_check.run_stage(stage, [sys.executable, "-c"], stage.seconds, gpu_check.Results(Path("results.jsonl")))

    measurement, *checks = tiny.read_jsonl("results.jsonl")
    assert measurement["step_bytes"] == [50, 101]
    assert {check["check"]: check["outcome"] for check in checks} == {
        "no step exceeds the plan (a)": "missed",
        "the steps come near the plan (a)": "met",
        "X is not used": "failed",
        "the stage plan": "cut off",
    }
