"""The cells of a row that are stored beside its tokens, because the objective asks for them.

The objective is the loss, which names them in `Objective.columns` and finds them in `Encoded.columns`.
"""

import datetime
import decimal
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import normalize_name
from lit_ft.processing.images import LazyImage

_ALL_UNREAD = "*"
# These stand for a cell that holds images, whose bytes the cache has once already.
_ONE_IMAGE = {"lit_ft": "image"}
_ALL_IMAGES = {"lit_ft": "images"}


def kept_cells(cells: Mapping[str, object], wanted: Collection[str], read: Collection[str]) -> dict[str, object]:
    """Return the wanted cells of a row as JSON values, under the names that the row gives them.

    In `wanted`, `*` stands for every column that is not in `read`, the columns that became the row's tokens.
    """
    if not wanted:
        return {}

    wanted_names = {normalize_name(name) for name in wanted}
    kept = {}
    for column, value in cells.items():
        name = normalize_name(column)
        if name in wanted_names or (_ALL_UNREAD in wanted_names and name not in read):
            kept[str(column)] = _through_json(value, column)
    return kept


def all_cells(cells: Mapping[str, object], image_cell: object) -> dict[str, object]:
    """Return every cell of a row that has a form in JSON.

    `image_cell` is the one that has the row's images. Unless those are paths, a mark takes its place for `with_images`.
    """
    kept: dict[str, object] = {}
    for column, value in cells.items():
        entries = value if isinstance(value, list | tuple) else [value]
        if value is image_cell and not all(isinstance(entry, str | None) for entry in entries):
            kept[str(column)] = _ALL_IMAGES if entries is value else _ONE_IMAGE
        else:
            with suppress(RowError):
                kept[str(column)] = _through_json(value, column)
    return kept


def with_images(cells: Mapping[str, object], images: Sequence[LazyImage]) -> dict[str, object]:
    """Return a row's kept cells with its images, which are not decoded yet, in the place of their mark."""
    restored = dict(cells)
    for column, cell in cells.items():
        if cell == _ALL_IMAGES:
            restored[column] = list(images)
        elif cell == _ONE_IMAGE:
            restored[column] = images[0] if images else None
    return restored


def _through_json(value: object, column: str) -> object:
    """Return a cell as it would come back from the cache, so that streaming data gives the same values."""
    try:
        return json.loads(json.dumps(value, default=_json_form))
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError(f"model.objective asks for the column {column}, which can't be kept as JSON ({error})") from None


def _json_form(value: object) -> object:
    """Return an array as a list, and a date, time or decimal as text. Nothing else is converted."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__} value")
