"""Files to rows. Nothing here knows what the columns mean, and no cell is retyped."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import chardet
import pyarrow as pa

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import is_header
from lit_ft.data.io.sheets import sheet_lines

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_NESTING = 64
_BLOCK = 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Windows-1252 decodes almost anything: also UTF-8 with a broken byte, and code pages whose letters come in runs.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")
_KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".txt": "text",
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
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, columns: Mapping[str, str]) -> Iterator[Row]:
    kind = file_kind(path)
    if kind is None:
        raise UsageError(f"{path}: can't tell its format. The name must end in one of {', '.join(_KINDS)}.")
    try:
        if kind == "parquet":
            rows = _parquet_rows(path)
        elif kind == "xlsx":
            rows = _table_rows(sheet_lines(path, partial(is_header, columns=columns)), path)
        elif kind == "csv":
            rows = _csv_rows(path, columns)
        else:
            rows = _json_rows(path) if kind == "json" else _text_rows(path)
        for number, cells in rows:
            yield Row(str(path), number, within_depth(cells), path.parent)
    except (OSError, EOFError, UnicodeError, zlib.error, pa.ArrowException) as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None


def within_depth(cells: Any) -> Any:
    """The row, or the error that stands for it. Code that walks a deeper one would run out of stack."""
    level = [cells]
    for _ in range(MAX_NESTING + 1):
        inner = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list | tuple)
        )
        if not (level := list(itertools.chain.from_iterable(inner))):
            return cells
    return RowError(f"nested more than {MAX_NESTING} levels deep")


def without_nulls(value: Any) -> Any:
    """Arrow gives every row the fields of all rows. Left in, the nulls would reach the prompt in tool definitions."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def open_text(path: Path, newline: str | None = None) -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as stream:
        blocks = iter(partial(stream.read, _BLOCK), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", max_bytes=_BLOCK)
    encoding = found["encoding"] or "utf-8"
    if encoding == "Windows-1252" and _NOT_WESTERN.search(sample):
        encoding = "utf-8"
    if encoding == "Windows-1252":
        log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")
    return opener(path, "rt", encoding=encoding, errors="surrogateescape", newline=newline)  # a bad row is then named


def _lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{path} row {number}: longer than {MAX_ROW_CHARACTERS:,} characters. Split it.")
        if not line.isascii() and re.search("[\udc80-\udcff]", line):
            raise UsageError(f"{path} row {number}: not valid UTF-8. Save the file as UTF-8.")
        yield line


def _text_rows(path: Path) -> Iterator[tuple[int, Any]]:
    with open_text(path) as stream:
        for number, line in enumerate(_lines(stream, path), 1):
            if line.strip():
                yield number, {"text": line.rstrip("\n")}


_JSON = json.JSONDecoder(parse_float=Number)


def _json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """An array or one object a line, whichever the file holds, whatever its name says."""
    with open_text(path) as stream:
        start = stream.read(_BLOCK).lstrip()
        stream.seek(0)
        if start.startswith("[") or re.match(r"\{\s*\n", start):
            yield from enumerate(_json_values(stream, path), 1)
            return
        for number, line in enumerate(_lines(stream, path), 1):
            if not line.strip():
                continue
            try:
                yield number, _JSON.decode(line)
            except json.JSONDecodeError as error:
                yield number, RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
            except (RecursionError, ValueError) as error:
                yield number, RowError(f"not usable JSON ({first_line(error)})")


def _json_values(stream: TextIO, path: Path) -> Iterator[Any]:
    """The items of an array, or indented objects one after another, without holding the file in memory."""
    gap = re.compile(r"[\s,]*")
    text, at, lines_before, row, in_array = "", 0, 0, 1, False
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, at = _JSON.raw_decode(text, at)
        except json.JSONDecodeError as error:
            more = stream.read(max(_BLOCK, len(text) - at)) if len(text) - at <= MAX_ROW_CHARACTERS else ""
            if more:
                text, at, lines_before = text[at:] + more, 0, lines_before + text.count("\n", 0, at)
                continue
            if at == len(text) and not in_array:
                return
            cause = "the file ends inside the array" if at == len(text) else error.msg.removesuffix(" at")
            line = lines_before + error.lineno
            raise UsageError(f"{path} row {row}: not valid JSON ({cause} at line {line}). Fix the file.") from None
        except (RecursionError, ValueError) as error:
            raise UsageError(f"{path} row {row}: not usable JSON ({first_line(error)}).") from None
        yield value
        row += 1


def _csv_rows(path: Path, columns: Mapping[str, str]) -> Iterator[tuple[int, Any]]:
    with open_text(path, newline="") as stream, ExitStack() as undo:
        undo.callback(csv.field_size_limit, csv.field_size_limit(MAX_ROW_CHARACTERS))
        top = list(itertools.islice(_lines(stream, path), 20))
        above, delimiter = _find_header(top, columns)
        # Only if the header shows that spaces are layout. Otherwise they are the start of a completion.
        spaced = bool(top) and top[above].count(delimiter) == top[above].count(f"{delimiter} ") > 0
        stream.seek(0)
        reader = csv.reader(
            itertools.islice(_lines(stream, path), above, None),
            delimiter=delimiter,
            skipinitialspace=spaced,
            strict=True,
        )

        def numbered() -> Iterator[tuple[int, list[str]]]:
            number = above + 1
            try:
                for cells in reader:
                    yield number, [cell.replace("\r\n", "\n") for cell in cells]
                    number = above + reader.line_num + 1
            except csv.Error as error:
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
    for number, cells in lines:
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield number, RowError(f"{len(cells)} cells under {len(header)} columns; is a quote missing around one?")
        else:
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def _parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet as parquet

    batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
    return enumerate((without_nulls(cells) for batch in batches for cells in batch.to_pylist()), 1)
