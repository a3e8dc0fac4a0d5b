"""Honour the types of columns that `datasets` gives a data set, and undo those that it guesses for a CSV file."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lit_ft.data.io.arrow import read_schema
from lit_ft.data.io.json_files import VerbatimFloat
from lit_ft.data.io.readers import Row, file_kind
from lit_ft.data.io.text import READ_ERRORS

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

ClassNames = dict[str, list[str]]
"""For each column of the type `ClassLabel`, what its numbers from 0 stand for."""

_UNLABELLED = -1
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


def class_names(features: Mapping[str, object] | None) -> ClassNames:
    """Return the names of the classes in a data set's `features`, which a streaming data set may lack."""
    if not features:
        return {}
    from datasets import ClassLabel

    return {column: feature.names for column, feature in features.items() if isinstance(feature, ClassLabel)}


def class_names_of_file(path: Path) -> ClassNames:
    """Return the names of the classes that `datasets` has stored in a Parquet or Arrow file."""
    kind = file_kind(path)
    if kind not in ("parquet", "arrow"):
        return {}
    with suppress(*READ_ERRORS, ValueError):  # a damaged file is reported when its rows are read
        schema = read_schema(path, is_parquet=kind == "parquet")
        if b"ClassLabel" in (schema.metadata or {}).get(b"huggingface", b""):
            from datasets import Features

            return class_names(Features.from_arrow_schema(schema))
    return {}


def mark_unlabelled(row: Row, classes: ClassNames) -> Row:
    """Return the row with those of its class columns noted in which -1 says that it has no label."""
    if not classes or not isinstance(row.cells, Mapping):
        return row
    return row._replace(unlabelled=tuple(column for column in classes if row.cells.get(column) == _UNLABELLED))


def guessed_csv_columns(dataset: "Dataset | IterableDataset") -> dict[str, bool]:
    """Return the columns that pandas may have changed in reading a CSV file, each with whether it saw numbers there.

    It takes `007` for 7, `1.10` for 1.1 and `NA` for an empty cell. The result is empty for other formats.
    """
    if dataset.info.builder_name != "csv":
        return {}
    features = dataset.features or {}
    flags = [column for column, feature in features.items() if getattr(feature, "dtype", None) == "bool"]
    kept_columns = {*class_names(features), *flags}
    first_row: Mapping[str, object] = next(iter(dataset), {})
    return {
        column: type(value) in (int, float)
        for column, value in first_row.items()
        if column not in kept_columns and type(value) in (str, int, float, type(None))
    }


def restore_numbers(cells: Mapping[str, object], number_columns: Collection[str]) -> dict[str, object]:
    """Return the cells of a CSV row that was read as text, without empty ones, and with the numbers of some columns.

    A text becomes a number only if that is printed as the same text, so `007` stays a text.
    """
    restored = {column: cell for column, cell in cells.items() if cell != ""}
    for column in number_columns:
        cell = restored.get(column)
        if isinstance(cell, str) and (number := _JSON_NUMBER.fullmatch(cell)):
            restored[column] = VerbatimFloat(cell) if number["fraction"] else int(cell)
    return restored
