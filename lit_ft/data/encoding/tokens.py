"""Tokenizes text without repeating work, in bounded memory, and without letting a message forge control tokens."""

import bisect
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.chat import start_ids
from lit_ft.processing.control_tokens import ControlTokens, UnencodableText, has_stand_in

# A tokenizer takes over a hundred bytes of memory for each character, so a longer text is tokenized in pieces.
_MAX_CHARACTERS_AT_ONCE = 2**20
_MIN_PIECE_CHARACTERS = _MAX_CHARACTERS_AT_ONCE // 8
# Where tokenizers split a text anyway, the best first: before a space between words, and before a line.
_PIECE_BOUNDARIES = (re.compile(r"\b \b"), re.compile(r"(?<=\n)\w"))


class BoundaryTokens:
    """Adds a tokenizer's start and end tokens (BOS and EOS) to ids that don't have them yet."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._start_ids = start_ids(tokenizer)

    def with_start(self, ids: list[int]) -> list[int]:
        """Return the ids, beginning with whatever tokens the tokenizer puts before a plain text."""
        if ids[: len(self._start_ids)] == self._start_ids:
            return ids
        return self._start_ids + ids

    def with_end(self, ids: list[int]) -> list[int]:
        """Return the ids, ending in the end-of-sequence token."""
        eos_id = self._tokenizer.eos_token_id
        if ids[-1:] == [eos_id]:
            return ids
        return [*ids, eos_id]


class _Anchor(NamedTuple):
    """A control token of a tokenized text. No token spans one, so tokenizing can start again there."""

    text_start: int
    """The index of the token's first character in the text."""
    text_end: int
    position: int
    """The token's index among the text's ids."""


class IncrementalTokenizer:
    """Tokenizes the texts of one row, and reuses the ids of the previous text as far as the next one begins alike.

    Each prompt of a dialogue repeats the text before it, so tokenizing each one whole would take quadratic time.

    Args:
        control_tokens: The tokenizer, with the tokens at which tokenizing can start again.
        token_limit: The number of tokens after which the rest of a very long text is not worth tokenizing.
        has_stand_ins: Whether the texts may hold the stand-ins of `ControlTokens.escape`.
    """

    def __init__(
        self, control_tokens: ControlTokens, token_limit: int | None = None, has_stand_ins: bool = False
    ) -> None:
        self._control_tokens = control_tokens
        self._token_limit = token_limit
        self._has_stand_ins = has_stand_ins
        self.stopped_early = False
        """Whether a very long text was left unfinished, once it had passed the limit."""

        self._previous_text = ""
        self._previous_ids: list[int] = []
        self._anchors: list[_Anchor] = []
        """The control tokens of the previous text, in order."""

    def encode(self, text: str) -> list[int]:
        """Return a text's ids, tokenizing only from the last control token that it shares with the previous text."""
        shared_anchors = self._count_shared_anchors(text)
        text_start = 0
        reused_tokens = 0
        if shared_anchors:
            text_start, _, reused_tokens = self._anchors[shared_anchors - 1]
        new_ids = self._encode_whole(text[text_start:])

        if shared_anchors and new_ids[:1] != [self._previous_ids[reused_tokens]]:
            # The tokenizer treats the start of a text specially, as by adding a space, so nothing can be reused.
            shared_anchors = text_start = reused_tokens = 0
            new_ids = self._encode_whole(text)

        # The last shared anchor is the first of the new ids, and so is found again.
        del self._anchors[max(0, shared_anchors - 1) :]
        self._anchors += self._find_anchors(text, text_start, new_ids, reused_tokens)
        self._previous_text = text
        self._previous_ids = self._previous_ids[:reused_tokens] + new_ids
        return self._previous_ids

    def encode_continuation(self, prompt_text: str, prompt_ids: list[int], text: str) -> list[int]:
        """Return the ids of a text as it follows a prompt, never merged with the prompt's last token.

        `prompt_ids` are what `encode` gave for `prompt_text`. Generation starts from those, so training must too.
        """
        ids = self.encode(prompt_text + text)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self._encode_mid_text(text, dummy_prefixes=("\n", "#"))

    def _count_shared_anchors(self, text: str) -> int:
        """Count the previous text's control tokens that lie wholly in the start which `text` has in common with it."""

        def is_past_shared_start(anchor: _Anchor) -> bool:
            return not text.startswith(self._previous_text[: anchor.text_end])

        return bisect.bisect(self._anchors, False, key=is_past_shared_start)

    def _find_anchors(self, text: str, text_start: int, ids: list[int], first_position: int) -> list[_Anchor]:
        """Pair the control tokens in `text[text_start:]` with those among its `ids`, which begin at `first_position`.

        There are no anchors if the two counts differ, since the pairs would then be in doubt.
        """
        matches = list(self._control_tokens.pattern.finditer(text, text_start))
        if not matches:
            return []

        control_ids = self._control_ids
        positions = [position for position, token_id in enumerate(ids, first_position) if token_id in control_ids]
        if len(positions) != len(matches):
            return []
        return [_Anchor(*match.span(), position) for match, position in zip(matches, positions, strict=True)]

    @cached_property
    def _control_ids(self) -> set[int]:
        return set(self._control_tokens.ids.values())

    def _encode_mid_text(self, text: str, dummy_prefixes: Sequence[str]) -> list[int]:
        """Return the ids of a text that continues another, without the space that some tokenizers put before a text.

        The text is tokenized behind the first of the dummy prefixes that doesn't merge with it.
        """
        for prefix in dummy_prefixes:
            prefix_ids = self._encode_whole(prefix)
            ids = self._encode_whole(prefix + text)
            if ids[: len(prefix_ids)] == prefix_ids:
                return ids[len(prefix_ids) :]
        return self._encode_whole(text)

    def _encode_whole(self, text: str) -> list[int]:
        """Tokenize a text from its start, reusing nothing and adding no special tokens."""
        if len(text) > _MAX_CHARACTERS_AT_ONCE:
            return self._encode_in_pieces(text)
        try:
            if self._has_stand_ins and has_stand_in(text):
                return self._control_tokens.encode_with_stand_ins(text)
            return self._control_tokens.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except UnencodableText as error:
            raise RowError(str(error)) from None
        except TypeError:
            raise RowError("the text has half of a Unicode character (a lone surrogate)") from None

    def _encode_in_pieces(self, text: str) -> list[int]:
        """Tokenize a very long text a piece at a time, and stop once the ids have passed the token limit."""
        # Looking each id up here makes equal ids one Python object, so that a token costs only a pointer.
        shared_ints = list(range(len(self._control_tokens.tokenizer)))
        ids: list[int] = []
        for piece in _split_into_pieces(text):
            if self._token_limit is not None and len(ids) > self._token_limit:
                self.stopped_early = True
                break
            piece_ids = self._encode_mid_text(piece, dummy_prefixes=("a", "\n")) if ids else self._encode_whole(piece)
            ids += map(shared_ints.__getitem__, piece_ids)
        return ids


def _split_into_pieces(text: str) -> Iterator[str]:
    """Yield a long text in pieces of a bounded size, cut if possible where a tokenizer would split it anyway."""
    start = 0
    while start < len(text):
        stop = start + 2 * _MIN_PIECE_CHARACTERS
        for boundary in _PIECE_BOUNDARIES:
            if match := boundary.search(text, start + _MIN_PIECE_CHARACTERS, stop):
                stop = match.start()
                break
        yield text[start:stop]
        start = stop
