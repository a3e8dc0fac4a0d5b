"""Reads the content of one turn, which OpenAI, Anthropic, Bedrock and Gemini each write as a list of typed parts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import as_text, normalize_name, parse_json
from lit_ft.processing.chat import Message
from lit_ft.processing.images import IMAGE_MARKER

ToolCall = dict[str, object]
"""A call in OpenAI's form: a `type`, a `function` with its `name` and parsed `arguments`, and perhaps an `id`."""

# What each provider's type of content part holds. The types are spelled as `field_key` spells them.
_PART_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("image", "imageurl", "inputimage", "inlinedata", "filedata"), "image"),
    **dict.fromkeys(("tooluse", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse"), "result"),
    "json": "json",
    "cachepoint": "nothing",
}
# The fields in which the providers hold an image, or an object that holds one.
_IMAGE_FIELDS = ("image", "imageurl", "url", "path", "value", "source", "inlinedata", "filedata", "fileuri")


@dataclass
class TurnContent:
    """The content of one turn, sorted into text, reasoning, tool calls and tool results."""

    images: list[object]
    """The list that images are appended to. The turns of a dialogue share it."""
    text: str = ""
    """The text of all parts, with an `<image>` marker in the place of each image."""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_results: list[Message] = field(default_factory=list)
    """A `tool` message for each result. Anthropic, Bedrock and Gemini put results inside the user's turn."""

    def add_part(self, content_part: Mapping[str, object]) -> None:
        """Add one content part to the field that holds its kind."""
        # OpenAI and Anthropic give a part a `type`. Bedrock and Gemini nest its body under a key that names the type.
        declared_type = content_part.get("type")
        if declared_type:
            type_name = field_key(declared_type)
            body = content_part
        else:
            type_name = next((key for key in map(field_key, content_part) if key in _PART_KINDS), "")
            body = get_field(content_part, type_name)

        kind = _PART_KINDS.get(type_name)
        if kind is None:
            shown_type = declared_type or ", ".join(map(str, content_part))
            raise RowError(f"has a part of type {shown_type!r}, and only text, images and tool calls can be read")

        if kind in ("text", "reasoning"):
            text_holder = get_field(body, "reasoningtext") or content_part  # Bedrock nests reasoning once more
            text = get_field(text_holder, "text", type_name, "value", "content")
            if text is None:
                raise RowError(f"has a {kind} part with no text in it, only {', '.join(map(str, content_part))}")
            # Gemini writes reasoning as a text part with `thought: true`.
            self._add_text(text, is_reasoning=kind == "reasoning" or bool(content_part.get("thought")))
        elif kind == "image":
            self.images.append(_image_source(content_part))
            self.text += IMAGE_MARKER
        elif kind == "call":
            self._add_tool_call(body)
        elif kind == "result":
            self._add_tool_result(body)
        elif kind == "json":
            self.text += _json_text(get_field(content_part, "json"))

    def _add_text(self, value: object, is_reasoning: bool) -> None:
        """Append a part's text to the turn's reasoning or to its visible text."""
        text = as_text(value, "text") or ""
        if is_reasoning:
            self.reasoning += text
        else:
            self.text += text

    def _add_tool_call(self, body: object) -> None:
        """Add the call that the body of a `tool_use` or `functionCall` part describes."""
        call = {
            "name": get_field(body, "name"),
            "arguments": get_field(body, "input", "args", "arguments"),
            "id": get_field(body, "id", "tooluseid"),
        }
        self.tool_calls.append(read_tool_call(call))

    def _add_tool_result(self, body: object) -> None:
        """Add a `tool` message for the body of a `tool_result` or `functionResponse` part."""
        content = read_content(get_field(body, "content", "response"), self.images, is_tool_result=True)
        message: Message = {"role": "tool", "content": content.text}
        if call_id := get_field(body, "id", "tooluseid"):
            message["tool_call_id"] = call_id
        if tool_name := get_field(body, "name"):
            message["name"] = tool_name
        self.tool_results.append(message)


def read_content(content: object, images: list[object], is_tool_result: bool = False) -> TurnContent:
    """Read a turn's content, which is a text or a list of content parts, and append its images to `images`.

    A tool's result may also be any other list or object, which becomes JSON text.
    """
    turn_content = TurnContent(images)
    if isinstance(content, list) and _are_content_parts(content, is_tool_result):
        for content_part in content:
            turn_content.add_part(content_part)
    elif is_tool_result and isinstance(content, Mapping | list):
        turn_content.text = _json_text(content)
    else:
        turn_content.text = as_text(content, "content") or ""
    return turn_content


def read_tool_call(call: object) -> ToolCall:
    """Return a tool call in OpenAI's form, from that form or from a bare name and arguments."""
    if not isinstance(call, Mapping):
        raise RowError("a tool call needs a name")
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowError("a tool call needs a name")

    arguments = get_field(function, "arguments", "parameters", "args") or {}
    if isinstance(arguments, str):  # OpenAI stores JSON text, and chat templates expect the object
        arguments = parse_json(arguments, "the tool call's arguments")

    id_field = {"id": call["id"]} if call.get("id") else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def field_key(name: object) -> str:
    """Return a field's name in lower case and without underscores, so that `toolUse` and `tool_use` are equal."""
    return normalize_name(name).replace("_", "")


def get_field(value: object, *keys: str) -> Any:
    """Return the first of these fields that a mapping has, however it spells them, or None.

    The keys are given as `field_key` spells them. A value that is no mapping has no fields.
    """
    if not isinstance(value, Mapping):
        return None
    fields = {field_key(name): field_value for name, field_value in value.items()}
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _are_content_parts(values: list[object], is_tool_result: bool) -> bool:
    """Return whether a list holds content parts, and not, say, the records that a tool returned."""
    for value in values:
        if not isinstance(value, Mapping):
            return False
        if is_tool_result and not _has_known_part_type(value):
            return False
    return True


def _has_known_part_type(value: Mapping[str, object]) -> bool:
    """Return whether an object's `type`, or else its only key, names a type of content part."""
    if value.get("type"):
        return field_key(value["type"]) in _PART_KINDS
    return len(value) == 1 and field_key(next(iter(value))) in _PART_KINDS


def _image_source(holder: object) -> object:
    """Return the path, URI, bytes or image object that an image part holds, however deeply it is nested.

    None means that the part holds no image, and takes one from the row's `images` column.
    """
    data = get_field(holder, "data", "bytes")
    if isinstance(data, str):
        return f"data:;base64,{data}"

    source = data or get_field(holder, *_IMAGE_FIELDS)
    if isinstance(source, Mapping):
        return _image_source(source)
    return source or None


def _json_text(value: object) -> str:
    """Return a value as the JSON text that a model reads, with characters outside ASCII left as they are."""
    return json.dumps(value, ensure_ascii=False, default=str)
