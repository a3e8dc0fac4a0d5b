"""Render dialogues with a tokenizer's chat template, and find out how that template writes a reply.

A template is a Jinja program, so its format is found by probing: rendering a made-up dialogue that contains the
string `PROBE`, and looking at what surrounds that string in the output.
"""

import inspect
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import IMAGE_MARKER

Message = dict[str, Any]
"""One turn of a dialogue: a `role`, a `content`, and perhaps `tool_calls` or `reasoning_content`."""
Tool = dict[str, Any]
"""The JSON schema of a function that the model may call, either bare or under the key `function`."""
TemplateVariables = Mapping[str, object]
"""Variables for a template, such as `enable_thinking`."""

PROBE = "Zq7probe7qZ"
"""A string that no template writes by itself."""
QUESTION = {"role": "user", "content": "?"}
REPLY = {"role": "assistant", "content": PROBE}

_BUILTIN_TEMPLATE = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
_BUILTIN_MARK = "lit-ft's built-in template"  # the built-in template says this in a comment
# A format string for the Jinja comment that starts the line on which `with_defaults` sets a variable.
_DEFAULT_MARK = "{{#- lit-ft's default for {} -#}}"

# Some templates print today's date, with which a run could not be resumed the next day. This macro replaces
# transformers' `strftime_now` with one that formats a fixed date.
_FIXED_DATE = datetime(2024, 7, 26)
_DATE_FILTERS = "".join(f" | replace('%{code}', '{_FIXED_DATE:%{code}}')" for code in "YymdbBaAHMS")
_FIXED_DATE_MACRO = (
    "{%- macro strftime_now(format) -%}{{ format | replace('%-', '%')" + _DATE_FILTERS + " }}{%- endmacro %}"
)

# Names that can't be given as template variables, because `apply_chat_template` uses them itself.
_APPLY_PARAMETERS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_RESERVED_NAMES = {*_APPLY_PARAMETERS, "messages"} - {"documents"}

# Matches tokens such as `<|im_end|>` or `[INST]`, and not the plain words or spaces that some vocabularies add.
_MARKUP_TOKEN = re.compile(r"[^\w\s].+\W$")
_MATCHES_NOTHING = "(?!)"


