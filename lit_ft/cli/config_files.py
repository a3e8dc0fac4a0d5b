"""The files and the recipes that `--config` names."""

import re
from pathlib import Path

import yaml

from lit_ft.common.errors import UsageError, check_choice

_RECIPES = Path(__file__).parents[1] / "recipes"  # in a clone, a link to configs/


def checked(options: list[str]) -> list[str]:
    """The parser would report a mistake in a file without its name or line."""
    found: list[str] = []
    for option in options:
        flag, equals, value = option.partition("=")
        found += [flag, value] if equals and flag in ("-c", "--config") else [option]
    return [
        _checked(one) if flag in ("-c", "--config") else one for flag, one in zip(["", *found], found, strict=False)
    ]


def _checked(given: str) -> str:
    if "{" in given or "\n" in given:
        return given
    if not Path(given).expanduser().is_file():
        if not re.fullmatch(r"\w+", given):
            return given
        recipes = {path.stem: str(path) for path in sorted(_RECIPES.rglob("*.yaml"))}
        check_choice("--config takes a file or a recipe's name", given, recipes)
        return recipes[given]
    try:
        yaml.compose(Path(given).expanduser().read_bytes(), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = (mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark)
        line, *start = dict.fromkeys(marks)
        context = f", {error.context} from line {start[0]}" if start else ""
        raise UsageError(f"{given} line {line}: not valid YAML ({error.problem}{context}).") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{given} can't be read ({error.reason}). Save it as UTF-8.") from None
    return given
