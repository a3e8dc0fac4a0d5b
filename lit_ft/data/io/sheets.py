"""Read an Excel workbook as lines of text cells, each as the sheet shows it."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any, TypeAlias

from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.io.tables import HEADER_SEARCH_LINES, TableLine
from lit_ft.data.io.text import MAX_ROW_CHARACTERS

_Sheet: TypeAlias = Any
"""A read-only worksheet, whose class openpyxl keeps in a private module."""
_ColumnCounter = Callable[[list[str]], int]
"""A function that counts how many of a line's cells are the names of known columns."""

_MAX_COMPRESSION_RATIO = 200
_SURE_HEADER_COLUMNS = 2  # a title may be a known column's name by chance, but a line with two is the header
_SIMPLE_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")  # such as 000, 0.00, #,##0 and 0.0%


def sheet_lines(path: Path, count_known_columns: _ColumnCounter) -> Iterator[TableLine]:
    """Yield the numbered lines of the sheet that holds the data, from its header on.

    The sheet and its header are recognised by known column names, such as `prompt`, which `count_known_columns` counts.
    """
    import openpyxl

    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            _check_unpacked_size(file, path)
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and validation, which don't matter
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                top_lines = {
                    sheet: list(itertools.islice(_read_sheet(sheet), HEADER_SEARCH_LINES))
                    for sheet in workbook.worksheets
                }
                sheet, header_number = _find_table(path, top_lines, count_known_columns)
                yield from itertools.islice(_read_sheet(sheet), header_number - 1, None)
    except UsageError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, IndexError, SyntaxError) as error:
        raise UsageError(f"{path} can't be read as a workbook: {first_line(error)}.") from None


def _check_unpacked_size(file: IO[bytes], path: Path) -> None:
    """Refuse a workbook that unpacks to far more than its size, since openpyxl would load all its strings at once."""
    for member in zipfile.ZipFile(file).infolist():
        if member.file_size > max(MAX_ROW_CHARACTERS, _MAX_COMPRESSION_RATIO * member.compress_size):
            raise UsageError(f"{path} unpacks to {member.file_size:,} bytes, far more than a sheet of its size.")


def _read_sheet(sheet: _Sheet) -> Iterator[TableLine]:
    """Yield the number and the cells' texts of each line of a worksheet."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs write wrong ones, and rows past them would be lost
    for number, cells in enumerate(sheet.rows, 1):
        yield number, [unescape(_displayed_text(cell)) for cell in cells]


def _find_table(
    path: Path, top_lines: dict[_Sheet, list[TableLine]], count_known_columns: _ColumnCounter
) -> tuple[_Sheet, int]:
    """Return the sheet that holds the data and the number of its header line, from each sheet's first lines.

    If no sheet names a known column, the header is the workbook's first line that isn't empty.
    """

    def header_score(line: TableLine) -> int:
        _, cells = line
        return min(_SURE_HEADER_COLUMNS, count_known_columns(cells))

    headers = []
    for sheet, lines in top_lines.items():
        if any(map(header_score, lines)):
            header_number, _ = max(lines, key=header_score)
            headers.append((sheet, header_number))
    if len(headers) > 1:
        titles = ", ".join(sheet.title for sheet, _ in headers)
        raise UsageError(f"{path} has data on several sheets ({titles}). Save each in a file of its own.")
    if headers:
        return headers[0]

    for sheet, lines in top_lines.items():
        for number, cells in lines:
            if any(cells):
                return sheet, number
    return next(iter(top_lines)), 1


def _displayed_text(cell: Any) -> str:
    """Return the value of an openpyxl cell as text, close to how Excel shows it."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format or "")
    return str(value).replace("\r\n", "\n")


def _format_number(value: float, number_format: str) -> str:
    """Return a number as Excel shows it with a simple number format, or plainly with any other.

    A workbook stores 007 and 1.10 as the numbers 7 and 1.1 with a format, which openpyxl doesn't apply.
    """
    match = _SIMPLE_NUMBER_FORMAT.fullmatch(number_format)
    if match is None:
        return f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits

    thousands_prefix, integer_zeros, decimal_zeros, percent_sign = match.groups("")
    if percent_sign:
        value *= 100
    width = len(integer_zeros)
    if decimal_zeros:
        width += len(".") + len(decimal_zeros)
    separator = "," if thousands_prefix else ""
    return f"{value:0{width}{separator}.{len(decimal_zeros)}f}{percent_sign}"
