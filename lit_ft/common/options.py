"""Groups of options are dataclasses. Python users may give a dict for one, as a config file does."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from lit_ft.common.errors import UsageError, check_choice

T = TypeVar("T")


def run_seed() -> int:
    """The seed given to `seed_everything`, or 0: ranks must agree on it even when nobody set one."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def from_dict(kind: type[T], given: T | Mapping[str, Any], option: str) -> T:
    if isinstance(given, kind):
        return given
    if not isinstance(given, Mapping):
        raise UsageError(f"{option} must be a dict, not {given!r}.")
    for name in given:
        check_choice(option, name, [field.name for field in dataclasses.fields(kind)])  # type: ignore[arg-type]
    try:
        return kind(**given)
    except TypeError as error:
        raise UsageError(f"{option}: {error}.") from None


def listed(given: Sequence[T] | T | None) -> list[T]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []  # type: ignore[list-item]


def to_serializable(value: Any) -> Any:
    """`value` as YAML and `torch.load(weights_only=True)` can hold it. An object becomes a note in angle brackets."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return to_serializable(vars(value))
    if isinstance(value, Mapping):
        return {str(key): to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 100:  # a longer one is data
        return [to_serializable(item) for item in value]
    return f"<{getattr(value, '__name__', type(value).__name__)} from Python>"


def is_placeholder(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(is_placeholder, value.values()))
    return isinstance(value, str) and value.endswith(" from Python>")
