"""What an earlier release began can be finished, even where its command now means something else."""

import json
import shutil
from pathlib import Path

import pytest

from tests import tiny
from tests.compatibility.make_files import SEQUENCE
from tests.compatibility.test_releases import release  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("release", "no_plots"),
    pytest.mark.parametrize("release", ["v2"], indirect=True),
]


@pytest.mark.parametrize(("rows", "steps"), [(11, 6), (5, 3)])
def test_a_run_is_finished_on_another_number_of_rows_with_a_warning(cli, rows, steps):
    """A corrected reading of a folder may leave rows out. With few left, the run is past its end already."""
    tiny.write_jsonl("pairs.jsonl", tiny.read_jsonl("pairs.jsonl")[:rows])
    status, _, messages = cli("fit", "--ckpt_path=last", "--trainer.default_root_dir=dpo")
    assert status == 0 and f"training rows has changed (10 then, {rows - 2} now)" in messages, messages
    assert json.loads(Path("dpo/run.json").read_text())["status"] == f"finished after {steps} steps"


def test_a_sequence_goes_on_with_a_callback_that_its_release_dropped(cli):
    shutil.copytree("sequence/tasks/1-a/model", "sequence/model")
    command = [*SEQUENCE, "--tasks=[a]", "--trainer.default_root_dir=sequence", "--trainer.callbacks+=LwF"]
    status, _, messages = cli(*command)
    assert status == 0 and "began without LwF" in messages, messages

    status, _, messages = cli(*command, "--trainer.callbacks+=Checkpoints")  # the file is no longer the release's
    assert status != 0 and "holds a sequence with another Checkpoints" in messages, messages


def test_a_finished_run_is_exported_at_the_step_of_its_result(cli):
    """Its metrics may end at a later step, which a restart has undone."""
    run = json.loads(Path("lora/run.json").read_text())
    Path("lora/run.json").write_text(json.dumps({**run, "status": "finished after 3 steps"}))
    assert cli("export", "lora", "finished", "--pretrained=base")[0] == 0

    Path("lora/run.json").write_text(json.dumps({**run, "status": "running"}))
    Path("lora/metrics.csv").write_text("step\n\0\0\n")  # as a crash of the machine may leave it
    assert cli("export", "lora", "killed", "--pretrained=base")[0] == 0
