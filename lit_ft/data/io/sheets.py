"""An Excel workbook as lines of text cells, each as the sheet shows it."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.io.text import MAX_ROW_CHARACTERS

_LINES_ABOVE_HEADER = 20


def sheet_lines(path: Path, is_header: Callable[[list[str]], int]) -> Iterator[tuple[int, list[str]]]:
    """Of the one sheet that has a known column, from its header on."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    try:
        with warnings.catch_warnings(), path.open("rb") as stream:
            for part in zipfile.ZipFile(stream).infolist():  # openpyxl would unpack its strings whole
                if part.file_size > max(MAX_ROW_CHARACTERS, 200 * part.compress_size):
                    raise UsageError(f"{path} unpacks to {part.file_size:,} bytes, far more than a sheet of its size.")
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and validation, which don't matter
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:

                def lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
                    sheet.reset_dimensions()  # some programs write wrong ones, and rows past them would be lost
                    return enumerate(([unescape(_shown(cell)) for cell in row] for row in sheet.rows), 1)

                tops = {sheet: list(itertools.islice(lines(sheet), _LINES_ABOVE_HEADER)) for sheet in book.worksheets}
                sheet, header = _find_table(path, tops, is_header)
                yield from itertools.islice(lines(sheet), header - 1, None)
    except UsageError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, IndexError, SyntaxError) as error:
        raise UsageError(f"{path} can't be read as a workbook: {first_line(error)}.") from None


def _find_table(
    path: Path, tops: dict[Any, list[tuple[int, list[str]]]], is_header: Callable[[list[str]], int]
) -> tuple[Any, int]:
    found = {
        sheet: max(top, key=lambda line: min(2, is_header(line[1])))[0]
        for sheet, top in tops.items()
        if any(is_header(cells) for _, cells in top)
    }
    if len(found) > 1:
        names = ", ".join(sheet.title for sheet in found)
        raise UsageError(f"{path} has data on several sheets ({names}). Save each in a file of its own.")
    filled = ((sheet, number) for sheet, top in tops.items() for number, cells in top if any(cells))
    return next(itertools.chain(found.items(), filled), (next(iter(tops)), 1))


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value).replace("\r\n", "\n")
    # 007 and 1.10 are the numbers 7 and 1.1 with a format.
    digits = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format or "")
    if digits is None:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    grouped, whole, decimals, percent = digits.groups("")
    width = len(whole) + len(decimals) + bool(decimals)
    return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
