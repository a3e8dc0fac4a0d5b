"""Text files, compressed or not, as lines."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import chardet
import pyarrow as pa

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_BLANK_LINES = 2**21  # a spreadsheet may end in a million
BLOCK = 2**20
READ_ERRORS = OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException
_SAMPLED_BLOCKS = 256  # of a compressed file, which may be thousands of times its size
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Windows-1252 decodes almost anything: also UTF-8 with a broken byte, and code pages whose letters come in runs.
_NOT_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\x80-\xff]{4}")


def uncompressed(path: Path) -> Path:
    """The name without its suffix of compression."""
    return path.with_suffix("") if path.suffix.lower() in _OPENERS else path


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._bytes() as stream:
            most = _SAMPLED_BLOCKS if uncompressed(path) != path else 4 * _SAMPLED_BLOCKS
            blocks = itertools.islice(iter(partial(stream.read, BLOCK), b""), most)
            sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
        found = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8", max_bytes=BLOCK)
        self._encoding = found["encoding"] or "utf-8"
        if self._encoding == "Windows-1252" and _NOT_WESTERN.search(sample):
            self._encoding = "utf-8"
        if self._encoding == "Windows-1252":
            log.warning(f"{path} is not UTF-8, so it is read as Windows-1252.")

    def _bytes(self) -> IO[bytes]:
        return _OPENERS.get(self.path.suffix.lower(), partial(open, mode="rb"))(self.path)

    def open(self, newline: str | None = None) -> TextIO:
        return io.TextIOWrapper(self._bytes(), self._encoding, "surrogateescape", newline)  # a bad row is then named

    def lines(self, newline: str | None = None) -> Iterator[str]:
        blank = 0
        with self.open(newline) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if not line.strip(" \t\r\n,;|"):
                    check_blank(blank := blank + 1 + len(line) // 256, self.path, number)
                yield self.checked(line, number)

    def checked(self, text: str, number: int) -> str:
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_long(self.path, number)
        if not text.isascii() and re.search("[\udc80-\udcff]", text):
            raise UsageError(f"{self.path} row {number}: not valid UTF-8. Save the file as UTF-8.")
        return text


def too_long(origin: object, number: object) -> UsageError:
    return UsageError(f"{origin} row {number}: longer than {MAX_ROW_CHARACTERS:,} characters. Split it.")


def check_blank(blank: int, path: Path, number: int) -> None:
    """Blank lines between rows are usual, so each row allows some more."""
    if blank > MAX_BLANK_LINES + 10 * max(0, number - blank):
        raise UsageError(f"{path} row {number}: more than {MAX_BLANK_LINES:,} blank lines. Remove them.")
