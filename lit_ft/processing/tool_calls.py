"""Parse the tool calls out of a reply that a model wrote."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from lit_ft.processing.chat import PROBE, QUESTION, Chat, Tool, any_of

Call = dict[str, Any]
"""A tool call: a function's `name` and its `arguments`."""

# The markup that templates put around calls, which is no part of the reply's text.
_CALL_MARKUP = re.compile(r"</?tool_calls?>|<\|[\w ]+\|>|\[TOOL_CALLS\]")
_CALL_SEPARATORS = " \n[],;"
_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>(.*?)</parameter>", re.DOTALL)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # Jinja prints these in place of JSON's


class _CallSpan(NamedTuple):
    """A call, and the slice of the text that it was parsed from."""

    start: int
    stop: int
    call: Call


def split_calls(chat: Chat, answer: str, reply: str, prompt: str, tools: list[Tool]) -> tuple[str, list[Call]]:
    """Split a model's answer into its plain text and its tool calls.

    A tokenizer that declares its response format does the parsing. Otherwise calls are looked for as XML, then as JSON.

    Args:
        chat: The model's chat template and tokenizer.
        answer: The reply without its reasoning.
        reply: All that the model wrote.
        prompt: The text that the model was given.
        tools: The functions that the model was offered.
    """
    if getattr(chat.tokenizer, "response_template", None):
        return _split_with_tokenizer(chat, answer, reply, prompt, tools)

    spans = _find_xml_calls(answer, tools) or _find_json_calls(answer)
    if not spans:
        return answer, []

    text = answer
    for span in reversed(spans):  # from the end, so that the earlier offsets stay valid
        text = text[: span.start] + text[span.stop :]
    text = _CALL_MARKUP.sub("", text).strip(_CALL_SEPARATORS)
    return text, [span.call for span in spans]


def _split_with_tokenizer(
    chat: Chat, answer: str, reply: str, prompt: str, tools: list[Tool]
) -> tuple[str, list[Call]]:
    """Return the text and the calls that the tokenizer's parser finds in a reply, or `answer` if it finds no call."""
    ending = _call_ending(chat)
    with suppress(Exception):  # a reply that doesn't parse has no valid call
        # In some formats, only the tools' schemas tell the number 3 from the string.
        message = chat.tokenizer.parse_response(reply.removesuffix(ending) + ending, prefix=prompt, tools=tools)
        calls = [_as_call(raw_call) for raw_call in message.get("tool_calls") or ()]
        if calls:
            text = message.get("content") or ""
            return text.strip(), [call for call in calls if call is not None]
    return answer, []


def _call_ending(chat: Chat) -> str:
    """Return the text that closes a reply with a tool call, which generation drops as a stop token.

    Most templates close all replies alike. Some have a token for it, such as gpt-oss's `<|call|>`.
    """
    call = {"id": "c00000000", "type": "function", "function": {"name": PROBE, "arguments": {}}}
    dialogue = chat.probe([QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
    _, has_call, after_name = dialogue.rpartition(PROBE)
    tokens: list[str] = any_of(chat.special_tokens).findall(after_name)
    if not has_call or not tokens or chat.reply_suffix in after_name:
        return chat.reply_suffix
    return tokens[-1]


def _find_xml_calls(text: str, tools: list[Tool]) -> list[_CallSpan]:
    """Find the calls that are written as `<function=name><parameter=key>value</parameter></function>`.

    In this form only the tool's schema tells the string 12345 from the number.
    """
    spans = []
    for match in _XML_FUNCTION.finditer(text):
        name, body = match.groups()
        string_parameters = _string_parameters(name, tools)
        arguments = {}
        for key, raw_value in _XML_PARAMETER.findall(body):
            value = raw_value.strip("\n")
            arguments[key] = value if key in string_parameters else _parse_value(value)
        spans.append(_CallSpan(match.start(), match.end(), {"name": name, "arguments": arguments}))
    return spans


def _string_parameters(function_name: str, tools: list[Tool]) -> set[str]:
    """Return the names of the parameters that a function's schema declares as strings."""
    for tool in tools:
        function = tool.get("function", tool)
        if function.get("name") == function_name:
            parameters = function.get("parameters") or {}
            schemas = parameters.get("properties") or {}
            return {
                key for key, schema in schemas.items() if isinstance(schema, dict) and schema.get("type") == "string"
            }
    return set()


def _find_json_calls(text: str) -> list[_CallSpan]:
    """Find the calls that are written as JSON objects with a name and arguments, whatever stands around them."""
    decoder = json.JSONDecoder()
    spans = []
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            position = start + 1
            continue
        if call := _as_call(value):
            spans.append(_CallSpan(start, position, call))
    return spans


def _as_call(value: object) -> Call | None:
    """Return a parsed JSON value as a call with a `name` and `arguments`, or None if it isn't one.

    The call may be nested under `function`, and its arguments may be called `parameters` or be a JSON string.
    """
    if not isinstance(value, dict):
        return None
    function = value.get("function", value)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    if "arguments" not in function and "parameters" not in function:
        return None

    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        arguments = _parse_value(arguments)
    return {"name": function["name"], "arguments": arguments}


def _parse_value(text: str) -> object:
    """Return the value that a text spells in JSON or as a Python constant, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_CONSTANTS.get(text, text)
