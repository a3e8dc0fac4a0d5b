"""Turns and tools, as each provider writes them, to OpenAI's form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import as_text, kind_of, normal_name, parsed
from lit_ft.processing.chat import Message
from lit_ft.processing.images import MARKER

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_TRAINED_IF = {"weight": True, "loss": True, "loss_mask": True, "train": True, "training": True, "masked": False}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_REASONING = ("reasoning_content", "thinking", "reasoning")
# A part's kind is its `type`, or else one of its keys. Either is compared in lower case, without underscores.
_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("image", "imageurl", "inputimage", "inlinedata", "filedata"), "image"),
    **dict.fromkeys(("tooluse", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse"), "result"),
    "json": "json",
    "cachepoint": "nothing",
}


def is_dialogue(value: object) -> bool:
    """Whether it is a bare list of turns."""
    first = value[0] if isinstance(value, list) and value else None
    keys = set(map(_key, first)) if isinstance(first, Mapping) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "parts"})


def read_messages(turns: list[Any], images: list[Any]) -> list[Message]:
    """Their images are added to `images`, in order."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for number, turn in enumerate(turns, 1):
        try:
            own = _messages_of(turn, images)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        for message in own:
            # Some templates insist on ids of nine letters and digits, which ShareGPT doesn't have.
            for index, call in enumerate(message.get("tool_calls", [])):
                unanswered.append(call.setdefault("id", f"c{number:04d}{index:04d}"))
            if message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0))
        messages += own
    return messages


def system_text(given: Any) -> str | None:
    given = given.get("parts", given) if isinstance(given, Mapping) else given
    return _Parts([]).read(given).text if isinstance(given, list) else as_text(given, "system")


def read_tools(tools: list[Any]) -> list[Any] | None:
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise RowError("each tool must be an object")
    found = []
    for tool in [one for group in tools for one in _get(group, "functiondeclarations") or [group]]:
        tool = _get(tool, "toolspec") or tool
        if schema := _get(tool, "inputschema"):
            tool = {name: tool[name] for name in ("name", "description") if name in tool}
            tool["parameters"] = _get(schema, "json") or schema
        found.append(tool if _get(tool, "type") else {"type": "function", "function": tool})
    return found or None


def _messages_of(turn: Any, images: list[Any]) -> list[Message]:
    """One message, after one for each tool result among its parts."""
    if not isinstance(turn, Mapping):
        raise RowError(f"must be an object with a role and content, not {kind_of(turn)}")
    fields = {normal_name(key): value for key, value in turn.items() if value is not None}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if (role := _ROLES.get(normal_name(speaker))) is None:
        raise RowError(f"the role {speaker!r} is not one of {', '.join(_ROLES)}")
    content = next((fields.pop(name) for name in ("content", "value", "parts") if name in fields), None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None) or []
    if normal_name(speaker) == "function_call":
        content, calls = None, content or []
    if content is None and not calls:
        raise RowError("has no content")
    parts = _Parts(images).read(content, is_result=role == "tool")
    calls = parsed(calls, "the tool call") if isinstance(calls, str) else calls
    calls = [*parts.calls, *map(_tool_call, calls if isinstance(calls, list) else [calls])]
    given = [as_text(fields.pop(name), name) or "" for name in _REASONING if name in fields]
    reasoning = parts.reasoning + next(filter(None, given), "")
    if (calls or reasoning) and role != "assistant":
        raise RowError(f"has {'a tool call' if calls else 'reasoning'}, which only an assistant's turn can")
    is_trained = _pop_flags(fields, role)
    message = {**fields, "role": role, "content": parts.text}
    message |= {name: value for name, value in (("tool_calls", calls), ("reasoning_content", reasoning)) if value}
    message |= {"weight": 0} if role == "assistant" and not is_trained else {}
    return parts.results if parts.results and not parts.text else [*parts.results, message]


def _pop_flags(fields: dict[str, Any], role: str) -> bool:
    """Whether the turn is trained. A flag that can't be honoured stays, and is named among the unused fields."""
    is_trained = True
    for name, when in _TRAINED_IF.items():
        value = _TRUTH.get(str(fields[name]).lower()) if name in fields else None
        if value is not None and (role == "assistant" or value != when):
            del fields[name]
            is_trained &= value == when
    return is_trained


@dataclass
class _Parts:
    images: list[Any]
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    def read(self, content: Any, is_result: bool = False) -> "_Parts":
        is_list = isinstance(content, list) and all(isinstance(part, Mapping) for part in content)
        if is_list and not (is_result and not all(map(_is_result_part, content))):
            for part in content:
                self._add(part)
        elif is_result and isinstance(content, Mapping | list):
            self.text = json.dumps(content, ensure_ascii=False, default=str)
        else:
            self.text = as_text(content, "content") or ""
        return self

    def _add(self, part: Mapping[str, Any]) -> None:
        name = _key(part["type"]) if part.get("type") else next((k for k in map(_key, part) if k in _KINDS), "")
        kind, body = _KINDS.get(name), part if part.get("type") else _get(part, name)
        if kind is None:
            shown = part.get("type") or ", ".join(map(str, part))
            raise RowError(f"has a part of type {shown!r}, and only text, images and tool calls can be read")
        if kind in ("text", "reasoning"):
            text = _get(_get(body, "reasoningtext") or part, "text", name, "value", "content")
            if text is None:
                raise RowError(f"has a {kind} part with no text in it, only {', '.join(map(str, part))}")
            target = "reasoning" if part.get("thought") else kind
            setattr(self, target, getattr(self, target) + (as_text(text, "text") or ""))
        elif kind == "image":
            self.images.append(_image(part))
            self.text += MARKER
        elif kind == "call":
            call = {"name": _get(body, "name"), "arguments": _get(body, "input", "args", "arguments")}
            self.calls.append(_tool_call({**call, "id": _get(body, "id", "tooluseid")}))
        elif kind == "result":
            text = _Parts(self.images).read(_get(body, "content", "response"), is_result=True).text
            known = {"tool_call_id": _get(body, "id", "tooluseid"), "name": _get(body, "name")}
            self.results.append({"role": "tool", "content": text, **{k: v for k, v in known.items() if v}})
        elif kind == "json":
            self.text += json.dumps(_get(part, "json"), ensure_ascii=False, default=str)


def _is_result_part(part: Mapping[str, Any]) -> bool:
    """A tool may also return a list of its own objects."""
    return _key(part.get("type") or (len(part) == 1 and next(iter(part)))) in _KINDS


def _image(value: Any) -> Any:
    """What a part holds at its innermost: a path, a URI, bytes or an object. None leaves it to the row's column."""
    if isinstance(data := _get(value, "data", "bytes"), str):
        return f"data:;base64,{data}"
    inner = data or _get(
        value, "image", "imageurl", "url", "path", "value", "source", "inlinedata", "filedata", "fileuri"
    )
    return _image(inner) if isinstance(inner, Mapping) else inner or None


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RowError("a tool call needs a name")
    arguments = _get(function, "arguments", "parameters", "args") or {}
    if isinstance(arguments, str):  # OpenAI stores JSON text; templates expect the object
        arguments = parsed(arguments, "the tool call's arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _key(name: object) -> str:
    return normal_name(name).replace("_", "")


def _get(value: Any, *names: str) -> Any:
    """The first of these fields that an object has, however it spells them."""
    fields = {_key(key): item for key, item in value.items()} if isinstance(value, Mapping) else {}
    return next((fields[name] for name in names if fields.get(name) is not None), None)
