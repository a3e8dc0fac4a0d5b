"""Finds the messages in cells that hold them as text, and puts them in the text's place.

A CSV file holds a list as JSON, or as Python prints it if pandas wrote the file. Anthropic's HH data holds a dialogue
as a transcript, in which `Human:` and `Assistant:` open the turns.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import TypeGuard

from lit_ft.data.encoding.column_names import ANSWER_COLUMNS, CHOSEN_COLUMNS, REJECTED_COLUMNS
from lit_ft.data.encoding.messages import is_dialogue, role_of
from lit_ft.data.encoding.values import Cells

_Turn = Mapping[str, object]

_STARTS_AS_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_STARTS_AS_TRANSCRIPT = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_ANSWER_CUE = "\n\nAssistant:"


def parse_message_cells(cells: Cells, prompt_column: str | None, reads_transcripts: bool) -> list[tuple[str, str]]:
    """Replace each text that holds messages by a list of turns, and return the notes for the user.

    Args:
        cells: The row's cells, which are changed in place.
        prompt_column: The column that holds the whole prompt, if one does.
        reads_transcripts: Whether transcripts count, as they do if there is a chat template to render them with.
    """
    pair_columns = [column for column in (cells.first(CHOSEN_COLUMNS), cells.first(REJECTED_COLUMNS)) if column]
    if reads_transcripts and _are_irregular_transcripts([cells.peek(column) for column in pair_columns]):
        return [("with transcripts as text", "its transcripts don't part at two replies, so they stay as they are")]

    answer_columns = list(pair_columns)
    if prompt_column and (answer_column := cells.first(ANSWER_COLUMNS)):
        answer_columns.append(answer_column)

    if prompt_column:
        _parse_prompt(cells, prompt_column, answer_columns, reads_transcripts, is_pair=bool(pair_columns))
    prompt = cells.peek(prompt_column) if prompt_column else None

    turns_by_column = {column: _turns_in(cells.peek(column), reads_transcripts) for column in answer_columns}
    first_turns = [turns_by_column[column][:1] for column in pair_columns]
    sides_start_alike = len(first_turns) == 2 and first_turns[0] == first_turns[1]
    for column, turns in turns_by_column.items():
        if turns and (_can_answer(turns, prompt) or (sides_start_alike and column in pair_columns)):
            cells.replace(column, turns)

    columns = [prompt_column, *answer_columns] if prompt_column else answer_columns
    return [
        ("with messages as text", f"{column} looks like a list of messages, and is no valid JSON")
        for column in columns
        if _is_damaged_list(cells.peek(column))
    ]


def _are_irregular_transcripts(sides: list[object]) -> bool:
    """Return whether a pair's sides are transcripts that part at a user's turn, or of which one ends in no reply.

    HH has a few such rows. As dialogues they would be refused, but as texts they are a pair.
    """
    transcripts = [_turns_of_transcript(side) for side in sides if isinstance(side, str)]
    if len(transcripts) < 2 or not all(transcripts):
        return False
    if any(not turns[-1]["content"] for turns in transcripts):
        return True
    parting_turns = next((turns for turns in zip(*transcripts, strict=False) if turns[0] != turns[1]), ())
    return any(role_of(turn) != "assistant" for turn in parting_turns)


def _parse_prompt(cells: Cells, column: str, answer_columns: list[str], reads_transcripts: bool, is_pair: bool) -> None:
    """Replace a prompt that is text by its turns, or by the request that OpenAI's pairs have as their `input`."""
    text = cells.peek(column)
    if not isinstance(text, str):
        return

    parsed = _parse(text)
    is_request = is_pair and column == "input" and isinstance(parsed, Mapping) and _are_turns(parsed.get("messages"))
    if is_request or _are_turns(parsed):
        cells.replace(column, parsed)
    elif reads_transcripts and text.rstrip().endswith(_ANSWER_CUE) and (turns := _turns_of_transcript(text)):
        cells.replace(column, turns[:-1])
        for answer_column in answer_columns:
            answer = cells.peek(answer_column)
            if isinstance(answer, str):
                cells.replace(answer_column, answer.lstrip())  # the space after `Assistant:`


def _turns_in(cell: object, reads_transcripts: bool) -> list[_Turn]:
    """Return the turns that an answer's text holds, or none if it is no such text."""
    if not isinstance(cell, str):
        return []
    parsed = _parse(cell)
    turns = parsed if isinstance(parsed, list) else [parsed]
    if _are_turns(turns):
        return turns
    return _turns_of_transcript(cell) if reads_transcripts else []


def _can_answer(turns: list[_Turn], prompt: object) -> bool:
    """Return whether turns are the dialogue that a prompt belongs to, and not one that it asks the model to write."""
    if role_of(turns[0]) == "assistant":
        return True
    if isinstance(prompt, str):
        request = prompt
    elif isinstance(prompt, list) and prompt and role_of(prompt[-1]) == "user":
        request = _text_of(prompt[-1])
    else:
        return True
    return request.strip() in (_text_of(turn).strip() for turn in turns if role_of(turn) == "user")


def _text_of(turn: _Turn) -> str:
    """Return a turn's content as text, to compare it with another's."""
    return str(turn.get("content") or turn.get("value") or turn.get("parts") or "")


def _are_turns(value: object) -> TypeGuard[list[_Turn]]:
    """Return whether a value is a list of turns, each with a role that a dialogue can have."""
    return isinstance(value, list) and is_dialogue(value) and all(map(role_of, value))


def _is_damaged_list(cell: object) -> bool:
    """Return whether a cell is a text that starts as a list of messages does, and can't be parsed."""
    return isinstance(cell, str) and bool(_STARTS_AS_MESSAGES.match(cell)) and _parse(cell) is None


def _parse(text: str) -> object:
    """Return the object, or the list of objects, that a text holds as JSON or as a Python literal, or else None."""
    if not _STARTS_AS_JSON.match(text):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _turns_of_transcript(text: str) -> list[_Turn]:
    """Return the turns of a text that starts with `Human:` and has an `Assistant:` turn, and none for other texts."""
    if not _STARTS_AS_TRANSCRIPT.match(text) or _ANSWER_CUE not in text:
        return []
    pieces = _SPEAKER.split(text)
    speakers = pieces[1::2]
    contents = pieces[2::2]
    return [{"role": speaker, "content": content.strip()} for speaker, content in zip(speakers, contents, strict=True)]
