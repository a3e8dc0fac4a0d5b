"""A command that resumes a run and names no model takes the run's options, and loses none of them."""

from pathlib import Path

import pytest
import yaml

from lit_ft import EWC, Checkpoints
from tests import tiny
from tests.training.helpers import ROWS, fit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_plots")]
RESUME = ("fit", "--trainer.default_root_dir=run", "--ckpt_path=last", "--drift=false", "--trainer.max_epochs=2")


def stored_callbacks():
    entries = yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["callbacks"]
    return [(entry["class_path"].rpartition(".")[2], entry["init_args"].get("keep")) for entry in entries]


def test_a_new_callback_joins_the_guards_and_replaces_only_one_of_its_class(llama, cli):
    data = {"train": tiny.write_jsonl("rows.jsonl", ROWS), "val": None}
    fit(llama, "run", [EWC(examples=2), Checkpoints(keep=3)], data=data, max_epochs=1)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("  callbacks:\n", "  callbacks:\n  - class_path: moved.Away\n"))

    status, _, messages = cli(*RESUME, "--trainer.callbacks+=Checkpoints", "--trainer.callbacks.keep=5")
    assert status == 0 and "moved.Away is left out" in messages, messages
    assert stored_callbacks() == [("EWC", None), ("Checkpoints", 5)]


def test_an_option_that_was_an_object_must_be_given_again(llama, cli):
    data = {"train": tiny.write_jsonl("rows.jsonl", ROWS), "val": None}
    fit(llama, "run", model={"tokenizer": tiny.tokenizer()}, data=data, max_epochs=1)
    status, _, messages = cli(*RESUME)
    assert status == 2 and "Give --model.tokenizer, or resume from Python" in messages
    status, _, messages = cli(*RESUME, f"--model.tokenizer={llama}")
    assert status == 0, messages
