"""Classes named in a config, and their arguments, checked against their signatures."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from lit_ft.common.errors import UsageError, check_choice, first_line


def import_class(option: str, path: str, base: type) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{option}: can't import {path} ({first_line(error)}).") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{option}: {path} is not a subclass of {base.__name__}.")
    return found


def typed_arguments(
    option: str, target: Callable[..., Any], given: Mapping[str, Any], ours: Collection[str]
) -> dict[str, Any]:
    """`given`, converted to the types that `target` declares. The arguments in `ours` are not the user's to set."""
    parameters = inspect.signature(target, eval_str=False).parameters
    named = {n: p for n, p in parameters.items() if n not in ours and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    typed = dict(given)
    for name, value in given.items():
        if name in ours or not takes_any:
            check_choice(option, name, named)
        if name in named and not callable(value):
            typed[name] = _convert(f"{option}.{name}", value, named[name])
    return typed


def _convert(option: str, value: Any, parameter: inspect.Parameter) -> Any:
    parser = ArgumentParser(exit_on_error=False)
    try:
        if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
            raise ValueError
        parser.add_argument("--value", type=parameter.annotation)
    except ValueError:  # no type that can be checked
        return tuple(value) if isinstance(parameter.default, tuple) and isinstance(value, list) else value
    try:
        return parser.parse_object({"value": value}).value
    except ArgumentError:
        expected = inspect.formatannotation(parameter.annotation)
        raise UsageError(f"{option} must be of type {expected}, not {value!r}.") from None
