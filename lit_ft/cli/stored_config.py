"""A run's `config.yaml` as the first layer of a command that resumes the run and names no model."""

from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback

from lit_ft.cli.config_files import check_yaml_syntax
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import as_list, is_placeholder
from lit_ft.optim.lookup import import_class


def read_stored_config(path: Path, command_line: Namespace) -> dict[str, Any]:
    """Return the config in `path`, without the entries that the parsed `command_line` replaces."""
    check_yaml_syntax(str(path))
    config = yaml.safe_load(path.read_text(encoding="utf-8"))

    # The parser would add a callback to a stored one of its class, and the run would have two.
    if new_classes := [_class_of(entry) for entry in as_list(command_line.trainer.callbacks)]:
        stored_callbacks = as_list(config["trainer"].get("callbacks"))
        config["trainer"]["callbacks"] = [entry for entry in stored_callbacks if not _is_replaced(entry, new_classes)]

    for section in ("model", "data"):
        options = config[section].get("init_args", {})
        for name in [name for name, value in options.items() if is_placeholder(value)]:
            if not command_line.get(f"{section}.init_args.{name}"):
                raise UsageError(
                    f"{path} can't supply {section}.{name}, which was {options[name]}. "
                    f"Give --{section}.{name}, or resume from Python."
                )
            del options[name]
    return config


def _is_replaced(entry: dict[str, str], new_classes: list[type[Callback]]) -> bool:
    """Return whether a stored callback is related to one of the new classes, or its own class has gone."""
    try:
        stored_class = _class_of(entry)
    except UsageError:
        log.warning(f"The run's callback {entry['class_path']} is left out, because it can't be imported.")
        return True
    return any(issubclass(new, stored_class) or issubclass(stored_class, new) for new in new_classes)


def _class_of(entry: Namespace | dict[str, str]) -> type[Callback]:
    return import_class("trainer.callbacks", entry["class_path"], Callback)
