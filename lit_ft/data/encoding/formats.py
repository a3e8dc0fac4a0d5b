"""Rows to examples. A format is one function, listed in `FORMATS` under the columns that announce it."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lit_ft.data.encoding.example import Example, RowError
from lit_ft.processing.chat import Message
from lit_ft.processing.images import MARKER

_PROMPTS = ("prompt", "question", "input")
_ANSWERS = ("completion", "answer", "output", "response")
_PAIR = ("chosen", "rejected")
_IMAGE_PARTS = ("image", "image_url")
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}


class Cells:
    """A row's cells under our names, whatever their letter case. It notes which of the user's columns were read."""

    def __init__(self, row: Mapping[Any, Any], columns: Mapping[str, str]) -> None:
        self._cells = {_name(key): value for key, value in row.items()}
        self._theirs = {name: name for name in self._cells}
        self.mapped: set[str] = set()
        self.read: set[str] = set()
        found = {ours: _follow(self._cells, theirs) for ours, theirs in columns.items()}
        for ours, value in found.items():
            if value is not None:
                self._cells[ours], self._theirs[ours] = value, _name(columns[ours]).partition(".")[0]
                self.mapped.add(ours)

    def first(self, names: Iterable[str]) -> str | None:
        """The first of `names` that the row has. A column that the user mapped wins."""
        present = [name for name in names if self._cells.get(name) is not None]
        return next((name for name in present if name in self.mapped), present[0] if present else None)

    def get(self, *names: str) -> Any:
        name = self.first(names)
        if name is None:
            return None
        self.read.add(self._theirs[name])
        return self._cells[name]

    def text(self, *names: str) -> str | None:
        return _text(self.get(*names), self.first(names) or "")

    def nested(self, *names: str) -> list[Any]:
        """A list, which CSV files and ShareGPT's `tools` hold as JSON text."""
        name, value = self.first(names), self.get(*names)
        if isinstance(value, str):
            value = _parse(value, str(name)) if value.strip() else None
        if value is not None and not isinstance(value, list | tuple):
            raise RowError(f"{name} must be a list, not {_kind(value)}")
        return list(value or [])


def dialogue(cells: Cells) -> Example:
    """OpenAI's `messages` and ShareGPT's `conversations`."""
    images: list[Any] = []
    return Example(messages=_messages(cells.nested("messages", "conversations"), images), images=images)


def alpaca(cells: Cells) -> Example:
    messages = []
    for turn in cells.nested("history"):
        if not isinstance(turn, list | tuple) or len(turn) != 2:
            raise RowError("history must be a list of [instruction, reply] pairs")
        messages += _exchange(_text(turn[0], "history"), _text(turn[1], "history"))
    request = "\n".join(part for part in (cells.text("instruction"), cells.text("input")) if part)
    return Example(messages=messages + _exchange(request, cells.text(*_ANSWERS)))


def completion(cells: Cells) -> Example:
    prompt, answer = cells.get(*_PROMPTS), cells.get(*_ANSWERS)
    if not isinstance(prompt, list):
        return Example(messages=_exchange(cells.text(*_PROMPTS), cells.text(*_ANSWERS)), is_completion=True)
    images: list[Any] = []
    context = [{**message, "weight": 0} for message in _messages(prompt, images)]
    replies = _messages(answer, images) if isinstance(answer, list) else _exchange(None, cells.text(*_ANSWERS))
    return Example(messages=context + replies, images=images)


def preference(cells: Cells) -> Example:
    """A prompt with a `chosen` and a `rejected` answer, each as text or messages."""
    prompt, images = cells.get(*_PROMPTS), list[Any]()
    context = _messages(prompt, images) if isinstance(prompt, list) else _exchange(cells.text(*_PROMPTS), None)
    answers = [
        (
            role,
            _messages(given, images)
            if isinstance(given := cells.get(role), list)
            else _exchange(None, cells.text(role)),
        )
        for role in _PAIR
    ]
    messages = [{**message, "weight": 0} for message in context]
    return Example(messages=messages, images=images, is_completion=isinstance(prompt, str), answers=answers)


def plain_text(cells: Cells) -> Example:
    return Example(text=cells.text("text"))


FORMATS: dict[str, Callable[[Cells], Example]] = {
    "messages": dialogue,
    "conversations": dialogue,
    "instruction": alpaca,
    **dict.fromkeys(_PROMPTS, completion),
    "text": plain_text,
}
COLUMNS = (*FORMATS, *_ANSWERS, *_PAIR, "id", "system", "history", "tools", "image", "images")


