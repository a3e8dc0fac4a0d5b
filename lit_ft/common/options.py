"""Helpers that read the options that users give, and turn them into values that can be stored."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from lit_ft.common.errors import UsageError, check_choice

T = TypeVar("T")

_PLACEHOLDER_ENDING = " from Python>"
_MAX_STORED_LIST = 100
"""The longest list that is stored as an option. A longer one is taken for data."""


def run_seed() -> int:
    """Return the seed that was given to `seed_everything`, or 0, since ranks must agree even if nobody set one."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def from_dict(kind: type[T], value: T | Mapping[str, object], option: str) -> T:
    """Return a group of options as its dataclass, `kind`, building that from a dict if need be.

    Python users may give a dict for such a group, as a config file does. `option` is the group's name, for errors.
    """
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        raise UsageError(f"{option} must be a dict, not {value!r}.")

    for name in value:
        check_choice(option, name, [field.name for field in dataclasses.fields(kind)])  # type: ignore[arg-type]
    try:
        return kind(**value)
    except TypeError as error:
        raise UsageError(f"{option}: {error}.") from None


def as_list(value: Sequence[T] | T | None) -> list[T]:
    """Return an option that takes one value or several as a list, which is empty for None, False or `""`."""
    if isinstance(value, list | tuple):
        return list(value)
    is_unset = value is None or value is False or value == ""  # 0 is a value, such as a token's id
    return [] if is_unset else [value]  # type: ignore[list-item]


def to_serializable(value: object) -> Any:
    """Convert a value to the plain types that YAML and `torch.load(weights_only=True)` can hold.

    An object that has no such form becomes a placeholder, such as `<Dataset from Python>`.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_serializable(vars(value))
    if isinstance(value, Mapping):
        return {str(key): to_serializable(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _MAX_STORED_LIST:
        return [to_serializable(entry) for entry in value]

    name = getattr(value, "__name__", type(value).__name__)
    return f"<{name}{_PLACEHOLDER_ENDING}"


def flatten_config(config: object, prefix: str = "") -> dict[str, object]:
    """Return a config's values under the names of their flags, such as `model.optim.lr`.

    A class is given by its short name. So is each entry of a list of classes, such as `trainer.callbacks`.
    """
    if (
        isinstance(config, list)
        and config
        and all(isinstance(entry, dict) and "class_path" in entry for entry in config)
    ):
        names = [entry["class_path"].rpartition(".")[2] for entry in config]
        arguments = {name: entry.get("init_args") or {} for name, entry in zip(names, config, strict=True)}
        return {prefix: names, **flatten_config(arguments, prefix)}
    if not isinstance(config, dict):
        return {prefix: config}

    options: dict[str, object] = {}
    for key, value in config.items():
        if key == "class_path":
            options[prefix] = str(value).rpartition(".")[2]
        else:
            options |= flatten_config(value, prefix if key == "init_args" else f"{prefix}.{key}".removeprefix("."))
    return options


def is_placeholder(value: object) -> bool:
    """Return whether a value is a placeholder from `to_serializable`, or a dict or list with one inside it.

    Such an option was an object that could not be stored, so a checkpoint can't rebuild it.
    """
    if isinstance(value, dict):
        return any(map(is_placeholder, value.values()))
    if isinstance(value, list):
        return any(map(is_placeholder, value))
    return isinstance(value, str) and value.endswith(_PLACEHOLDER_ENDING)
