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


def split_calls(chat: Chat, answer: str, reply: str, prompt: str) -> tuple[str, list[Call]]:
    """The text beside the calls, and the calls. `answer` is the reply without its reasoning."""
    if getattr(chat.tokenizer, "response_template", None):
        with suppress(Exception):  # a reply that doesn't parse has no valid call
            message = chat.tokenizer.parse_response(reply + chat.ending, prefix=prompt)
            if calls := [_call(one) for one in message.get("tool_calls") or ()]:
                return (message.get("content") or "").strip(), list(filter(None, calls))
        return answer, []
    found = [
        (
            *match.span(),
            {
                "name": match[1],
                "arguments": dict(map(_parameter, re.findall(r"<parameter=([^>]+)>(.*?)</parameter>", match[2], re.S))),
            },
        )
        for match in _XML.finditer(answer)
    ] or _json_calls(answer)
    rest = answer
    for start, stop, _ in reversed(found):
        rest = rest[:start] + rest[stop:]
    return (re.sub(_TAGS, "", rest).strip(" \n[],;") if found else answer), [call for _, _, call in found]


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
        "arguments": _parameter(("", arguments))[1] if isinstance(arguments, str) else arguments,
    }


def _parameter(pair: tuple[str, str]) -> tuple[str, Any]:
    try:
        return pair[0], json.loads(pair[1])
    except ValueError:
        return pair[0], pair[1].strip("\n")