def to_example(cells: Cells, wanted: str = "examples") -> Example | None:
    """The row as an example, or None if no format fits its columns. A row may hold more than the `wanted` kind."""
    # A mapped `input` is Alpaca's if there is an instruction beside it.
    names = [name for name in FORMATS if name != "input" or cells.first(["instruction"]) is None]
    name = cells.first(names)
    if name is None:
        return None
    is_pair = wanted == "pairs" and all(cells.first([role]) for role in _PAIR)
    example = preference(cells) if is_pair else FORMATS[name](cells)
    if example.text is None:
        _add_context(example, cells)
    _add_images(example, cells)
    row_id = cells.get("id")
    example.id = row_id if type(row_id) is int else "" if row_id is None else str(row_id)
    return example


def is_header(names: Iterable[str], columns: Mapping[str, str]) -> int:
    """How many of `names` are columns that we know or that the user mapped."""
    known = {*COLUMNS, *(_name(theirs) for theirs in columns.values())}
    return sum(_name(name) in known for name in names)


def _add_context(example: Example, cells: Cells) -> None:
    system = cells.text("system")
    if system and [message["content"] for message in example.messages[:1]] != [system]:
        example.messages.insert(0, {"role": "system", "content": system})
    tools = cells.nested("tools")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError("each tool must be an object")
    example.tools = [tool if "type" in tool else {"type": "function", "function": tool} for tool in tools] or None
    example.is_completion = example.is_completion and not system and not tools


def _add_images(example: Example, cells: Cells) -> None:
    """A column's images go to the parts that have none of their own, or else to the markers, or else to the front."""
    given = cells.get("images", "image")
    given = _parse(given, "images") if isinstance(given, str) and given.startswith("[") else given
    images = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if example.images:
        example.images = [images.pop(0) if image is None and images else image for image in example.images]
    if any(image is None for image in example.images):
        raise RowError("has an image part, and no image for it")
    example.images += [image for image in images if image is not None]
    first = next((message for message in example.messages if message["role"] == "user"), None)
    if example.images and first is None:
        raise RowError("an image goes with a prompt or a user's turn, and this row has neither")
    if first and not any(MARKER in message["content"] for message in example.messages):
        first["content"] = MARKER * len(example.images) + first["content"]


def _exchange(request: str | None, reply: str | None) -> list[Message]:
    turns = (("user", request), ("assistant", reply))
    return [{"role": role, "content": content} for role, content in turns if content is not None]


def _messages(turns: list[Any], images: list[Any]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn, images)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        # Some templates insist on ids of nine letters and digits, which ShareGPT doesn't have.
        for index, call in enumerate(message.get("tool_calls", [])):
            unanswered.append(call.setdefault("id", f"c{number:04d}{index:04d}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    return messages


def _message(turn: Any, images: list[Any]) -> Message:
    if not isinstance(turn, Mapping):
        raise RowError(f"must be an object with a role and content, not {_kind(turn)}")
    fields = {_name(key): value for key, value in turn.items() if value is not None}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if _name(speaker) not in _ROLES:
        raise RowError(f"the role {speaker!r} is not one of {', '.join(_ROLES)}")
    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if _name(speaker) == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise RowError("has no content")
    message = {**fields, "role": _ROLES[_name(speaker)]}
    message["content"] = _content(content, images, is_tool_result=message["role"] == "tool")
    if calls:
        calls = _parse(calls, "the tool call") if isinstance(calls, str) else calls
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any, images: list[Any], is_tool_result: bool) -> str:
    if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
        if other := next((part["type"] for part in content if part["type"] not in ("text", *_IMAGE_PARTS)), None):
            raise RowError(f"has a part of type {other!r}, and only text and images can be read")
        for part in (part for part in content if part["type"] != "text"):
            images.append(next((part[key] for key in (*_IMAGE_PARTS, "url", "path") if part.get(key)), None))
        return "".join(_text(part.get("text"), "text") or "" if part["type"] == "text" else MARKER for part in content)
    if is_tool_result and isinstance(content, Mapping | list):
        return json.dumps(content, ensure_ascii=False)
    return _text(content, "content") or ""


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowError("a tool call needs a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # OpenAI stores JSON text; templates expect the object
        arguments = _parse(arguments, "the tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any, name: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
        return None
    if isinstance(value, Mapping | list | tuple | bytes):
        raise RowError(f"{name} must be text, not {_kind(value)}")
    return str(value)


def _parse(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is not valid JSON ({error})") from None


def _follow(cells: Mapping[str, Any], path: str) -> Any:
    """The cell called `path`, or else what a dotted path such as `instances.0.output` leads to."""
    if _name(path) in cells:
        return cells[_name(path)]
    column, *steps = path.split(".")
    value = cells.get(_name(column))
    for step in steps:
        if isinstance(value, list):
            value = value[int(step)] if step.isdigit() and int(step) < len(value) else None
        else:
            value = value.get(step) if isinstance(value, Mapping) else None
    return value


def _name(key: Any) -> str:
    return str(key).strip().lower()


def _kind(value: Any) -> str:
    return {"dict": "an object", "list": "a list", "str": "text"}.get(type(value).__name__, repr(value)[:40])
