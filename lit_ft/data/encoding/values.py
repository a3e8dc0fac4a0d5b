"""Looks up the cells of a row by column name, and checks the types of their values."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from lit_ft.data.encoding.example import RowError

_TYPE_DESCRIPTIONS = {"dict": "an object", "list": "a list", "str": "text"}
_MAX_QUOTED_CHARACTERS = 40


class VerbatimDict(dict[str, object]):
    """An object from a column of JSON, with the `text` that it was written as, for where a text is needed."""

    text: str


class VerbatimList(list[object]):
    """A list from a column of JSON, with the `text` that it was written as, for where a text is needed."""

    text: str


class Cells:
    """A row's cells, looked up by our column names in any letter case. A null cell counts as absent.

    Our names are those that lit-ft's formats read, such as `prompt` and `messages`.

    Args:
        row: The row as it was read from the user's data.
        columns: The option `data.columns`, which maps our column names to the user's columns or to dotted paths.
    """

    def __init__(self, row: Mapping[Any, object], columns: Mapping[str, str]) -> None:
        self._cells = {normalize_name(key): value for key, value in row.items()}
        self._user_columns = {name: name for name in self._cells}
        """For each name in `_cells`, the user's column that its value comes from."""
        self._unmapped_cells = dict(self._cells)
        self._columns = columns
        self.mapped: set[str] = set()
        """Our column names that `columns` filled in this row."""
        self.read: set[str] = set()
        """The user's columns whose values have been read, so that the others can be reported as unused."""

        # Every value is looked up before any is stored, since the user may have swapped two columns' names.
        mapped_values = {name: _follow_path(self._cells, path) for name, path in columns.items()}
        for name, value in mapped_values.items():
            if value is not None:
                self._cells[name] = value
                self._user_columns[name] = normalize_name(columns[name]).partition(".")[0]
                self.mapped.add(name)

    def first(self, names: Iterable[str]) -> str | None:
        """Return the first of these column names that the row has, preferring one that the user mapped."""
        present = [name for name in names if self._cells.get(name) is not None]
        for name in present:
            if name in self.mapped:
                return name
        return present[0] if present else None

    def has(self, *names: str) -> bool:
        """Return whether the row has any of these columns, without marking it as read."""
        return self.first(names) is not None

    def get(self, *names: str) -> object:
        """Return the value of the first of these columns that the row has, or None, and mark that column as read."""
        name = self.first(names)
        if name is None:
            return None
        self.mark_read(name)
        return self._cells[name]

    def mark_read(self, name: str) -> None:
        """Note that a column which the row has is used."""
        self.read.add(self._user_columns[name])

    def replace(self, name: str, value: object) -> None:
        """Give a column that the row has another value. The user's own row is not changed."""
        self._cells[name] = value

    def peek(self, name: str) -> object:
        """Return the value of a column, or None, without marking it as read."""
        return self._cells.get(name)

    def source_of(self, name: str) -> str:
        """Return the user's column from which one of the row's columns has its value."""
        return self._user_columns[name]

    def beside(self, name: str, field: str) -> object:
        """Return another field of the object into which the user mapped a column, or None.

        With `{choices: choices.text}`, the field `label` beside `choices` is `choices.label`.
        """
        parent_path = self._columns[name].rpartition(".")[0] if name in self.mapped else ""
        return _follow_path(self._unmapped_cells, f"{parent_path}.{field}") if parent_path else None

    def text(self, *names: str) -> str | None:
        """Return the value of the first of these columns as text, or None if the row has none of them."""
        return as_text(self.get(*names), self.first(names) or "")

    def nested(self, *names: str) -> list[Any]:
        """Return the value of the first of these columns as a list, which is empty if the row has none of them.

        A text is parsed as JSON, since that is how CSV files and ShareGPT's `tools` hold a list.
        """
        name = self.first(names)
        value = self.get(*names)
        if isinstance(value, str):
            value = parse_json(value, str(name)) if value.strip() else None

        if value is None:
            return []
        if not isinstance(value, list | tuple):
            raise RowError(f"{name} must be a list, not {describe_value(value)}")
        return list(value)


def as_text(value: object, name: str) -> str | None:
    """Return a scalar as text, or None for an empty cell. A container raises a `RowError` that cites `name`."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)  # `true` rather than `True`, as the user's file has it
    if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
        return None
    if isinstance(value, VerbatimDict | VerbatimList):
        return value.text
    if isinstance(value, Mapping | list | tuple | bytes):
        raise RowError(f"{name} must be text, not {describe_value(value)}")
    return str(value)


def parse_json(text: str, description: str) -> object:
    """Parse JSON text, or raise a `RowError` that begins with the description of the text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{description} is not valid JSON ({error})") from None


def normalize_name(key: object) -> str:
    """Return a column's or a field's name in the form in which names are compared: trimmed and in lower case."""
    return str(key).strip().lower()


def describe_value(value: object) -> str:
    """Return a few words for a value of the wrong type, such as `a list`, for an error message."""
    return _TYPE_DESCRIPTIONS.get(type(value).__name__, repr(value)[:_MAX_QUOTED_CHARACTERS])


def _follow_path(cells: Mapping[str, object], path: str) -> object:
    """Return the cell called `path`, or else the value at a dotted path such as `instances.0.output`, or None."""
    if normalize_name(path) in cells:
        return cells[normalize_name(path)]

    column, *steps = path.split(".")
    value = cells.get(normalize_name(column))
    for step in steps:
        if isinstance(value, list) and step.isdigit() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, Mapping):
            value = value.get(step)
        else:
            return None
    return value
