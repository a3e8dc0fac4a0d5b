"""Whether all that a dialogue holds reaches its text. A template drops what it has no place for, without a word."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import PROBE, QUESTION, REPLY, Chat, Message

_Shape = tuple[tuple[str, bool, tuple[bool, ...]], ...]
"""For each message: its role, whether it has text, and whether each of its calls has arguments."""
_KNOWN_FIELDS = ("role", "content", "tool_calls", "reasoning_content", "tool_call_id")


class Coverage:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._missing, self._prints = lru_cache(1024)(self._missing_of), lru_cache(1024)(self._prints_field)

    def check(
        self, history: list[Message], new: int, reply: Message | None, tools: list[Any] | None, prompt: str
    ) -> list[str]:
        """Refuse a loss among the reply's calls and the last `new` messages. Return the losses that are bearable."""
        if tools and history and not all(shows(prompt, tool.get("function", tool).get("name")) for tool in tools):
            raise dropped("the tools")
        # The same words elsewhere could hide a loss, so the dialogue is also rendered with a unique word in each place.
        missing, notes = self._missing(_shape(history), bool(tools), True), []
        for index, message in list(enumerate(history))[len(history) - new :]:
            has_text = (index, "text") not in missing and shows(prompt, message["content"])
            if message["role"] != "assistant" and not has_text:
                raise dropped(f"a {message['role']} message")
            if (index, "calls") in missing:
                raise dropped("tool calls or their arguments")
            if not (has_text and shows(prompt, message.get("reasoning_content"))):
                notes.append("the chat template leaves out reasoning or text of a turn that is not trained")
        has_calls = reply is not None and reply.get("tool_calls")
        if has_calls and (len(history), "calls") in self._missing(_shape([*history, reply or {}]), bool(tools), False):
            raise dropped("tool calls or their arguments")
        return notes

    def unused_fields(self, message: Message) -> list[str]:
        names = (name for name in message if name not in _KNOWN_FIELDS and (name, message[name]) != ("weight", 0))
        return [] if message["role"] == "tool" else [n for n in names if not self._prints(message["role"], n)]

    def _prints_field(self, role: str, name: str) -> bool:
        plain = [*([{"role": "system", "content": "?"}] if role == "system" else []), QUESTION, REPLY]
        marked = [{**message, name: PROBE} if message["role"] == role else message for message in plain]
        return self.chat.probe(marked) != self.chat.probe(plain)

    def _missing_of(self, shape: _Shape, has_tools: bool, to_reply: bool) -> set[tuple[int, str]]:
        messages, words, unanswered = [], {}, []
        for index, (role, has_text, calls) in enumerate(shape):
            message: Message = {"role": role, "content": f"Zq{index}t" * has_text}
            words[message["content"]] = index, "text"
            for number, has_arguments in enumerate(calls):
                name, value = f"Zq{index}n{number}x", f"Zq{index}a{number}x" * has_arguments
                function = {"name": name, "arguments": {"key": value} if value else {}}
                unanswered.append(f"c{index:04d}{number:04d}")
                call = {"id": unanswered[-1], "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
                words[name] = words[value] = index, "calls"
            messages.append(message | ({"tool_call_id": unanswered.pop(0)} if role == "tool" and unanswered else {}))
        tool = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
        text = self.chat.probe(
            messages, [{"type": "function", "function": tool}] * has_tools or None, to_reply=to_reply
        )
        return {place for word, place in words.items() if text and word not in text}


def _shape(messages: list[Message]) -> _Shape:
    return tuple(
        (
            m["role"],
            bool(m["content"].strip()),
            tuple(bool(c["function"]["arguments"]) for c in m.get("tool_calls", ())),
        )
        for m in messages
    )


def shows(rendered: str, value: Any) -> bool:
    """Whether the words of a text, or of all texts in a value, survive in order. Templates may trim or escape them."""
    if not isinstance(value, str):
        inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
        return all(shows(rendered, item) for item in inner)
    if value.strip() in rendered:
        return True
    at = 0
    for word in re.finditer(r"\w+", re.sub(r"</?(?:think|image)>", " ", value)):
        forms = (rendered.find(form, at) for form in (word[0], json.dumps(word[0])[1:-1]))
        if (at := next((found for found in forms if found >= 0), -1)) < 0:
            return False
    return True


def dropped(what: str) -> RowError:
    return RowError(f"the model's chat template leaves out {what} (model.chat_template=builtin writes everything)")
