"""Checks that everything in a dialogue reaches the text that the chat template renders.

A template silently drops whatever it has no place for, such as tool calls, reasoning or a second system message.
A probe is a made-up dialogue that is rendered only to see what the template does with it.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import PROBE, QUESTION, REPLY, Chat, Message, Tool

_CACHED_PROBES = 1024
_STANDARD_FIELDS = ("role", "content", "tool_calls", "reasoning_content", "tool_call_id")
_PROBE_TOOL: Tool = {
    "type": "function",
    "function": {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}},
}

_MessageShape = tuple[str, bool, tuple[bool, ...]]
"""A message without its words: its role, whether it has text, and whether each of its tool calls has arguments."""


class _Place(NamedTuple):
    """A place in a dialogue that a template may drop: the text or the tool calls of one message."""

    message_index: int
    field: Literal["text", "calls"]


class Coverage:
    """Finds what one chat template leaves out of dialogues.

    Searching the rendered text for a message's words is not enough, since the same words elsewhere could hide a gap.
    So a probe dialogue of the same shape is rendered too, with a unique word in each place. Those results are cached.
    """

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._dropped_places = lru_cache(_CACHED_PROBES)(self._probe_dropped_places)
        self._prints_field = lru_cache(_CACHED_PROBES)(self._probe_prints_field)

    def check(
        self, history: list[Message], new_messages: int, reply: Message | None, tools: list[Tool] | None, prompt: str
    ) -> list[str]:
        """Raise a `RowError` if the template drops something essential, and return a warning for any other omission.

        Args:
            history: The messages before the reply.
            new_messages: How many messages at the end of the history are to be checked. The rest have been already.
            reply: The reply, if there is one. Only its tool calls are checked here.
            tools: The dialogue's tools.
            prompt: The text that the template rendered for the history.
        """
        if tools and history:
            for tool in tools:
                if not appears_in(prompt, tool.get("function", tool).get("name")):
                    raise dropped_by_template("the tools")

        notes = []
        dropped = self._dropped_places(_shape_of(history), bool(tools), True)
        for index in range(len(history) - new_messages, len(history)):
            message = history[index]
            keeps_text = (index, "text") not in dropped and appears_in(prompt, message["content"])
            if message["role"] != "assistant" and not keeps_text:
                raise dropped_by_template(f"a {message['role']} message")
            if (index, "calls") in dropped:
                raise dropped_by_template("tool calls or their arguments")
            if not (keeps_text and appears_in(prompt, message.get("reasoning_content"))):
                notes.append("the chat template leaves out reasoning or text of a turn that is not trained")

        if reply is not None and reply.get("tool_calls"):
            dropped = self._dropped_places(_shape_of([*history, reply]), bool(tools), False)
            if (len(history), "calls") in dropped:
                raise dropped_by_template("tool calls or their arguments")
        return notes

    def unused_fields(self, message: Message) -> list[str]:
        """Return the names of a message's extra fields that the template doesn't print, to warn of them.

        A `tool` message is not checked.
        """
        if message["role"] == "tool":
            return []

        unused = []
        for name, value in message.items():
            is_understood = name in _STANDARD_FIELDS or (name == "weight" and value == 0)  # 0: not trained
            if not is_understood and not self._prints_field(message["role"], name):
                unused.append(name)
        return unused

    def _probe_prints_field(self, role: str, name: str) -> bool:
        """Return whether the rendered text changes when a message of this role is given a field of this name."""
        plain: list[Message] = [QUESTION, REPLY]
        if role == "system":
            plain.insert(0, {"role": "system", "content": "?"})
        with_field = [{**message, name: PROBE} if message["role"] == role else message for message in plain]
        return self.chat.probe(with_field) != self.chat.probe(plain)

    def _probe_dropped_places(self, shape: tuple[_MessageShape, ...], has_tools: bool, to_reply: bool) -> set[_Place]:
        """Return the places that the template drops from a dialogue of this shape, or none if it refuses the probe.

        With `to_reply`, the dialogue is rendered as a prompt for the next reply.
        """
        messages, place_of_word = _probe_dialogue(shape)
        text = self.chat.probe(messages, [_PROBE_TOOL] if has_tools else None, to_reply=to_reply)
        if not text:
            return set()
        return {place for word, place in place_of_word.items() if word not in text}


def _shape_of(messages: list[Message]) -> tuple[_MessageShape, ...]:
    """Return the shape of each message, which is what decides whether a template prints it."""
    shapes = []
    for message in messages:
        has_text = bool(message["content"].strip())
        calls_have_arguments = tuple(bool(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
        shapes.append((message["role"], has_text, calls_have_arguments))
    return tuple(shapes)


def _probe_dialogue(shape: tuple[_MessageShape, ...]) -> tuple[list[Message], dict[str, _Place]]:
    """Build a dialogue of this shape with a unique word in each place, and return it with the place of each word."""
    messages = []
    place_of_word = {}
    unanswered_call_ids: list[str] = []
    for index, (role, has_text, calls_have_arguments) in enumerate(shape):
        message: Message = {"role": role, "content": ""}
        if has_text:
            message["content"] = f"Zq{index}t"
            place_of_word[message["content"]] = _Place(index, "text")

        for call_number, has_arguments in enumerate(calls_have_arguments):
            name = f"Zq{index}n{call_number}x"
            arguments = {"key": f"Zq{index}a{call_number}x"} if has_arguments else {}
            for word in (name, *arguments.values()):
                place_of_word[word] = _Place(index, "calls")

            call_id = f"c{index:04d}{call_number:04d}"
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call)
            unanswered_call_ids.append(call_id)

        if role == "tool" and unanswered_call_ids:
            message["tool_call_id"] = unanswered_call_ids.pop(0)
        messages.append(message)
    return messages, place_of_word


def appears_in(rendered: str, value: object) -> bool:
    """Return whether a text, or every text nested in a list or a mapping's values, survives in the rendered text."""
    if isinstance(value, str):
        return value.strip() in rendered or _words_appear_in_order(rendered, value)
    if isinstance(value, Mapping):
        return all(appears_in(rendered, nested) for nested in value.values())
    if isinstance(value, list):
        return all(appears_in(rendered, nested) for nested in value)
    return True


def _words_appear_in_order(rendered: str, text: str) -> bool:
    """Return whether a text's words are in the rendered text in order, though the template trimmed or escaped them."""
    text = re.sub(r"</?(?:think|image)>", " ", text)  # templates write these tags in their own way
    position = 0
    for match in re.finditer(r"\w+", text):
        word_position = rendered.find(match[0], position)
        if word_position < 0:
            json_escaped_word = json.dumps(match[0])[1:-1]
            word_position = rendered.find(json_escaped_word, position)
        if word_position < 0:
            return False
        position = word_position
    return True


def dropped_by_template(what: str) -> RowError:
    """Return the error for a row of which the chat template drops something essential, such as `the tools`."""
    return RowError(f"the model's chat template leaves out {what} (model.chat_template=builtin writes everything)")
