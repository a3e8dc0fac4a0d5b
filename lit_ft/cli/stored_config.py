"""A run's `config.yaml` as the first layer of a command that resumes the run and names no model."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace

from lit_ft.cli.config_files import check_yaml_syntax
from lit_ft.cli.layered_callbacks import callback_class, is_replaced_by
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import as_list, is_placeholder


def read_stored_config(path: Path, command_line: Namespace) -> dict[str, Any]:
    """Return the config in `path`, without the entries that the parsed `command_line` replaces."""
    check_yaml_syntax(str(path))
    config = yaml.safe_load(path.read_text(encoding="utf-8"))

    # The parser would add a callback to a stored one of its class, and the run would have two.
    if new_entries := as_list(command_line.trainer.callbacks):
        stored_callbacks = as_list(config["trainer"].get("callbacks"))
        config["trainer"]["callbacks"] = [entry for entry in stored_callbacks if not _is_left_out(entry, new_entries)]

    objective = config["model"].get("init_args", {}).get("objective")
    is_grpo = isinstance(objective, dict) and objective.get("class_path") == "lit_ft.GRPO"
    if is_grpo:
        _check_grpo_arguments(objective.get("init_args") or {}, path, command_line)

    for section in ("model", "data"):
        options = config[section].get("init_args", {})
        for name in [name for name, value in options.items() if is_placeholder(value)]:
            if name == "objective" and is_grpo:
                continue  # the command line replaces the functions, and the other arguments still hold
            if not command_line.get(f"{section}.init_args.{name}"):
                raise UsageError(
                    f"{path} can't supply {section}.{name}, which was {options[name]}. "
                    f"Give --{section}.{name}, or resume from Python."
                )
            del options[name]
    return config


def _check_grpo_arguments(arguments: dict[str, object], path: Path, command_line: Namespace) -> None:
    """Refuse stored arguments that were Python objects, such as rewards, unless the command line gives others."""
    for name, value in arguments.items():
        if is_placeholder(value) and not command_line.get(f"model.init_args.objective.init_args.{name}"):
            raise UsageError(
                f"{path} can't supply model.objective.{name}, which was {value}. "
                f"Give --model.objective GRPO --model.objective.{name} file.py:name, or resume from Python."
            )


def _is_left_out(stored_entry: dict[str, str], new_entries: list[Namespace]) -> bool:
    """Return whether a stored callback is replaced by one from the command line, or its own class has gone."""
    try:
        stored_class = callback_class(stored_entry)
    except UsageError:
        log.warning(f"The run's callback {stored_entry['class_path']} is left out, because it can't be imported.")
        return True
    return is_replaced_by(stored_class, new_entries)
