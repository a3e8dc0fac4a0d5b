"""A tokenizer's chat template, and what can be learnt about it by rendering a probe."""

import inspect
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import MARKER

Message = dict[str, Any]
Kwargs = Mapping[str, Any]
"""Variables for a template, such as `enable_thinking`."""

BUILTIN = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
_BUILTIN_MARK = "lit-ft's built-in template"
# For templates that print the date. With the real one, a run could not be resumed the next day.
_DATE = "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdbBaAHMS")
_FIXED_DATE = "{%- macro strftime_now(format) -%}{{ format | replace('%-', '%')" + _DATE + " }}{%- endmacro %}"
_DEFAULT_MARK = "{{#- lit-ft's default for {} -#}}"
PROBE = "Zq7probe7qZ"
QUESTION, REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {
    "documents"
}


class Chat:
    """Renders dialogues under the tokenizer's template, or under the built-in one if it has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, takes_images: bool = False) -> None:
        self.tokenizer, self.takes_images = tokenizer, takes_images
        self.template = tokenizer.chat_template or builtin_template(tokenizer)
        self.source = self.template if isinstance(self.template, str) else "\n".join(self.template.values())
        self.is_builtin = _BUILTIN_MARK in self.source

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        kwargs: Mapping[str, Any] = {},
        *,
        to_reply: bool = False,
    ) -> str:
        if self._needs_parts or self.takes_images:
            messages = [{**message, "content": self._as_parts(message["content"])} for message in messages]
        return self._apply(messages, tools, kwargs, to_reply)

    def probe(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        kwargs: Mapping[str, Any] = {},
        *,
        to_reply: bool = False,
    ) -> str:
        """As `render`, or empty if the template refuses."""
        try:
            return self.render(messages, tools, kwargs, to_reply=to_reply)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def reads(self, variable: str) -> bool:
        is_name = variable.isidentifier() and variable not in _NOT_VARIABLES
        return is_name and re.search(rf"(?<![\w.]){variable}\b", self.source) is not None

    def has_default(self, variable: str) -> bool:
        """Whether the user gave it a value for the whole run."""
        return _DEFAULT_MARK.format(variable) in self.source

    def _as_parts(self, content: str) -> str | list[Any]:
        if not (self.takes_images and MARKER in content):
            return [{"type": "text", "text": content}] if self._needs_parts else content
        # LLaVA's files set a marker off with a newline, and templates write their own.
        parts = re.split(f"({MARKER})", re.sub(f"{MARKER}\n|\n{MARKER}$", MARKER, content))
        return [{"type": "image"} if part == MARKER else {"type": "text", "text": part} for part in parts if part]

    def _apply(self, messages: list[Message], tools: list[Any] | None, kwargs: Kwargs, to_reply: bool) -> str:
        template = self.template if isinstance(self.template, str) else self.tokenizer.get_chat_template(tools=tools)
        template = _FIXED_DATE + template if "strftime_now" in template else template
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=template,
            add_generation_prompt=to_reply,
            tokenize=False,
            **kwargs,
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision models often print nothing for content that is a plain string."""
        try:
            return PROBE not in self._apply([{"role": "user", "content": PROBE}], None, {}, True)
        except Exception:  # a template is a program, and may raise anything
            return True

    @cached_property
    def ending(self) -> str:
        """What the template writes after a reply, up to the special token that closes it, if there is one."""
        after = self.render([QUESTION, REPLY]).rpartition(PROBE)[2]
        # A token that closes a thought as well would stop generation before the answer.
        inside = self.probe([QUESTION, {**REPLY, "reasoning_content": PROBE}]).split(PROBE)[1:-1]
        tokens = [token for token in self.special_tokens if token in after]
        tokens = [token for token in tokens if token not in "".join(inside)] or tokens
        ends = [after.index(token) + len(token) for token in tokens]
        return after[: min(ends)] if ends else after.rstrip()

    def without_opening(self, prompt: str, reply: str) -> str:
        """A generated reply, less the space that some templates write between their cue and its content."""
        cue, opening = self._opening
        return reply.removeprefix(opening) if prompt.endswith(cue) else reply

    @cached_property
    def _opening(self) -> tuple[str, str]:
        prompt, whole = self.render([QUESTION], to_reply=True), self.render([QUESTION, REPLY])
        opening = whole.partition(PROBE)[0].removeprefix(prompt)
        return prompt.rpartition("?")[2], opening if opening.isspace() else ""

    @cached_property
    def end_of_turn(self) -> str | None:
        return max((token for token in self.special_tokens if self.ending.endswith(token)), key=len, default=None)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {token.content: index for index, token in added if token.special and token.content.strip()}

    @cached_property
    def written_tokens(self) -> dict[str, int]:
        """The added tokens that the template writes. Some build theirs from parts, so its output is searched too."""
        system, result = {"role": "system", "content": "?"}, {"role": "tool", "content": "?"}
        dialogues = [QUESTION, REPLY], [system, QUESTION, REPLY], [QUESTION, REPLY, result, REPLY]
        text = "\n".join([self.source, *map(self.probe, map(list, dialogues))])
        added = {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items()}
        return {token: index for token, index in added.items() if re.match(r"[^\w\s].+\W$", token) and token in text}

    def stop_ids(self, model: object) -> list[int]:
        """The tokens at which a trained reply ends, and those at which the model stopped before."""
        own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        end_of_turn = [] if self.end_of_turn is None else [self.special_tokens[self.end_of_turn]]
        ids = [self.tokenizer.eos_token_id, *end_of_turn, *([own] if isinstance(own, int) else own or [])]
        return list(dict.fromkeys(ids))


def with_defaults(template: str, kwargs: Kwargs) -> str:
    """A template whose variables have these values unless a caller gives others, in any server of an export."""
    for name, value in kwargs.items():
        line = f"{_DEFAULT_MARK.format(name)}{{%- set {name} = {name} if {name} is defined else {value!r} %}}"
        template = line + "\n" + re.sub(f"{re.escape(_DEFAULT_MARK.format(name))}.*\n", "", template)
    return template


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def builtin_template(tokenizer: PreTrainedTokenizerBase) -> str:
    adds_start_token = tokenizer.bos_token_id is not None and tokenizer.bos_token_id in start_ids(tokenizer)
    return "{{- bos_token -}}" + BUILTIN if adds_start_token else BUILTIN


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that the tokenizer puts before a plain text."""
    plain, dressed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next((i for i in range(len(dressed)) if dressed[i : i + len(plain)] == plain), 0)
    return dressed[:start]
