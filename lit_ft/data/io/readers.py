"""Files to rows. Nothing here knows what the columns mean, and no cell is retyped."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import is_header
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.io.arrow import arrow_rows, parquet_rows
from lit_ft.data.io.sheets import sheet_lines
from lit_ft.data.io.text import (
    BLOCK,
    MAX_ROW_CHARACTERS,
    READ_ERRORS,
    TextFile,
    check_blank,
    too_long,
    uncompressed,
)

MAX_NESTING = 64
_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "xlsx",
    ".txt": "text",
    ".md": "document",
}


class Row(NamedTuple):
    origin: str
    """The file, or the name of a set that came from Python."""
    number: int
    """From 1, as an editor shows it: the line in a text file, else the place in the array or table."""
    cells: Any
    """A mapping, or the `RowError` that kept the row from being read."""
    folder: Path = Path()
    """What relative paths in the row start from."""
    size: int = 0
    """About how many characters it has."""


class Number(float):
    """A JSON number that remembers how it was written, so that an answer of 1.10 stays 1.10."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def file_kind(path: Path) -> str | None:
    return _KINDS.get(uncompressed(path).suffix.lower())


def read_file(path: Path, columns: Mapping[str, str], whole_files: bool = False) -> Iterator[Row]:
    kind = file_kind(path)
    if kind is None:
        raise UsageError(f"{path}: can't tell its format. The name must end in one of {', '.join(_KINDS)}.")
    rows: Iterator[tuple[int, Any]]
    try:
        if kind in ("parquet", "arrow"):
            rows = enumerate(parquet_rows(path) if kind == "parquet" else arrow_rows(path), 1)
        elif kind == "xlsx":
            rows = _table_rows(sheet_lines(path, partial(is_header, columns=columns)), path)
        elif kind == "csv":
            rows = _csv_rows(TextFile(path), columns)
        elif kind == "json":
            rows = _json_rows(TextFile(path))
        else:
            rows = _text_rows(TextFile(path), whole_files or kind == "document")
        for number, cells in rows:
            yield measured(str(path), number, cells, path.parent)
    except READ_ERRORS as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None


def measured(origin: str, number: int, cells: Any, folder: Path = Path()) -> Row:
    """A row within the limits, whatever its source. Code that walks a deeper one would run out of stack."""
    level, size = [cells], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(
            len(one) if isinstance(one, str) else len(one) // 4 if isinstance(one, bytes) else 1 for one in level
        )
        if size > MAX_ROW_CHARACTERS:
            raise too_long(origin, number)
        inner = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list | tuple)
        )
        if not (level := list(itertools.chain.from_iterable(inner))):
            return Row(origin, number, cells, folder, size)
    return Row(origin, number, RowError(f"nested more than {MAX_NESTING} levels deep"))


def _text_rows(file: TextFile, is_whole: bool) -> Iterator[tuple[int, Any]]:
    if is_whole:
        with file.open() as stream:
            yield 1, {"text": file.checked(stream.read(MAX_ROW_CHARACTERS + 1), 1)}
    else:
        lines = enumerate(file.lines(), 1)
        yield from ((number, {"text": line.rstrip("\n")}) for number, line in lines if line.strip())


_JSON = json.JSONDecoder(parse_float=Number)


def _json_rows(file: TextFile) -> Iterator[tuple[int, Any]]:
    """An array or one value a line, whichever the file holds, whatever its name says."""
    with file.open() as stream:
        start = stream.read(BLOCK).lstrip()
    lists_are_rows = False
    with suppress(ValueError, RecursionError):
        first = _JSON.raw_decode(start[1:].lstrip())[0] if start.startswith("[") else {}
        lists_are_rows = is_dialogue([first]) and not is_header(first, {}) - ("id" in first)
    if re.match(r"[\[{]\s*\n", start) or (start.startswith("[") and not (lists_are_rows and _is_line(start))):
        yield from enumerate(_json_values(file, lists_are_rows), 1)
        return
    for number, line in enumerate(file.lines(), 1):
        if not line.strip():
            continue
        try:
            yield number, _JSON.decode(line)
        except json.JSONDecodeError as error:
            yield number, RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
        except (RecursionError, ValueError) as error:
            yield number, RowError(f"not usable JSON ({first_line(error)})")


