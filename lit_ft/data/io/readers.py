"""Read a data file of any supported format as rows. Nothing here interprets columns or converts their types."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import count_known_columns
from lit_ft.data.io.arrow import arrow_rows, parquet_rows
from lit_ft.data.io.json_files import json_rows
from lit_ft.data.io.sheets import sheet_lines
from lit_ft.data.io.tables import csv_rows, table_rows
from lit_ft.data.io.text import MAX_ROW_CHARACTERS, READ_ERRORS, TextFile, row_too_long_error, uncompressed

MAX_NESTING = 64
_KIND_BY_SUFFIX = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
    ".txt": "text",
    ".md": "document",
}
_BYTES_PER_CHARACTER = 4  # in a row's size, this many bytes of an embedded image count as one character


class Row(NamedTuple):
    """One row of the user's data, with where it came from."""

    origin: str
    """The file, or the name of a set that came from Python."""
    number: int
    """From 1, as an editor shows it: the line in a text file, else the place in the array or table."""
    cells: Any
    """The row's contents, usually a mapping from column to value, or the `RowError` that kept them from being read."""
    folder: Path = Path()
    """What relative paths in the row start from."""
    size: int = 0
    """About how many characters the row has."""
    unlabelled: tuple[str, ...] = ()
    """The columns of class labels in which the row has -1, which stands for no label."""
    classes: Mapping[str, list[str]] = {}
    """For each column of class labels, what its numbers stand for."""


def file_kind(path: Path) -> str | None:
    """Return the format that a file's suffix stands for, such as `json` or `csv`, or None if it is not supported."""
    return _KIND_BY_SUFFIX.get(uncompressed(path).suffix.lower())


def read_file(path: Path, columns: Mapping[str, str], whole_files: bool = False) -> Iterator[Row]:
    """Yield the rows of a data file, in the format that its suffix names.

    Args:
        path: The file.
        columns: The user's `data.columns`, whose names help to recognise the header of a table.
        whole_files: Whether a text file is one document, rather than one for each line. Markdown always is.
    """
    kind = file_kind(path)
    if kind is None:
        raise UsageError(f"{path}: can't tell its format. The name must end in one of {', '.join(_KIND_BY_SUFFIX)}.")
    try:
        for number, cells in _numbered_cells(path, kind, columns, whole_files):
            yield make_row(str(path), number, cells, path.parent)
    except READ_ERRORS as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None


def _numbered_cells(
    path: Path, kind: str, columns: Mapping[str, str], whole_files: bool
) -> Iterator[tuple[int, object]]:
    """Return an iterator over the number and the contents of each row, from the reader for the format `kind`."""
    if kind == "parquet":
        return enumerate(parquet_rows(path), 1)
    if kind == "arrow":
        return enumerate(arrow_rows(path), 1)
    if kind == "xlsx":
        return table_rows(sheet_lines(path, partial(count_known_columns, columns=columns)), path)
    if kind == "csv":
        return csv_rows(TextFile(path), columns)
    if kind == "json":
        return json_rows(TextFile(path))
    return _text_rows(TextFile(path), is_one_document=whole_files or kind == "document")


def _text_rows(file: TextFile, is_one_document: bool) -> Iterator[tuple[int, object]]:
    """Yield a numbered `{"text": ...}` for the whole file, or else for each line that isn't blank."""
    if is_one_document:
        with file.open() as reader:
            text = reader.read(MAX_ROW_CHARACTERS + 1)
        file.check_text(text, 1)
        yield 1, {"text": text}
        return

    for line_number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield line_number, {"text": line.rstrip("\n")}


def make_row(origin: str, number: int, cells: object, folder: Path = Path()) -> Row:
    """Return `cells` as a `Row` with its size, after checking the limits that hold for rows of any source.

    A row that is too long raises a `UsageError`. One that is nested too deeply gets a `RowError` as its cells, because
    code that walks it recursively would run out of stack.
    """
    size = 0
    level = [cells]
    for _ in range(MAX_NESTING + 1):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, bytes):
                size += len(value) // _BYTES_PER_CHARACTER
            else:
                size += 1
                if isinstance(value, dict):
                    next_level.extend(value.values())
                elif isinstance(value, (list, tuple)):
                    next_level.extend(value)
        if size > MAX_ROW_CHARACTERS:
            raise row_too_long_error(origin, number)
        if not next_level:
            return Row(origin, number, cells, folder, size)
        level = next_level
    return Row(origin, number, RowError(f"nested more than {MAX_NESTING} levels deep"))
