"""Find out how a chat template writes a model's reasoning, and separate the reasoning in a reply from its answer.

Most reasoning models think between `<think>` and `</think>`, but some use other tags. The tags are learnt by rendering
a made-up reply with reasoning, and looking at what surrounds that reasoning in the output.
"""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from lit_ft.processing.chat import PROBE, QUESTION, REPLY, Chat, TemplateVariables, any_of

_REASONING_PROBE = "Zq7thought7qZ"  # stands for a made-up reply's reasoning, as `PROBE` stands for its answer
_EFFORT = "reasoning_effort"
_NO_EFFORT = "none"
_THINKING_VARIABLES = {"enable_thinking": True, "thinking": True, _EFFORT: "high"}
"""The variables by which templates switch thinking, each with the value that turns it on."""
_PROMPT_TAIL_LENGTH = 200  # how many characters at a prompt's end are searched for a tag


@dataclass(frozen=True)
class Tags:
    """The markup that a template puts around a reply's reasoning."""

    before: str
    """All that stands before the reasoning."""
    after: str
    """All that stands between the reasoning and the answer."""
    closer: str
    """The tag within `after` that ends the reasoning."""

    @property
    def opener(self) -> str:
        """The tag that starts the reasoning, without white space around it."""
        return self.before.strip()


THINK = Tags(before="<think>\n", after="\n</think>\n\n", closer="</think>")


class Split(NamedTuple):
    """A reply, divided into its reasoning and its answer. Either may be empty."""

    reasoning: str
    answer: str


class Reasoning:
    """The way in which one chat template writes reasoning.

    Attributes:
        thinking_switch: The template variable that turns thinking on, such as `{"enable_thinking": True}`.
            It is empty unless thinking is off by default and the user has given that variable no value.
        tags: The markup around the reasoning, or None if the template knows no reasoning.
        takes_inline: Whether a reply's content may hold its reasoning in `<think>` tags. If not, the reasoning has to
            be moved to `reasoning_content` before the reply is rendered.
        markers: The markup tokens that occur only around reasoning, such as `<think>`. Unlike the template's other
            markup, they are expected in a message's text.
    """

    def __init__(self, chat: Chat) -> None:
        prompt = chat.probe([QUESTION], to_reply=True)
        self._chat = chat
        self._is_off_by_kwargs: dict[str, bool] = {}
        self.thinking_switch = _find_thinking_switch(chat)
        self.tags = _find_tags(chat, self.thinking_switch)
        if self.tags is None and "think>" in chat.source:
            self.tags = THINK

        before_answer = chat.probe([QUESTION, REPLY]).partition(PROBE)[0]
        # What the model must write before any answer, such as the header of gpt-oss's final channel.
        self._answer_prefix = ""
        if before_answer.startswith(prompt) and not self.uses_think:
            self._answer_prefix = before_answer.removeprefix(prompt)

        self.takes_inline = self.tags is None or (self.uses_think and not _repeats_think_tags(chat))

        markup = "" if self.tags is None else self.tags.before + self.tags.after
        self.markers = {THINK.opener, THINK.closer}
        for token in chat.markup_tokens:
            if token in markup and token not in before_answer + chat.reply_suffix:
                self.markers.add(token)

    @property
    def uses_think(self) -> bool:
        """Whether the template's tags are `<think>` and `</think>`."""
        return self.tags is not None and self.tags.closer == THINK.closer

    def is_open(self, prompt: str) -> bool:
        """Return whether a prompt ends with the opening tag, so that the model begins inside its reasoning."""
        return self.tags is not None and _ends_with_tag(prompt, self.tags.opener)

    def is_closed(self, prompt: str) -> bool:
        """Return whether a prompt ends with the closing tag, so that the model must answer without reasoning."""
        return self.tags is not None and _ends_with_tag(prompt, self.tags.closer)

    def is_off(self, prompt: str, kwargs: TemplateVariables) -> bool:
        """Return whether a prompt, rendered with these variables, tells the model not to reason.

        It does so by closing the thinking block, or earlier, as with a `reasoning_effort` of "none".
        """
        if self.tags is None:
            return False
        key = repr(kwargs)
        if key not in self._is_off_by_kwargs:
            self._is_off_by_kwargs[key] = any(
                _is_switched_off(self._chat, name, kwargs) for name in _THINKING_VARIABLES
            )
        return self._is_off_by_kwargs[key] or self.is_closed(prompt)

    def split_message(self, content: str) -> Split:
        """Split the content of a message in the data, which may begin with reasoning in `<think>` tags.

        The opening tag may be missing if the template uses these tags, since a prompt may have written it.
        """
        reasoning, closer, answer = content.partition(THINK.closer)
        reasoning = reasoning.lstrip()
        has_reasoning = closer and (self.uses_think or reasoning.startswith(THINK.opener))
        if not has_reasoning:
            return Split("", content)
        return Split(reasoning.removeprefix(THINK.opener).strip("\n"), answer.lstrip("\n"))

    def split(self, reply: str, prompt: str = "") -> Split:
        """Split what a model wrote after `prompt` into its reasoning and its answer.

        The template's tags are tried first, and then `<think>`. Reasoning that is never closed leaves no answer.
        """
        for tags in (self.tags, THINK):
            if tags is not None and _starts_with_reasoning(reply, prompt, tags):
                reasoning, _, rest = reply.lstrip().removeprefix(tags.opener).partition(tags.closer)
                markup_after_closer = tags.after.partition(tags.closer)[2].removesuffix(self._answer_prefix)
                answer = rest.removeprefix(markup_after_closer).removeprefix(self._answer_prefix)
                return Split(reasoning.strip(), answer.lstrip("\n"))
        return Split("", reply.removeprefix(self._answer_prefix))


