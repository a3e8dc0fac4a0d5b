"""A dialogue as the text of each prompt and reply, under a chat template.

Each reply is found by rendering the dialogue up to it, so no template needs markers. In a long dialogue only the last
few messages are rendered, and joined to the text so far. One rendering of the whole then shows that this was right.
"""

import itertools
import os
from dataclasses import dataclass, replace
from typing import Any

from lit_ft.common.errors import first_line
from lit_ft.data.encoding.coverage import Coverage, dropped, shows
from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import PROBE, REPLY, Chat, Kwargs, Message
from lit_ft.processing.reasoning import THINK, Reasoning

_SHORT = 12  # up to this many messages, the whole costs no more than the last few

LEFT_OUT = "with something left out"


class NotLocal(Exception):
    """The template writes a message according to others far from it."""


@dataclass
class Turn:
    index: int
    prompt: str
    kwargs: Kwargs
    reply: str | None = None
    is_joined: bool = False


class Dialogue:
    def __init__(
        self, coverage: Coverage, reasoning: Reasoning, messages: list[Message], tools: list[Any] | None, kwargs: Kwargs
    ) -> None:
        self._chat: Chat = coverage.chat
        self._coverage, self._reasoning, self._tools, self._kwargs = coverage, reasoning, tools, kwargs
        self._messages = [self._with_reasoning_apart(message) for message in messages]
        self._system = list(itertools.takewhile(lambda at: messages[at]["role"] == "system", range(len(messages))))
        self.joins = True
        self.notes: dict[tuple[str, str], None] = {}
        self.reasons = False
        """Whether any reply has a thought, be it an empty one."""

    def _with_reasoning_apart(self, message: Message) -> Message:
        if message["role"] != "assistant" or THINK.closer not in message["content"]:
            return message
        thought, answer = self._reasoning.inline(message["content"])
        if self._reasoning.takes_inline or answer == message["content"] or "reasoning_content" in message:
            return message
        return {**message, "content": answer, **({"reasoning_content": thought} if thought.strip() else {})}

    def turn(self, index: int, previous: Turn | None = None) -> Turn:
        """The prompt for the message at `index`, and that message as its reply if it exists."""
        if previous is not None and self.joins and index > _SHORT:
            context = self._context(previous.index)
            local = self._turn([*context, *range(previous.index, index)], index, previous.index)
            before = self._prompt(context, previous.kwargs) + (previous.reply or "")
            if local.prompt.startswith(before):
                prompt = previous.prompt + (previous.reply or "") + local.prompt[len(before) :]
                return replace(local, prompt=prompt, is_joined=True)
            self.confirm(previous)
            return self._turn(list(range(index)), index, None)
        return self._turn(list(range(index)), index, -1 if previous is None else previous.index)

    def confirm(self, last: Turn | None) -> None:
        """Call it on the last of some turns that follow each other."""
        if last is not None and last.is_joined:
            whole = self._turn(list(range(last.index)), last.index, None)
            if (whole.prompt, whole.reply) != (last.prompt, last.reply):
                raise NotLocal

    def _context(self, index: int) -> list[int]:
        """The messages before a reply on which its form may depend: the system's, the request and the last exchange."""
        found: dict[str, int] = {}
        for at in range(index - 1, -1, -1):
            found.setdefault(self._messages[at]["role"], at)
            if "user" in found:
                break
        start = max(found.get("user", 0), found.get("assistant", 0))
        return sorted({*self._system, found.get("user", 0), *range(start, index)} - {index})

    def _turn(self, before: list[int], index: int, seen: int | None) -> Turn:
        """The messages after the one at `seen` are checked to be in the text."""
        turn = Turn(index, self._prompt(before, self._kwargs), self._kwargs)
        reply = next(iter(self._messages[index : index + 1]), None)
        if reply is not None and self._thought(reply).strip() and self._reasoning.is_closed(turn.prompt):
            reply = self._make_room(turn, before, reply)
        history = [self._messages[at] for at in before]
        if seen is not None:
            new = sum(at > seen for at in before)
            self._note(self._coverage.check(history, new, reply, self._tools, turn.prompt))
        if reply is not None:
            turn.reply = self._reply(history, reply, turn)
        return turn

    def _make_room(self, turn: Turn, before: list[int], reply: Message) -> Message:
        """For a reply with reasoning, after a prompt that has closed the thought."""
        kwargs = {**self._reasoning.switch, **self._kwargs}
        if not self._reasoning.is_closed(prompt := self._prompt(before, kwargs)):
            turn.prompt, turn.kwargs = prompt, kwargs
            self.notes["with thinking turned on", f"it has reasoning, so {min(self._reasoning.switch)} is true"] = None
            return reply
        self._note(["its reasoning is left out, because thinking is turned off"])
        return {**reply, "content": self._reasoning.inline(reply["content"]).answer, "reasoning_content": None}

    def _note(self, causes: list[str]) -> None:
        self.notes |= {(LEFT_OUT, cause): None for cause in causes}

    def _thought(self, reply: Message) -> str:
        return reply.get("reasoning_content") or self._reasoning.inline(reply["content"]).reasoning

    def _prompt(self, before: list[int], kwargs: Kwargs) -> str:
        if not before:
            return self._render([REPLY], kwargs).partition(PROBE)[0]
        return self._render([self._messages[at] for at in before], kwargs, to_reply=True)

    def _reply(self, history: list[Message], reply: Message, turn: Turn) -> str:
        whole = self._render([*history, reply], turn.kwargs)
        if whole.startswith(turn.prompt):
            text = whole[len(turn.prompt) :]
        else:  # the generation prompt has something that the history lacks, such as an opening <think>
            cue = self._render([*history, REPLY], turn.kwargs).partition(PROBE)[0]
            text = whole[len(cue if whole.startswith(cue) else os.path.commonprefix([whole, cue])) :]  # noqa: RUF071
        closing = self._chat.end_of_turn
        text = text[: text.rindex(closing) + len(closing)] if closing and closing in text else text.rstrip()
        answer = self._reasoning.inline(reply["content"]).answer
        if calls := reply.get("tool_calls"):
            if not all(shows(text, call["function"]) for call in calls):
                raise dropped("tool calls or their arguments")
            self._note([] if shows(text, answer) else ["the chat template leaves out the text beside a tool call"])
        elif not shows(text, answer):  # as where it cuts an answer at a tag
            text = reply["content"] + self._chat.ending
        return self._well_formed(text, reply, answer, turn.prompt)

    def _well_formed(self, text: str, reply: Message, answer: str, prompt: str) -> str:
        """With the reply's thought, which many templates drop, opened once and closed once."""
        tags, thought = self._reasoning.tags, self._thought(reply)
        self.reasons |= bool(thought) or self._reasoning.is_open(prompt)
        if tags is None:
            self._note([] if shows(text, thought) else ["the chat template has no place for its reasoning"])
            return text
        inside, closer, rest = text.partition(tags.closer)
        if thought.strip() and not (shows(inside, thought) and closer):
            is_inline = answer != reply["content"]
            own = reply["content"].removesuffix(answer) if is_inline else tags.before + thought + tags.after
            text = own + (rest if closer and not inside.replace(tags.opener, "").strip() else text).lstrip("\n")
        if not self._reasoning.is_open(prompt):
            return text
        if text.lstrip().startswith(tags.opener):
            return text.lstrip().removeprefix(tags.opener).removeprefix(prompt[len(prompt.rstrip()) :])
        return text if tags.closer in text else tags.after + text

    def _render(self, messages: list[Message], kwargs: Kwargs, to_reply: bool = False) -> str:
        try:
            return self._chat.render(messages, self._tools, kwargs, to_reply=to_reply)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the model's chat template refuses it: {first_line(error)}") from None
