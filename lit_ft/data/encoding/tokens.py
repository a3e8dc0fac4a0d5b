"""Text to ids: each stretch once, in bounded memory, and with users' text as text."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import any_of

_AT_ONCE = 2**20  # characters; a tokenizer takes over a hundred bytes for each
_STAND_IN = re.compile(r"Zq7token(\d+)qZ")


class ControlTokens:
    """The tokens that structure a dialogue. In a message, each gives way to a plain word until it is encoded."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ids: Mapping[str, int]) -> None:
        self.tokenizer, self.ids, self.pattern = tokenizer, ids, any_of(ids)
        self._names = {index: token for token, index in ids.items()}

    def escaped(self, value: Any, found: set[str], allowed: Sequence[str] = ()) -> Any:
        """Nested values with stand-ins for control tokens, which are added to `found`."""

        def stand_in(token: re.Match[str]) -> str:
            if token[0] in allowed:
                return token[0]
            found.add(token[0])
            return f"Zq7token{self.ids[token[0]]}qZ"

        def walk(item: Any) -> Any:
            if isinstance(item, str):
                return self.pattern.sub(stand_in, item)
            if isinstance(item, Mapping):
                return {walk(key): walk(inner) for key, inner in item.items()}
            return [walk(inner) for inner in item] if isinstance(item, list | tuple) else item

        return walk(value)

    def restored(self, text: str) -> str:
        return _STAND_IN.sub(lambda word: self._names.get(int(word[1]), word[0]), text)

    def encode(self, text: str) -> list[int]:
        """With each stand-in as the ordinary characters of its token."""
        if mark_control_tokens(text, any_of(())) != text:
            raise RowError("has both a control token and the character U+F0000 or U+F0001, which can't be encoded")
        marked = _STAND_IN.sub(lambda word: mark_control_tokens(self.restored(word[0]), self.pattern), text)
        try:
            return encode_marked_chat(self.tokenizer, marked)
        except ValueError:
            raise RowError("has a control token in a message, and the tokenizer can't write that as text") from None


class Tokenization:
    """For the texts of one row, which mostly begin alike. Each is tokenized from the last control token it shares."""

    def __init__(self, control: ControlTokens, limit: int | None = None, has_stand_ins: bool = False) -> None:
        self._control, self._limit, self._has_stand_ins = control, limit, has_stand_ins
        self.stopped_early = False
        """Whether a very long text was left unfinished, once it had passed the limit."""
        self._text, self._ids = "", list[int]()
        self._anchors: list[tuple[int, int, int]] = []
        """For each control token of the last text: its start, its end and its index among the ids."""

    def __call__(self, text: str) -> list[int]:
        shared = bisect.bisect(self._anchors, False, key=lambda anchor: not text.startswith(self._text[: anchor[1]]))
        start, _, index = self._anchors[shared - 1] if shared else (0, 0, 0)
        ids = self._encode(text[start:])
        if shared and ids[:1] != [self._ids[index]]:
            shared, start, index, ids = 0, 0, 0, self._encode(text)
        del self._anchors[max(0, shared - 1) :]
        tokens, known = list(self._control.pattern.finditer(text, start)), self._control_ids
        places = [at for at, token in enumerate(ids, index) if token in known] if tokens else []
        if len(places) == len(tokens):
            self._anchors += [(*token.span(), at) for token, at in zip(tokens, places, strict=True)]
        self._text, self._ids = text, self._ids[:index] + ids
        return self._ids

    def after(self, prompt_text: str, prompt: list[int], text: str) -> list[int]:
        """The tokens of `text` as they follow the prompt, never merged with the prompt's last token."""
        if (ids := self(prompt_text + text))[: len(prompt)] == prompt:
            return ids[len(prompt) :]
        return self._following(text, "\n", "#")

    @cached_property
    def _control_ids(self) -> set[int]:
        return set(self._control.ids.values())

    def _following(self, text: str, *contexts: str) -> list[int]:
        """Alone, some tokenizers would put a space before the text."""
        for context in contexts:
            before, ids = self._encode(context), self._encode(context + text)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        if len(text) > _AT_ONCE:
            return self._in_pieces(text)
        try:
            if self._has_stand_ins and _STAND_IN.search(text):
                return self._control.encode(text)
            return self._control.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except TypeError:
            raise RowError("the text has half of a Unicode character (a lone surrogate)") from None

    def _in_pieces(self, text: str) -> list[int]:
        ids, numbers = list[int](), list(range(len(self._control.tokenizer)))  # each id is then one object
        for piece in _pieces(text):
            if self._limit is not None and len(ids) > self._limit:
                self.stopped_early = True
                break
            ids += map(numbers.__getitem__, self._following(piece, "a", "\n") if ids else self._encode(piece))
        return ids


def _pieces(text: str) -> Iterator[str]:
    """Cut where tokenizers cut anyway: before a space between words, or else before a line."""
    start, size = 0, _AT_ONCE // 8
    while start < len(text):
        cuts = (re.compile(cut).search(text, start + size, start + 2 * size) for cut in (r"\b \b", r"(?<=\n)\w"))
        stop = next((cut.start() for cut in cuts if cut), start + 2 * size)
        yield text[start:stop]
        start = stop