def _ends_with_tag(prompt: str, tag: str) -> bool:
    return prompt[-_PROMPT_TAIL_LENGTH:].rstrip().endswith(tag)


def _starts_with_reasoning(reply: str, prompt: str, tags: Tags) -> bool:
    """Return whether the prompt or the reply opens reasoning with these tags. For `<think>`, closing it is enough."""
    is_opened = _ends_with_tag(prompt, tags.opener) or reply.lstrip().startswith(tags.opener)
    return is_opened or (tags.closer == THINK.closer and tags.closer in reply)


def _find_thinking_switch(chat: Chat) -> TemplateVariables:
    """Return the variable that turns thinking on, with its value, unless it is on by default or the user set it."""
    for name, value in _THINKING_VARIABLES.items():
        if not chat.has_default(name) and _is_switched_off(chat, name, {}):
            return {name: value}
    return {}


def _is_switched_off(chat: Chat, name: str, kwargs: TemplateVariables) -> bool:
    """Return whether the thinking variable of this name leaves thinking off, under these variables and the defaults."""
    if not chat.reads(name) or (name != _EFFORT and kwargs.get(name)):
        return False
    prompt = chat.probe([QUESTION], kwargs=kwargs, to_reply=True)
    prompt_when_on = chat.probe([QUESTION], kwargs={**kwargs, name: _THINKING_VARIABLES[name]}, to_reply=True)
    if not prompt_when_on:  # the template refuses that value
        return False
    if name == _EFFORT:  # every other effort changes the prompt too, and allows reasoning
        return prompt.count(_NO_EFFORT) > prompt_when_on.count(_NO_EFFORT)
    return prompt != prompt_when_on


def _repeats_think_tags(chat: Chat) -> bool:
    """Return whether the template adds a second pair of `<think>` tags to a reply whose content already has one."""
    reply = {**REPLY, "content": f"<think>{_REASONING_PROBE}</think>{PROBE}"}
    after_question = chat.probe([QUESTION, reply]).rpartition(QUESTION["content"])[2]
    return after_question.count(THINK.closer) > 1


def _find_tags(chat: Chat, switch: TemplateVariables) -> Tags | None:
    """Return the markup that the template puts around a reply's `reasoning_content`, or None if it writes none.

    Some templates write reasoning only before a tool call, so a reply with a call is tried after a plain one.
    `switch` holds the template variable that turns thinking on, if one is needed.
    """
    call = {"id": "c00000000", "type": "function", "function": {"name": PROBE, "arguments": {}}}
    reply_with_call = {**REPLY, "content": "", "tool_calls": [call]}
    prompt = chat.probe([QUESTION], kwargs=switch, to_reply=True)

    for reply in (REPLY, reply_with_call):
        dialogue = chat.probe([QUESTION, {**reply, "reasoning_content": _REASONING_PROBE}], kwargs=switch)
        match = re.search(f"(.*){_REASONING_PROBE}(.*?){PROBE}", dialogue, re.DOTALL)
        if match is None:
            continue

        prompt_length = len(os.path.commonprefix([prompt, dialogue]))  # noqa: RUF071
        before = match[1][prompt_length:]
        after = match[2]
        has_call = reply is reply_with_call  # then `after` ends with the call's own markup, which must be cut off
        if THINK.closer in after:
            return THINK if has_call else Tags(THINK.before, after, THINK.closer)

        first_token = any_of(chat.markup_tokens).search(after)
        closer = first_token[0] if first_token else after.strip()
        if before.strip() and closer:
            if has_call:
                after = after.partition(closer)[0] + closer
            return Tags(before, after, closer)
    return None
