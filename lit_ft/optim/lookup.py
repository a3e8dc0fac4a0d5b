"""Imports a class that a config names, and checks the config's arguments against that class's signature."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import TypeVar

from jsonargparse import ArgumentError, ArgumentParser

from lit_ft.common.errors import UsageError, check_choice, first_line

T = TypeVar("T")


def import_class(option: str, path: str, base: type[T]) -> type[T]:
    """Import the subclass of `base` at a dotted `path`. `option` names the setting that gave the path, for errors."""
    try:
        imported = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{option}: can't import {path} ({first_line(error)}).") from None
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise UsageError(f"{option}: {path} is not a subclass of {base.__name__}.")
    return imported


def typed_arguments(
    option: str, target: Callable[..., object], arguments: Mapping[str, object], reserved: Collection[str]
) -> dict[str, object]:
    """Check the names of a user's keyword arguments for `target`, and convert them to the types that it declares.

    Args:
        option: The setting that holds the arguments, for errors.
        target: The class or function that will be called with them.
        arguments: The values as the config gives them.
        reserved: The arguments that lit-ft passes itself, and that the user may not set.
    """
    parameters = inspect.signature(target, eval_str=False).parameters
    takes_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    settable = {
        name: parameter
        for name, parameter in parameters.items()
        if name not in reserved and parameter.kind not in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)
    }

    converted = dict(arguments)
    for name, value in arguments.items():
        if name in reserved or not takes_any_keyword:
            check_choice(option, name, settable)
        if name in settable and not callable(value):
            converted[name] = _convert(f"{option}.{name}", value, settable[name])
    return converted


def _convert(option: str, value: object, parameter: Parameter) -> object:
    """Convert a config's value to the type of a parameter's annotation, or raise a `UsageError` if it doesn't fit."""
    parser = _parser_for(parameter)
    if parser is None:
        wants_tuple = isinstance(parameter.default, tuple)  # YAML has only lists
        return tuple(value) if wants_tuple and isinstance(value, list) else value
    try:
        return parser.parse_object({"value": value}).value
    except ArgumentError:
        expected = inspect.formatannotation(parameter.annotation)
        raise UsageError(f"{option} must be of type {expected}, not {value!r}.") from None


def _parser_for(parameter: Parameter) -> ArgumentParser | None:
    """Return a parser of one `value` of the parameter's type, or None if it has no type that can be checked."""
    if parameter.annotation is Parameter.empty or isinstance(parameter.annotation, str):
        return None
    parser = ArgumentParser(exit_on_error=False)
    try:
        parser.add_argument("--value", type=parameter.annotation)
    except ValueError:
        return None
    return parser
