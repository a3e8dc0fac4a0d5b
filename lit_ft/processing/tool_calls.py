"""The tool calls in what a model wrote."""

import json
import re
from contextlib import suppress
from typing import Any

from lit_ft.processing.chat import Chat

Call = dict[str, Any]
"""A function's `name` and its `arguments`."""

_TAGS = r"</?tool_calls?>|<\|[\w ]+\|>|\[TOOL_CALLS\]"
_XML = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.S)


def split_calls(chat: Chat, answer: str, reply: str, prompt: str, tools: list[Any]) -> tuple[str, list[Call]]:
    """The text beside the calls, and the calls. `answer` is the reply without its reasoning."""
    if getattr(chat.tokenizer, "response_template", None):
        with suppress(Exception):  # a reply that doesn't parse has no valid call
            message = chat.tokenizer.parse_response(reply + chat.ending, prefix=prompt)
            if calls := [_call(one) for one in message.get("tool_calls") or ()]:
                return (message.get("content") or "").strip(), list(filter(None, calls))
        return answer, []
    found = [(*match.span(), _xml_call(match[1], match[2], tools)) for match in _XML.finditer(answer)]
    found = found or _json_calls(answer)
    rest = answer
    for start, stop, _ in reversed(found):
        rest = rest[:start] + rest[stop:]
    return (re.sub(_TAGS, "", rest).strip(" \n[],;") if found else answer), [call for _, _, call in found]


def _xml_call(name: str, body: str, tools: list[Any]) -> Call:
    """In this form, only the tool's schema tells the text 12345 from the number."""
    own: dict[str, Any] = next((one for tool in tools if (one := tool.get("function", tool)).get("name") == name), {})
    schemas = (own.get("parameters") or {}).get("properties") or {}
    texts = {key: text.strip("\n") for key, text in re.findall(r"<parameter=([^>]+)>(.*?)</parameter>", body, re.S)}
    is_text = {key for key, schema in schemas.items() if isinstance(schema, dict) and schema.get("type") == "string"}
    return {"name": name, "arguments": {key: text if key in is_text else _value(text) for key, text in texts.items()}}


def _json_calls(text: str) -> list[tuple[int, int, Call]]:
    """As most templates write them: objects with a name and arguments, whatever stands around them."""
    found, at = [], 0
    while (start := text.find("{", at)) >= 0:
        try:
            value, at = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            at = start + 1
            continue
        found += [(start, at, call)] if (call := _call(value)) else []
    return found


def _call(value: Any) -> Call | None:
    value = value.get("function", value) if isinstance(value, dict) else None
    if not (
        isinstance(value, dict) and isinstance(value.get("name"), str) and value.keys() & {"arguments", "parameters"}
    ):
        return None
    arguments = value.get("arguments", value.get("parameters"))
    return {
        "name": value["name"],
        "arguments": _value(arguments) if isinstance(arguments, str) else arguments,
    }


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return {"True": True, "False": False, "None": None}.get(text, text)  # as Jinja prints them
