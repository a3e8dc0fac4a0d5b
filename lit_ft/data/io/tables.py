"""Read tables with a header as rows: CSV and TSV files, and the lines of cells that a workbook gives."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import count_known_columns
from lit_ft.data.io.text import MAX_ROW_CHARACTERS, TextFile, check_blank_lines, row_too_long_error

TableLine = tuple[int, list[str]]
"""The number of a table's line, from 1, and its cells."""
HEADER_SEARCH_LINES = 20
"""How many lines at the top of a table may be its header. People put titles and notes above it."""
_DELIMITERS = ",;\t|"
_CODE_FENCE = re.compile(r"\s*(`{3,}|~{3,})\w*\s*")


def csv_rows(file: TextFile, columns: Mapping[str, str]) -> Iterator[tuple[int, object]]:
    """Yield the line number and the cells, by column name, of each row of a CSV or TSV file.

    `columns` is the user's `data.columns`, whose names help to recognise the header.
    """
    with closing(file.lines(newline="")) as lines:
        top_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        with _csv_field_size_limit(MAX_ROW_CHARACTERS):
            header_index, delimiter = _find_header(top_lines, columns)
        # A space after a delimiter is dropped only if the header has one after each. Otherwise it belongs to the cell,
        # as a completion's leading space does.
        header = top_lines[header_index] if top_lines else ""
        spaces_are_layout = header.count(delimiter) == header.count(f"{delimiter} ") > 0

        from_header_on = itertools.chain(top_lines[header_index:], lines)
        table_lines = _parse_csv(from_header_on, delimiter, spaces_are_layout, file.path, header_index)
        if any(_CODE_FENCE.fullmatch(line) for line in top_lines[:header_index]):
            yield from _fenced_rows(table_lines, file.path)
        else:
            yield from table_rows(table_lines, file.path)


def _fenced_rows(lines: Iterator[TableLine], path: Path) -> Iterator[tuple[int, object]]:
    """Yield the rows of a table that was pasted with its Markdown code fence. Text outside a fence is a bad row."""
    fence_lines = []

    def without_fences() -> Iterator[TableLine]:
        for number, cells in lines:
            if len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0]):
                fence_lines.append(number)
            else:
                yield number, cells

    for number, row in table_rows(without_fences(), path):
        is_outside = len(fence_lines) % 2 == 1  # the opening fence lies above the header
        yield number, RowError("follows the Markdown fence (```) that ends the table") if is_outside else row


@contextmanager
def _csv_field_size_limit(limit: int) -> Iterator[None]:
    """Set the longest cell that the `csv` module accepts, for the length of the block.

    The setting is global, so the block must not yield: another reader would undo it meanwhile.
    """
    previous_limit = csv.field_size_limit(limit)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _parse_csv(
    lines: Iterable[str], delimiter: str, skip_spaces: bool, path: Path, lines_above: int
) -> Iterator[TableLine]:
    """Yield the cells of each CSV record, with the number of the file's line on which the record starts.

    `lines_above` is how many of the file's lines come before `lines`. With `skip_spaces`, the spaces after a delimiter
    are dropped.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
    line_number = lines_above + 1
    try:
        while True:
            with _csv_field_size_limit(MAX_ROW_CHARACTERS):
                cells = next(reader, None)
            if cells is None:
                return
            yield line_number, [cell.replace("\r\n", "\n") for cell in cells]
            line_number = lines_above + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_long_error(path, line_number) from None
        raise UsageError(f"{path} row {line_number}: broken quoting ({error}). Fix the file.") from None


def _find_header(lines: list[str], columns: Mapping[str, str]) -> tuple[int, str]:
    """Return the index of the header among a file's first lines, and the delimiter.

    The header is the first line that names a known column, such as `prompt`, or else the first line. The delimiter is
    the one that splits it into the most known columns, and then into the most columns.
    """
    header_index = 0
    best_delimiter = ","
    best_counts = (0, 0)  # known columns, and all columns
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])
            num_known = count_known_columns(names, columns)
            counts = (num_known, len(names))
            if counts > best_counts and (num_known or index == 0):
                header_index = index
                best_delimiter = delimiter
                best_counts = counts
        if best_counts[0] > 0:
            break
    return header_index, best_delimiter


def table_rows(lines: Iterator[TableLine], path: Path) -> Iterator[tuple[int, object]]:
    """Yield the number and the cells, by column name, of each line after the first, which is the header.

    Blank lines, repeats of the header and columns without a name are left out. A line with more cells than the header
    gives a `RowError` in place of its cells.
    """
    header_number, header = next(lines, (1, []))
    names = [name.strip().lower() for name in header if name.strip()]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{path} row {header_number}: two columns are called {name!r}. Rename one.")

    num_blank = 0
    for number, cells in lines:
        if not any(map(str.strip, cells)) or cells == header:
            num_blank += 1
            check_blank_lines(num_blank, path, number)
        elif any(cell.strip() for cell in cells[len(header) :]):
            yield number, RowError(f"{len(cells)} cells under {len(header)} columns; is a quote missing around one?")
        else:
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
