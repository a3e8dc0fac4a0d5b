"""Finds and checks what `--config` names: a YAML file, a shipped recipe, or YAML written on the command line.

A recipe is a config file that comes with lit-ft, and is named without its folder or its `.yaml`.
"""

import re
from pathlib import Path

import yaml

from lit_ft.common.errors import UsageError, check_choice

_RECIPES = Path(__file__).parents[1] / "recipes"  # in a clone, a link to configs/
CONFIG_FLAGS = ("-c", "--config")


def resolve_configs(options: list[str]) -> list[str]:
    """Return the command line with each recipe's name replaced by its path, and check each config file's syntax."""
    arguments: list[str] = []
    for option in options:
        flag, equals_sign, value = option.partition("=")
        if equals_sign and flag in CONFIG_FLAGS:
            arguments += [flag, value]
        else:
            arguments.append(option)

    resolved = []
    follows_config_flag = False
    for argument in arguments:
        resolved.append(_resolve_config(argument) if follows_config_flag else argument)
        follows_config_flag = argument in CONFIG_FLAGS
    return resolved


def is_recipe(config: str) -> bool:
    """Return whether a `--config` value that `resolve_configs` has returned is the path of a shipped recipe."""
    return config.startswith(str(_RECIPES))


def _resolve_config(config: str) -> str:
    """Return the path of the recipe that a `--config` value names, or else the value unchanged."""
    is_inline_yaml = "{" in config or "\n" in config
    if is_inline_yaml:
        return config

    if Path(config).expanduser().is_file():
        check_yaml_syntax(config)
        return config

    is_bare_name = re.fullmatch(r"\w+", config)
    if not is_bare_name:
        return config  # the parser reports a path that doesn't exist

    recipes = {path.stem: str(path) for path in sorted(_RECIPES.rglob("*.yaml"))}
    check_choice("--config takes a file or a recipe's name", config, recipes)
    return recipes[config]


def check_yaml_syntax(path: str) -> None:
    """Raise a `UsageError` if the file is not valid YAML.

    The parser would report the same mistake without the file's name or the line.
    """
    try:
        yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The problem is where reading failed. The context is where the construct that was being read began.
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        problem_line = lines[0]
        context_line = lines[-1]
        context = f", {error.context} from line {context_line}" if context_line != problem_line else ""
        raise UsageError(f"{path} line {problem_line}: not valid YAML ({error.problem}{context}).") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{path} can't be read ({error.reason}). Save it as UTF-8.") from None