def _is_line(start: str) -> bool:
    return start.partition("\n")[0].rstrip().endswith("]")


def _json_values(file: TextFile, lists_are_rows: bool) -> Iterator[Any]:
    """The items of an array, or indented values one after another, without holding the file in memory."""
    gap, path = re.compile(r"[\s,]*"), file.path
    text, at, lines_before, row, in_array, read = "", 0, 0, 1, False, 0
    with file.open() as stream:
        while True:
            at = gap.match(text, at).end()  # type: ignore[union-attr]
            if text[at : at + 1] == ("]" if in_array else "[") and not lists_are_rows:
                in_array, at = not in_array, at + 1
                continue
            try:
                value, at = _JSON.raw_decode(text, at)
            except json.JSONDecodeError as error:
                # A value that a block's end has cut fails in its last token.
                is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if is_cut and read > MAX_ROW_CHARACTERS:
                    raise too_long(path, row) from None
                if more := stream.read(max(BLOCK, len(text) - at)) if is_cut else "":
                    lines_before += text.count("\n", 0, at)
                    text, at, read = text[at:] + more, 0, read + len(more)
                    continue
                if at == len(text) and not in_array:
                    return
                cause = "the file ends inside the array" if at == len(text) else error.msg.removesuffix(" at")
                line = lines_before + error.lineno
                raise UsageError(f"{path} row {row}: not valid JSON ({cause} at line {line}). Fix the file.") from None
            except (RecursionError, ValueError) as error:
                raise UsageError(f"{path} row {row}: not usable JSON ({first_line(error)}).") from None
            yield value
            row, read = row + 1, 0


def _csv_rows(file: TextFile, columns: Mapping[str, str]) -> Iterator[tuple[int, Any]]:
    path = file.path
    with ExitStack() as undo:
        undo.callback(csv.field_size_limit, csv.field_size_limit(MAX_ROW_CHARACTERS))
        lines = undo.enter_context(closing(file.lines(newline="")))  # type: ignore[type-var]
        top = list(itertools.islice(lines, 20))
        above, delimiter = _find_header(top, columns)
        # Only if the header shows that spaces are layout. Otherwise they are the start of a completion.
        spaced = bool(top) and top[above].count(delimiter) == top[above].count(f"{delimiter} ") > 0
        reader = csv.reader(
            itertools.chain(top[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
        )

        def numbered() -> Iterator[tuple[int, list[str]]]:
            number = above + 1
            try:
                for cells in reader:
                    yield number, [cell.replace("\r\n", "\n") for cell in cells]
                    number = above + reader.line_num + 1
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long(path, number) from None
                raise UsageError(f"{path} row {number}: broken quoting ({error}). Fix the file.") from None

        yield from _table_rows(numbered(), path)


def _find_header(lines: list[str], columns: Mapping[str, str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter that finds the most known columns in it."""
    best, most = (0, ","), (0, 0)
    for above, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])
            known = is_header(names, columns)
            if (known, len(names)) > most and (known or above == 0):
                best, most = (above, delimiter), (known, len(names))
        if most[0]:
            break
    return best


def _table_rows(lines: Iterator[tuple[int, list[str]]], path: Path) -> Iterator[tuple[int, Any]]:
    """Rows under the header that the first line holds."""
    number, header = next(lines, (1, []))
    names = [name.strip().lower() for name in header if name.strip()]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{path} row {number}: two columns are called {twice!r}. Rename one.")
    blank = 0
    for number, cells in lines:
        if not any(map(str.strip, cells)) or cells == header:
            check_blank(blank := blank + 1, path, number)
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield number, RowError(f"{len(cells)} cells under {len(header)} columns; is a quote missing around one?")
        else:
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
