"""Options on the command line take effect, or are refused in one clear line."""

from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger

from lit_ft import EWC
from tests import tiny


class OwnEWC(EWC):
    pass


class BrokenLogger(CSVLogger):
    def __init__(self):
        raise ModuleNotFoundError("Install the tracker first.")


def callbacks(cli, line):
    """Return the callbacks that a command line gives, as a dict from class name to arguments."""
    status, printed, messages = cli("fit", *line.split(), "--print_config")
    assert status == 0, messages
    entries = yaml.safe_load(printed)["trainer"]["callbacks"] or []
    entries = entries if isinstance(entries, list) else [entries]
    by_name = {entry["class_path"].rpartition(".")[2]: entry["init_args"] for entry in entries}
    assert len(by_name) == len(entries)
    return by_name


@pytest.fixture(autouse=True)
def own_configs(isolated_folder):
    Path("saves.yaml").write_text("trainer: {callbacks: [Checkpoints]}")
    Path("ewc.yaml").write_text("trainer: {callbacks: [{class_path: EWC, init_args: {strength: 5}}]}")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-c keep -c continual", ["LwF", "EWC"]),
        ("-c restart --config=continual_ewc", ["EarlyStopWithRestart", "EWC"]),
        ("-c saves.yaml -c continual", ["Checkpoints", "EWC"]),
        ("-c keep -c saves.yaml -c ewc.yaml", ["LwF", "EWC"]),
        ("-c continual -c continual_ewc", ["EWC"]),
        (f"-c continual --trainer.callbacks={__name__}.OwnEWC", ["OwnEWC"]),
        ("-c keep --trainer.callbacks=[]", []),
    ],
)
def test_a_recipes_callbacks_add_up_with_the_others(cli, line, expected):
    assert list(callbacks(cli, line)) == expected


def test_a_flag_changes_the_callback_that_was_named_last(cli):
    line = "-c keep --trainer.callbacks.strength 7 --trainer.callbacks EWC --trainer.callbacks.strength 2"
    arguments = callbacks(cli, line)
    assert arguments["LwF"]["reference"] == "self:questions"
    assert (arguments["LwF"]["strength"], arguments["EWC"]["strength"]) == (7, 2)


def test_among_a_users_files_the_later_list_wins_and_a_lost_guard_is_named(cli):
    assert list(callbacks(cli, "-c ewc.yaml -c saves.yaml")) == ["Checkpoints"]
    assert "EWC is left out" in cli("fit", "-c", "ewc.yaml", "-c", "saves.yaml", "--model.pretrained=./absent")[2]


def test_a_guard_that_a_printed_configs_null_removes_is_named(cli):
    Path("printed.yaml").write_text("trainer: {callbacks: null}")
    assert "LwF is left out" in cli("fit", "-c", "keep", "-c", "printed.yaml", "--model.pretrained=./absent")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model.objective dpo", "'dpo' is not one of DPO, "),
        ("--model.objective.beta 1", "model.objective.beta needs an objective. Put --model.objective before it"),
        ("--model.objective DPO --model.objective.nonsense 1", "Unknown option model.objective.nonsense."),
        ("--model.lorra.r 1", "Unknown option model.lorra.r. Did you mean lora?"),
        (f"--trainer.logger {__name__}.BrokenLogger", "Can't build BrokenLogger: Install the tracker first.\n"),
        (f"--trainer.logger [{__name__}.BrokenLogger]", "Can't build BrokenLogger: Install the tracker first.\n"),
        (
            "--model.optim.lr 0 --model.optim.schedule torch.optim.lr_scheduler.ConstantLR",
            "scales model.optim.lr, which is 0",
        ),
    ],
)
def test_a_bad_option_gets_one_line_with_its_cause(cli, llama, line, message):
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(2))
    status, _, messages = cli("fit", "--model.pretrained", llama, "--data.train", rows, *line.split())
    error = messages[messages.index("error: ") :]
    assert status == 2 and message in error and len(error.splitlines()) == 1, messages


def test_chat_refuses_a_negative_temperature_before_it_looks_for_the_model(cli):
    status, _, messages = cli("chat", "./absent", "--temperature=-1")
    assert status == 2 and "temperature must be a number above 0" in messages


@pytest.mark.parametrize(("option", "value"), [("server", "http://localhost:1"), ("epsilon_high", "0.3")])
def test_null_unsets_an_option_of_the_objective(cli, option, value):
    flags = [f"--model.objective.{option}={text}" for text in (value, "null")]
    status, printed, messages = cli("fit", "-c", "grpo", *flags, "--print_config")
    assert status == 0, messages
    assert yaml.safe_load(printed)["model"]["init_args"]["objective"]["init_args"][option] is None
