"""Read the class labels that `datasets` gives a data set, or stores in a Parquet or Arrow file."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lit_ft.data.io.arrow import read_schema
from lit_ft.data.io.readers import Row, file_kind
from lit_ft.data.io.text import READ_ERRORS

ClassNames = dict[str, list[str]]
"""For each column of the type `ClassLabel`, or of lists of that, what its numbers from 0 stand for."""

_UNLABELLED = -1


def class_names(features: Mapping[str, object] | None) -> ClassNames:
    """Return the names of the classes in a data set's `features`, which a streaming data set may lack."""
    if not features:
        return {}
    from datasets import ClassLabel

    entries = {column: getattr(feature, "feature", feature) for column, feature in features.items()}  # of any list
    return {column: entry.names for column, entry in entries.items() if isinstance(entry, ClassLabel)}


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


def with_classes(row: Row, classes: ClassNames) -> Row:
    """Return the row with the names of its classes, and the columns noted in which -1 says that it has no label."""
    if not classes or not isinstance(row.cells, Mapping):
        return row
    unlabelled = tuple(column for column in classes if row.cells.get(column) == _UNLABELLED)
    return row._replace(unlabelled=unlabelled, classes=classes)
