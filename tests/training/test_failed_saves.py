"""An earlier step never passes for a run's result because a save failed."""

import errno
from pathlib import Path

import pytest

from lit_ft import Checkpoints
from lit_ft.checkpoints import checkpoint_file, checkpointer
from lit_ft.reporting import summary
from lit_ft.reporting.history import History
from tests.training.helpers import KillAt, Killed, fit, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")


def fail_saves(monkeypatch, step, times):
    """Make the first few saves of a step fail, as on a network folder that is briefly gone."""
    write = checkpoint_file.write
    failures = [OSError(errno.EIO, "Input/output error")] * times

    def failing_write(path, checkpoint):
        if checkpoint["global_step"] == step and failures:
            raise failures.pop()
        write(path, checkpoint)

    monkeypatch.setattr(checkpoint_file, "write", failing_write)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.slow
def test_the_end_of_a_fit_tries_a_failed_save_again(llama, monkeypatch, in_background):
    if in_background:
        monkeypatch.setitem(checkpointer.ONE_FILE_BYTES, "replicated", 0)
    fail_saves(monkeypatch, step=4, times=1)
    checkpoints = Checkpoints()
    fit(llama, "run", [checkpoints], max_epochs=1)
    assert saved_steps("run")[-1] == checkpoints.best_step == 4


@pytest.mark.slow
def test_an_earlier_step_is_exported_only_by_name(llama, monkeypatch, cli):
    fail_saves(monkeypatch, step=4, times=2)
    fit(llama, "run", [Checkpoints(every_steps=3)], max_epochs=1)
    status, _, messages = cli("export", "run", "out")
    assert status == 2 and "no whole checkpoint of step 4" in messages and not Path("out").exists()
    assert cli("export", "run/checkpoints/step-00000003.ckpt", "out")[0] == 0


def test_an_unfinished_run_exports_its_newest_checkpoint_and_says_so(llama, cli):
    with pytest.raises(Killed):
        fit(llama, "run", [Checkpoints(every_steps=2), KillAt(3)])
    status, _, messages = cli("export", "run", "out")
    assert status == 0 and "reached step 3, but its newest checkpoint is of step 2" in messages


def test_a_run_that_exported_step_0_is_not_judged_by_its_later_losses():
    history = History("step,epoch,train/loss\n1,0,2\n2,0,90\n")
    assert summary.findings(Path(), {"exported_step": None}, history, [])
    assert not summary.findings(Path(), {"exported_step": 0}, history, [])
