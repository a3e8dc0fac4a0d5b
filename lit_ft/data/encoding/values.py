"""The cells of a row, and the checks of their types."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from lit_ft.data.encoding.example import RowError


class Cells:
    """A row's cells under our names, whatever their letter case. It notes which of the user's columns were read."""

    def __init__(self, row: Mapping[Any, Any], columns: Mapping[str, str]) -> None:
        self._cells = {normal_name(key): value for key, value in row.items()}
        self._theirs = {name: name for name in self._cells}
        self.mapped: set[str] = set()
        self.read: set[str] = set()
        found = {ours: _follow(self._cells, theirs) for ours, theirs in columns.items()}
        for ours, value in found.items():
            if value is not None:
                self._cells[ours], self._theirs[ours] = value, normal_name(columns[ours]).partition(".")[0]
                self.mapped.add(ours)

    def first(self, names: Iterable[str]) -> str | None:
        """The first of `names` that the row has. A column that the user mapped wins."""
        present = [name for name in names if self._cells.get(name) is not None]
        return next((name for name in present if name in self.mapped), present[0] if present else None)

    def get(self, *names: str) -> Any:
        name = self.first(names)
        if name is None:
            return None
        self.read.add(self._theirs[name])
        return self._cells[name]

    def is_bool(self, name: str) -> bool:
        return isinstance(self._cells[name], bool)

    def text(self, *names: str) -> str | None:
        return as_text(self.get(*names), self.first(names) or "")

    def nested(self, *names: str) -> list[Any]:
        """A list, which CSV files and ShareGPT's `tools` hold as JSON text."""
        name, value = self.first(names), self.get(*names)
        if isinstance(value, str):
            value = parsed(value, str(name)) if value.strip() else None
        if value is not None and not isinstance(value, list | tuple):
            raise RowError(f"{name} must be a list, not {kind_of(value)}")
        return list(value or [])


def as_text(value: Any, name: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
        return None
    if isinstance(value, Mapping | list | tuple | bytes):
        raise RowError(f"{name} must be text, not {kind_of(value)}")
    return str(value)


def parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is not valid JSON ({error})") from None


def _follow(cells: Mapping[str, Any], path: str) -> Any:
    """The cell called `path`, or else what a dotted path such as `instances.0.output` leads to."""
    if normal_name(path) in cells:
        return cells[normal_name(path)]
    column, *steps = path.split(".")
    value = cells.get(normal_name(column))
    for step in steps:
        if isinstance(value, list):
            value = value[int(step)] if step.isdigit() and int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value


def normal_name(key: Any) -> str:
    return str(key).strip().lower()


def kind_of(value: Any) -> str:
    return {"dict": "an object", "list": "a list", "str": "text"}.get(type(value).__name__, repr(value)[:40])
