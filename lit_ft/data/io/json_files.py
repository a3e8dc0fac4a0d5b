"""Read JSON files as rows: one value on each line, an array, or indented values one after another."""

import json
import re
from collections.abc import Iterator
from typing import Self

from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import count_known_columns
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.encoding.values import VerbatimDict, VerbatimList
from lit_ft.data.io.text import BLOCK_SIZE, MAX_ROW_CHARACTERS, TextFile, row_too_long_error


class VerbatimFloat(float):
    """A JSON number whose `str` is the text that it was written as, so that an answer of 1.10 stays 1.10."""

    text: str

    def __new__(cls, text: str) -> Self:
        """Parse `text` as a float, and keep the text."""
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(parse_float=VerbatimFloat)
_SEPARATORS = re.compile(r"[\s,]*")
_MAX_CUT_TOKEN_LENGTH = 16  # in characters: more than a JSON literal, exponent or escape takes


def json_rows(file: TextFile) -> Iterator[tuple[int, object]]:
    """Yield the number and the value of each row, in whichever layout the file has, whatever its suffix says."""
    with file.open() as reader:
        start = reader.read(BLOCK_SIZE).lstrip()
    lists_are_rows = _starts_with_list_of_turns(start)

    is_indented = re.match(r"[\[{]\s*\n", start) is not None
    first_line_ends_list = start.partition("\n")[0].rstrip().endswith("]")
    has_dialogue_per_line = lists_are_rows and first_line_ends_list
    if is_indented or (start.startswith("[") and not has_dialogue_per_line):
        yield from enumerate(_read_values(file, lists_are_rows), 1)
    else:
        yield from _read_lines(file)


def decode_cell(text: str) -> object:
    """Return the value of a cell that is declared to hold JSON, or its text if that doesn't parse, as `007` doesn't.

    An object or a list keeps its text too, for a model that is to be trained to write it.
    """
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, dict | list):
        value = VerbatimDict(value) if isinstance(value, dict) else VerbatimList(value)
        value.text = text
    return value


def _starts_with_list_of_turns(start: str) -> bool:
    """Return whether a file whose text begins with `start` opens with one dialogue, rather than an array of rows."""
    if not start.startswith("["):
        return False
    try:
        first_element, _ = _DECODER.raw_decode(start[1:].lstrip())
    except (ValueError, RecursionError):
        return False
    if not is_dialogue([first_element]):
        return False

    # A turn may have an id, but any other known column makes it a row.
    num_known_columns = count_known_columns(first_element, {})
    if "id" in first_element:
        num_known_columns -= 1
    return num_known_columns == 0


def _read_lines(file: TextFile) -> Iterator[tuple[int, object]]:
    """Yield the line number and the JSON value of each line that isn't blank, or a `RowError` if it doesn't parse."""
    for line_number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield line_number, decode_line(line)


def decode_line(line: str) -> object:
    """Return the value on one line of a JSON Lines file, or a `RowError` if it doesn't parse."""
    if line.startswith("```"):
        return RowError("a Markdown fence (```), which is not JSON")
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        return RowError(f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")
    except (RecursionError, ValueError) as error:
        return RowError(f"not usable JSON ({first_line(error)})")


def _read_values(file: TextFile, lists_are_rows: bool) -> Iterator[object]:
    """Yield the elements of a top-level array, or top-level values one after another, reading a block at a time.

    With `lists_are_rows`, a top-level list is yielded whole, as a dialogue. A syntax error raises a `UsageError`,
    because nothing shows where the next row would start.
    """
    buffer = ""
    position = 0  # in `buffer`, of the first character that has not been parsed
    lines_before_buffer = 0
    row_number = 1
    characters_read_for_row = 0
    in_array = False

    with file.open() as reader:
        while True:
            position = _SEPARATORS.match(buffer, position).end()  # type: ignore[union-attr]
            array_bracket = "]" if in_array else "["
            if not lists_are_rows and buffer.startswith(array_bracket, position):
                in_array = not in_array
                position += 1
                continue

            try:
                value, end = _DECODER.raw_decode(buffer, position)
            except json.JSONDecodeError as error:
                if _may_be_cut_off(error):
                    if characters_read_for_row > MAX_ROW_CHARACTERS:
                        raise row_too_long_error(file.path, row_number) from None
                    # The unparsed text at least doubles, so that a long value is parsed only a few times.
                    if more := reader.read(max(BLOCK_SIZE, len(buffer) - position)):
                        lines_before_buffer += buffer.count("\n", 0, position)
                        buffer = buffer[position:] + more
                        position = 0
                        characters_read_for_row += len(more)
                        continue

                is_at_end = position == len(buffer)
                if is_at_end and not in_array:
                    return
                cause = "the file ends inside the array" if is_at_end else error.msg.removesuffix(" at")
                line_number = lines_before_buffer + error.lineno
                raise UsageError(
                    f"{file.path} row {row_number}: not valid JSON ({cause} at line {line_number}). Fix the file."
                ) from None
            except (RecursionError, ValueError) as error:
                raise UsageError(f"{file.path} row {row_number}: not usable JSON ({first_line(error)}).") from None

            file.check_text(buffer[position:end], row_number)
            position = end
            yield value
            row_number += 1
            characters_read_for_row = 0


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    """Return whether reading on could mend the error: it lies in an open string, or at the very end of the buffer."""
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos < _MAX_CUT_TOKEN_LENGTH
