"""Read text files, compressed or not, line by line and within limits on size."""

import bz2
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import charset_normalizer
import pyarrow as pa

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_BLANK_LINES = 2**21
"""The limit is high because a spreadsheet may be saved with all its empty rows, of which Excel has 2**20."""
BLOCK_SIZE = 2**20
"""How many bytes or characters are read from a file at once."""
READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException)
"""What reading a missing, damaged or truncated file may raise."""

_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
}
_UNICODE = ["utf_8", "utf_16", "utf_32"]
_UNMARKED_UTF_16 = ["utf_16_le", "utf_16_be"]
_ANY_TEXT = 1000.0  # data may look like anything, so no encoding is ruled out for how messy its text is
_STRAY_NUL_SHARE = 0.003  # of the bytes; in UTF-16, spaces and line ends alone make more
_LOOK_AHEAD = 4096  # so that a letter at a block's very end is judged with what follows it
_MAX_SEARCHED_BLOCKS = 1024
_MAX_SEARCHED_COMPRESSED_BLOCKS = 256  # a compressed file may unpack to thousands of times its size
_BLANK_CHARACTERS = " \t\r\n,;|"  # an empty row of a spreadsheet is saved as its delimiters
_CHARACTERS_PER_BLANK_LINE = 256  # a longer blank line counts as several
_BLANK_LINES_PER_ROW = 10


def uncompressed(path: Path) -> Path:
    """Return `path` without its compression suffix, such as `.gz`, if it has one."""
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


class TextFile:
    """A text file in UTF-8, UTF-16, UTF-32 or Windows-1252, perhaps compressed, which can be read more than once.

    charset-normalizer decides the encoding. Almost any bytes are valid Windows-1252, so that can't be told from another
    code page, and a warning shows how the words of such a file come out.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        block = self._read_first_non_ascii_block()
        sample = _sample_of(block)
        # Almost any bytes are valid UTF-16. Without a byte order mark, only the NULs of its ASCII speak for it.
        may_be_utf_16 = block.count(0) > _STRAY_NUL_SHARE * len(block)
        candidates = [*_UNICODE, *_UNMARKED_UTF_16] if may_be_utf_16 else _UNICODE
        detected = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=_ANY_TEXT).best()
        self._encoding = "cp1252" if detected is None else detected.encoding.replace("utf_8", "utf_8_sig")
        if detected is None:
            words = _non_ascii_words(sample.decode(self._encoding, errors="replace"))
            log.warning(
                f"{path} is not UTF-8, so it is read as Windows-1252, with words such as {words}. "
                "If those look wrong, the file is damaged or has another encoding. Save it as UTF-8."
            )

    def _read_first_non_ascii_block(self) -> bytes:
        """Return the first block with a NUL or a byte outside ASCII, and a little of what follows it.

        Earlier blocks say nothing about the encoding. If there is no such block, the result is empty.
        """
        is_compressed = uncompressed(self.path) != self.path
        max_blocks = _MAX_SEARCHED_COMPRESSED_BLOCKS if is_compressed else _MAX_SEARCHED_BLOCKS
        with self._open_bytes() as file:
            for block in itertools.islice(iter(partial(file.read, BLOCK_SIZE), b""), max_blocks):
                if b"\0" in block or not block.isascii():
                    return block + file.read(_LOOK_AHEAD)
        return b""

    def _open_bytes(self) -> IO[bytes]:
        """Open the file for reading its bytes, decompressed if its suffix asks for that."""
        decompressor = _DECOMPRESSORS.get(self.path.suffix.lower())
        return decompressor(self.path) if decompressor else self.path.open("rb")

    def open(self, newline: str | None = None) -> TextIO:
        """Open the file as text. Bytes that don't decode become lone surrogates, which `check_text` reports by row."""
        return io.TextIOWrapper(self._open_bytes(), self._encoding, errors="surrogateescape", newline=newline)

    def lines(self, newline: str | None = None) -> Generator[str, None, None]:
        """Yield each line with its line end, and raise a `UsageError` at one that is too long or doesn't decode."""
        num_blank = 0
        with self.open(newline) as file:
            read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
            for line_number, line in enumerate(iter(read_line, ""), 1):
                if not line.strip(_BLANK_CHARACTERS):
                    num_blank += 1 + len(line) // _CHARACTERS_PER_BLANK_LINE
                    check_blank_lines(num_blank, self.path, line_number)
                self.check_text(line, line_number)
                yield line

    def check_text(self, text: str, row_number: int) -> None:
        """Raise a `UsageError` if a row's text from `open` is too long, or has bytes that didn't decode."""
        if len(text) > MAX_ROW_CHARACTERS:
            raise row_too_long_error(self.path, row_number)
        if text.isascii():
            return
        try:
            text.encode()  # fails at a lone surrogate
        except UnicodeEncodeError:
            raise UsageError(f"{self.path} row {row_number}: not valid UTF-8. Save the file as UTF-8.") from None


def _sample_of(block: bytes) -> bytes:
    """Return the bytes that the encoding is judged by: those up to the end of the first line that isn't ASCII.

    Later lines are left out, because one damaged byte in them would make UTF-8 look like Windows-1252, when it should
    be reported with its row.
    """
    file_may_go_on = len(block) == BLOCK_SIZE + _LOOK_AHEAD
    if file_may_go_on:
        block = _through_whole_character(block)
    if b"\0" in block:  # as in UTF-16, whose bytes can't be cut into lines before they are decoded
        return block

    lines = []
    for line in block.splitlines(keepends=True):
        lines.append(line)
        if not line.isascii():
            break
    return b"".join(lines)


def _through_whole_character(block: bytes) -> bytes:
    """Cut a block where a character surely ends, because half a character would rule out the right encoding."""
    # In UTF-8, UTF-16 and UTF-32 alike, two ASCII bytes that end at a multiple of four end a character.
    ends = (end for end in range(len(block), 0, -4) if block[end - 2 : end].isascii())
    return block[: next(ends, 0)]


def _non_ascii_words(text: str, max_words: int = 3, max_characters: int = 60) -> str:
    """Return the first few words of `text` that have a character outside ASCII, quoted for a message."""
    words = (word for word in text.split() if not word.isascii())
    return ", ".join(repr(word[:max_characters]) for word in itertools.islice(words, max_words))


def row_too_long_error(origin: str | Path, row_number: int | str) -> UsageError:
    """Return the error for a row, of the file or set `origin`, that has more than `MAX_ROW_CHARACTERS`."""
    return UsageError(f"{origin} row {row_number}: longer than {MAX_ROW_CHARACTERS:,} characters. Split it.")


def check_blank_lines(num_blank: int, path: Path, line_number: int) -> None:
    """Raise a `UsageError` if `num_blank` blank lines among a file's first `line_number` are too many.

    A small compressed file can unpack to blank lines almost without end. But blank lines between rows are usual, so
    each line that isn't blank allows some more.
    """
    num_filled = max(0, line_number - num_blank)
    if num_blank > MAX_BLANK_LINES + _BLANK_LINES_PER_ROW * num_filled:
        raise UsageError(f"{path} row {line_number}: more than {MAX_BLANK_LINES:,} blank lines. Remove them.")
