"""How a chat template writes a model's reasoning, learnt from probes."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from lit_ft.processing.chat import PROBE, QUESTION, REPLY, Chat, Kwargs, any_of

_THOUGHT = "Zq7thought7qZ"
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Tags:
    """What stands before a thought, and between it and the answer."""

    before: str
    after: str
    closer: str
    """The part of `after` that ends the thought."""

    @property
    def opener(self) -> str:
        return self.before.strip()


THINK = Tags("<think>\n", "\n</think>\n\n", "</think>")


class Split(NamedTuple):
    reasoning: str
    answer: str


class Reasoning:
    def __init__(self, chat: Chat) -> None:
        cue = chat.probe([QUESTION], to_reply=True)
        switches = ({name: True} for name in _SWITCHES if chat.reads(name) and not chat.has_default(name))
        self.switch: Kwargs = next(
            (on for on in switches if chat.probe([QUESTION], None, on, to_reply=True) != cue), {}
        )
        """What turns thinking on, if it is off and the user hasn't said so."""
        self.tags = _find_tags(chat, self.switch) or (THINK if "think>" in chat.source else None)
        plain = chat.probe([QUESTION, REPLY]).partition(PROBE)[0]
        self._lead = plain[len(cue) :] if plain.startswith(cue) and not self.uses_think else ""
        inline = chat.probe([QUESTION, {**REPLY, "content": f"<think>{_THOUGHT}</think>{PROBE}"}])
        self.takes_inline = self.tags is None or (self.uses_think and inline.rpartition("?")[2].count(THINK.closer) < 2)
        """Whether a reply's content may hold its thought in `<think>` tags."""
        own = "" if self.tags is None else self.tags.before + self.tags.after
        self.markers = {
            "<think>",
            "</think>",
            *(t for t in chat.written_tokens if t in own and t not in plain + chat.ending),
        }
        """Tokens that only reasoning is written with."""

    @property
    def uses_think(self) -> bool:
        return self.tags is not None and self.tags.closer == THINK.closer

    def is_open(self, prompt: str) -> bool:
        return self.tags is not None and prompt[-200:].rstrip().endswith(self.tags.opener)

    def is_closed(self, prompt: str) -> bool:
        return self.tags is not None and prompt[-200:].rstrip().endswith(self.tags.closer)

    def inline(self, content: str) -> Split:
        """A message's content, which may begin with a thought. A prompt may have written its opening tag."""
        thought, closer, answer = content.partition(THINK.closer)
        if not closer or not (self.uses_think or thought.lstrip().startswith(THINK.opener)):
            return Split("", content)
        return Split(thought.lstrip().removeprefix(THINK.opener).strip("\n"), answer.lstrip("\n"))

    def split(self, reply: str, prompt: str = "") -> Split:
        """What a model wrote after a prompt, as its reasoning and the rest. An unfinished thought has no answer."""
        for tags in filter(None, (self.tags, THINK)):
            is_open = prompt[-200:].rstrip().endswith(tags.opener) or reply.lstrip().startswith(tags.opener)
            if is_open or (tags.closer == THINK.closer and tags.closer in reply):
                thought, _, rest = reply.lstrip().removeprefix(tags.opener).partition(tags.closer)
                bridge = tags.after.partition(tags.closer)[2].removesuffix(self._lead)
                return Split(thought.strip(), rest.removeprefix(bridge).removeprefix(self._lead).lstrip("\n"))
        return Split("", reply.removeprefix(self._lead))


def _find_tags(chat: Chat, switch: Kwargs) -> Tags | None:
    """From a reply with reasoning. Some templates write that only before a tool call."""
    call = {"id": "c00000000", "type": "function", "function": {"name": PROBE, "arguments": {}}}
    cue = chat.probe([QUESTION], None, switch, to_reply=True)
    for reply in (REPLY, {**REPLY, "content": "", "tool_calls": [call]}):
        whole = chat.probe([QUESTION, {**reply, "reasoning_content": _THOUGHT}], None, switch)
        if found := re.search(f"(.*){_THOUGHT}(.*?){PROBE}", whole, re.S):
            before, after = found[1][len(os.path.commonprefix([cue, whole])) :], found[2]  # noqa: RUF071
            if THINK.closer in after:
                return Tags(THINK.before, after if reply is REPLY else THINK.after, THINK.closer)
            token = any_of(chat.written_tokens).search(after)
            closer = token[0] if token else after.strip()
            if before.strip() and closer:
                return Tags(before, after if reply is REPLY else after.partition(closer)[0] + closer, closer)
    return None
