"""Reads the `label` of a row for a classifier: a name, a number, true or false, a list of names, or a real value.

Every label becomes text, so a CSV file and a JSON file give the same one. Whether numbers are classes or values is
decided later, from all the labels of the run.
"""

import ast
import math
import re
from collections.abc import Mapping, Sequence

from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import as_text, describe_value

Label = str | list[str]

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_MAX_LIST_CHARACTERS = 100_000
_MAX_INDEX_DIGITS = 9


def read_label(cell: object, class_names: Sequence[str] = ()) -> Label | None:
    """Return a cell's label, or None if it is empty. With `class_names`, a whole number stands for one of those."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):
        cell = _parse_list(cell)
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if not isinstance(cell, list | tuple):
        return _read_name(cell, class_names)

    names = [name for entry in cell if (name := _read_name(entry, class_names)) is not None]
    has_repeats = len(set(names)) < len(names)
    if any(isinstance(entry, float | bool) for entry in cell) or (has_repeats and set(map(str, cell)) <= {"0", "1"}):
        raise RowError("its label has a number for each class. List the classes that apply instead")
    return list(dict.fromkeys(names))


def _parse_list(text: str) -> object:
    """Return the list that a table's cell holds, as JSON or pandas writes it. `[UNK]` and its like are names."""
    if len(text) > _MAX_LIST_CHARACTERS:
        raise RowError(f"its label has {len(text):,} characters, and {_MAX_LIST_CHARACTERS:,} are the most")
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if "," in text:
            raise RowError('its label is no list that can be read. Write it as ["first", "second"]') from None
        return text


def _read_name(value: object, class_names: Sequence[str]) -> str | None:
    """Return one label as text, in which `1.0` is `1` and `TRUE` is `true`, or None if it is empty."""
    if isinstance(value, Mapping | list | tuple):
        raise RowError(f"a label must be a name or a number, not {describe_value(value)}")
    name = (as_text(value, "label") or "").strip()
    if name in class_names:
        return name
    if name.lower() in ("true", "false"):
        return name.lower()

    if name.isdecimal() and not name.isascii():  # such as the full-width digits of a Japanese keyboard
        name = "".join(str(int(digit)) for digit in name)
    if whole := _WHOLE_NUMBER.fullmatch(name):
        name = whole[1]
    is_index = name.isdecimal() and len(name) <= _MAX_INDEX_DIGITS and int(name) < len(class_names)
    if is_index and name not in class_names:
        return class_names[int(name)]
    return name or None


def as_number(label: str) -> float | None:
    """Return the finite number that a label is, or None if it is a name."""
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
