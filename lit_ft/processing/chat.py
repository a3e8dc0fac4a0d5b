"""A tokenizer's chat template, and what can be learnt about it by rendering a probe."""

import re
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lit_ft.processing.images import MARKER

Message = dict[str, Any]

BUILTIN = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
_BUILTIN_MARK = "lit-ft's built-in template"
# For templates that print the date. With the real one, a run could not be resumed the next day.
_DATE = "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdbBaAHMS")
_FIXED_DATE = "{%- macro strftime_now(format) -%}{{ format | replace('%-', '%')" + _DATE + " }}{%- endmacro %}"
PROBE = "Zq7probe7qZ"


class Chat:
    """Renders dialogues under the tokenizer's template, or under the built-in one if it has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, takes_images: bool = False) -> None:
        self.tokenizer, self.takes_images = tokenizer, takes_images
        self.template = tokenizer.chat_template or builtin_template(tokenizer)
        self.is_builtin = _BUILTIN_MARK in self.template

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, to_reply: bool = False) -> str:
        if self._needs_parts or self.takes_images:
            messages = [{**message, "content": self._as_parts(message["content"])} for message in messages]
        return self._apply(messages, tools, to_reply)

    def _as_parts(self, content: str) -> str | list[Any]:
        if not (self.takes_images and MARKER in content):
            return [{"type": "text", "text": content}] if self._needs_parts else content
        # LLaVA's files set a marker off with a newline, and templates write their own.
        parts = re.split(f"({MARKER})", re.sub(f"{MARKER}\n|\n{MARKER}$", MARKER, content))
        return [{"type": "image"} if part == MARKER else {"type": "text", "text": part} for part in parts if part]

    def _apply(self, messages: list[Message], tools: list[Any] | None, to_reply: bool) -> str:
        template = self.template if isinstance(self.template, str) else self.tokenizer.get_chat_template(tools=tools)
        template = _FIXED_DATE + template if "strftime_now" in template else template
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=template,
            add_generation_prompt=to_reply,
            tokenize=False,
        )

    @cached_property
    def _needs_parts(self) -> bool:
        """Templates of vision models often print nothing for content that is a plain string."""
        try:
            return PROBE not in self._apply([{"role": "user", "content": PROBE}], None, True)
        except Exception:  # a template is a program, and may raise anything
            return True

    @cached_property
    def ending(self) -> str:
        """What the template writes after a reply, up to the special token that closes it, if there is one."""
        text = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}])
        after = text.rpartition(PROBE)[2]
        ends = [after.index(token) + len(token) for token in self.special_tokens if token in after]
        return after[: min(ends)] if ends else after.rstrip()

    def without_opening(self, prompt: str, reply: str) -> str:
        """A generated reply, less the space that some templates write between their cue and its content."""
        cue, opening = self._opening
        return reply.removeprefix(opening) if prompt.endswith(cue) else reply

    @cached_property
    def _opening(self) -> tuple[str, str]:
        question = [{"role": "user", "content": "?"}]
        prompt, whole = (
            self.render(question, to_reply=True),
            self.render([*question, {"role": "assistant", "content": PROBE}]),
        )
        opening = whole.partition(PROBE)[0].removeprefix(prompt)
        return prompt.rpartition("?")[2], opening if opening.isspace() else ""

    @cached_property
    def end_of_turn(self) -> str | None:
        return max((token for token in self.special_tokens if self.ending.endswith(token)), key=len, default=None)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {token.content: index for index, token in added if token.special and token.content.strip()}

    def stop_ids(self, model: object) -> list[int]:
        """The tokens at which a trained reply ends, and those at which the model stopped before."""
        own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        end_of_turn = [] if self.end_of_turn is None else [self.special_tokens[self.end_of_turn]]
        ids = [self.tokenizer.eos_token_id, *end_of_turn, *([own] if isinstance(own, int) else own or [])]
        return list(dict.fromkeys(ids))


def builtin_template(tokenizer: PreTrainedTokenizerBase) -> str:
    adds_start_token = tokenizer.bos_token_id is not None and tokenizer.bos_token_id in start_ids(tokenizer)
    return "{{- bos_token -}}" + BUILTIN if adds_start_token else BUILTIN


def start_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that the tokenizer puts before a plain text."""
    plain, dressed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = next((i for i in range(len(dressed)) if dressed[i : i + len(plain)] == plain), 0)
    return dressed[:start]