class Chat:
    """Renders dialogues with the tokenizer's chat template, or with the built-in one if it has none.

    Attributes:
        tokenizer: The tokenizer, which this class never modifies.
        takes_images: Whether the model takes images, so that `<image>` in a message stands for one.
        template: The Jinja template, or a dict of named templates.
        source: The Jinja source of all the templates, to search in.
        is_builtin: Whether the template is lit-ft's own.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, takes_images: bool = False) -> None:
        self.tokenizer = tokenizer
        self.takes_images = takes_images
        self.template = tokenizer.chat_template or builtin_template(tokenizer)
        self.source = self.template if isinstance(self.template, str) else "\n".join(self.template.values())
        self.is_builtin = _BUILTIN_MARK in self.source

    def render(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        kwargs: Mapping[str, object] = {},
        *,
        to_reply: bool = False,
    ) -> str:
        """Return a dialogue as the text that the model reads.

        Args:
            messages: The dialogue. Each message's content is a string.
            tools: The functions that the model may call.
            kwargs: Variables for the template.
            to_reply: Whether to end with the generation prompt, which opens the assistant's next turn.
        """
        if self._needs_content_parts or self.takes_images:
            messages = [{**message, "content": self._format_content(message["content"])} for message in messages]
        return self._apply_template(messages, tools, kwargs, to_reply)

    def probe(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        kwargs: Mapping[str, object] = {},
        *,
        to_reply: bool = False,
    ) -> str:
        """Render a dialogue as `render` does, but return an empty string if the template refuses it."""
        try:
            return self.render(messages, tools, kwargs, to_reply=to_reply)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def reads(self, variable: str) -> bool:
        """Return whether the template mentions a variable of this name that a caller can set."""
        if not variable.isidentifier() or variable in _RESERVED_NAMES:
            return False
        return re.search(rf"(?<![\w.]){variable}\b", self.source) is not None  # a whole word, and not an attribute

    def has_default(self, variable: str) -> bool:
        """Return whether the user gave a template variable a value for the whole run, through `with_defaults`."""
        return _DEFAULT_MARK.format(variable) in self.source

    def _format_content(self, content: str) -> str | list[dict[str, str]]:
        """Return a message's text in the form that the template takes: a string, or a list of text and image parts."""
        has_images = self.takes_images and IMAGE_MARKER in content
        if not has_images:
            return [{"type": "text", "text": content}] if self._needs_content_parts else content

        # LLaVA's files set a marker off with a newline, which is dropped because templates write their own.
        content = re.sub(f"{IMAGE_MARKER}\n|\n{IMAGE_MARKER}$", IMAGE_MARKER, content)
        segments = [segment for segment in re.split(f"({IMAGE_MARKER})", content) if segment]
        return [
            {"type": "image"} if segment == IMAGE_MARKER else {"type": "text", "text": segment} for segment in segments
        ]

    def _apply_template(
        self, messages: list[Message], tools: list[Tool] | None, kwargs: TemplateVariables, to_reply: bool
    ) -> str:
        """Run the template on the messages as they are, with a fixed date in place of today's."""
        template = self.template if isinstance(self.template, str) else self.tokenizer.get_chat_template(tools=tools)
        if "strftime_now" in template:
            template = _FIXED_DATE_MACRO + template
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=template,
            add_generation_prompt=to_reply,
            tokenize=False,
            **kwargs,
        )

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template takes a message's content only as a list of parts.

        The templates of vision models often print nothing for content that is a plain string.
        """
        try:
            return PROBE not in self._apply_template([{"role": "user", "content": PROBE}], None, {}, to_reply=True)
        except Exception:  # a template is a program, and may raise anything
            return True

    @cached_property
    def reply_suffix(self) -> str:
        """The text that the template writes after a reply, up to and including the special token that closes it.

        If there is no such token, it is all that follows the reply, less any white space at its end.
        """
        after_reply = self.render([QUESTION, REPLY]).rpartition(PROBE)[2]
        with_reasoning = self.probe([QUESTION, {**REPLY, "reasoning_content": PROBE}])
        between_reasoning_and_answer = "".join(with_reasoning.split(PROBE)[1:-1])

        candidates = [token for token in self.special_tokens if token in after_reply]
        if not candidates:
            return after_reply.rstrip()

        # A token that closes the reasoning as well would stop generation before the answer, so others are preferred.
        closing_tokens = [token for token in candidates if token not in between_reasoning_and_answer] or candidates
        end = min(after_reply.index(token) + len(token) for token in closing_tokens)
        return after_reply[:end]

    @cached_property
    def end_of_turn(self) -> str | None:
        """The special token that closes a reply, such as `<|im_end|>`, or None if the template writes none."""
        candidates = [token for token in self.special_tokens if self.reply_suffix.endswith(token)]
        return max(candidates, key=len, default=None)

    def strip_reply_opening(self, prompt: str, reply: str) -> str:
        """Return a generated reply without the white space that some templates put after the generation prompt.

        A model learns to write that space, though it is no part of the answer. `prompt` is the text that it was given.
        """
        generation_prompt, space = self._reply_opening
        return reply.removeprefix(space) if prompt.endswith(generation_prompt) else reply

    @cached_property
    def _reply_opening(self) -> tuple[str, str]:
        """The text that follows a question in a prompt, and any white space between that and the reply's content."""
        prompt = self.render([QUESTION], to_reply=True)
        dialogue = self.render([QUESTION, REPLY])
        generation_prompt = prompt.rpartition(QUESTION["content"])[2]
        gap = dialogue.partition(PROBE)[0].removeprefix(prompt)
        return generation_prompt, gap if gap.isspace() else ""

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The id of each of the tokenizer's special tokens, apart from any that are only white space."""
        added_tokens = self.tokenizer.added_tokens_decoder.items()
        return {token.content: token_id for token_id, token in added_tokens if token.special and token.content.strip()}

    @cached_property
    def markup_tokens(self) -> dict[str, int]:
        """The id of each added token that the template writes as markup, such as `<|im_start|>` or `<think>`.

        Some templates build their tokens from pieces, so a few rendered dialogues are searched as well as the source.
        """
        system_message = {"role": "system", "content": "?"}
        tool_result = {"role": "tool", "content": "?"}
        dialogues = [[QUESTION, REPLY], [system_message, QUESTION, REPLY], [QUESTION, REPLY, tool_result, REPLY]]
        text = "\n".join([self.source, *(self.probe(dialogue) for dialogue in dialogues)])

        added_ids = {token.content: token_id for token_id, token in self.tokenizer.added_tokens_decoder.items()}
        return {
            token: token_id for token, token_id in added_ids.items() if _MARKUP_TOKEN.match(token) and token in text
        }

    def stop_ids(self, model: object) -> list[int]:
        """Return the ids that end a reply: EOS, the template's end of turn, and the generation config's."""
        stop_ids = [self.tokenizer.eos_token_id]
        if self.end_of_turn is not None:
            stop_ids.append(self.special_tokens[self.end_of_turn])

        model_stop_ids = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        if isinstance(model_stop_ids, int):
            stop_ids.append(model_stop_ids)
        elif model_stop_ids:
            stop_ids.extend(model_stop_ids)
        return list(dict.fromkeys(stop_ids))


def with_defaults(template: str, kwargs: TemplateVariables) -> str:
    """Return a template whose variables have these values, unless whoever renders it gives others.

    The values are written into the template, so they also hold in any server that loads an export.
    """
    for name, value in kwargs.items():
        mark = _DEFAULT_MARK.format(name)
        without_old_default = re.sub(f"{re.escape(mark)}.*\n", "", template)
        assignment = f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}"
        template = f"{mark}{assignment}\n{without_old_default}"
    return template


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any one of these strings, and the longest where several start at one place."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def builtin_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return lit-ft's own chat template, starting with the BOS token if the tokenizer puts that before plain text."""
    adds_bos_token = tokenizer.bos_token_id is not None and tokenizer.bos_token_id in start_ids(tokenizer)
    return "{{- bos_token -}}" + _BUILTIN_TEMPLATE if adds_bos_token else _BUILTIN_TEMPLATE


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the special tokens that the tokenizer puts before a plain text."""
    return _ids_around_text(tokenizer)[0]


def end_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the special tokens that the tokenizer puts after a plain text, such as BERT's `[SEP]`."""
    return _ids_around_text(tokenizer)[1]


def _ids_around_text(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    all_ids = tokenizer.encode("a", add_special_tokens=True)
    for start in range(len(all_ids)):
        if all_ids[start : start + len(text_ids)] == text_ids:
            return all_ids[:start], all_ids[start + len(text_ids) :]
    return [], []
