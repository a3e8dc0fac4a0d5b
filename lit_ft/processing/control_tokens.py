"""Keeps a message from forging the tokens that structure a dialogue."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from lit_ft.processing.chat import Chat, any_of

# The plain word that stands in for a control token inside a message. It holds the token's id.
_STAND_IN = re.compile(r"Zq7token(\d+)qZ")


class UnencodableText(ValueError):
    """Says why a text that quotes a control token can't be tokenized. The message has no subject."""


class ControlTokens:
    """The tokens that structure a dialogue, such as `<|im_end|>`, and the means to keep them out of messages.

    A message that quotes one must not be encoded as that token. So the quote is replaced by a stand-in word while the
    template renders the dialogue, and each stand-in is then encoded as the ordinary characters of its token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, ids: Mapping[str, int]) -> None:
        self.tokenizer = tokenizer
        self.ids = ids
        """The id of each control token, by its text."""
        self.pattern = any_of(ids)
        """A regular expression that matches the text of any control token."""
        self._token_of_id = {token_id: token for token, token_id in ids.items()}

    def escape(self, value: object, escaped_tokens: set[str], allowed: Sequence[str] = ()) -> Any:
        """Return a copy of a text, list or mapping in which stand-ins replace the control tokens that aren't `allowed`.

        Each token that was replaced is added to `escaped_tokens`.
        """

        def stand_in_for(match: re.Match[str]) -> str:
            token = match[0]
            if token in allowed:
                return token
            escaped_tokens.add(token)
            return f"Zq7token{self.ids[token]}qZ"

        def escape_nested(nested: object) -> object:
            if isinstance(nested, str):
                return self.pattern.sub(stand_in_for, nested)
            if isinstance(nested, Mapping):
                return {escape_nested(key): escape_nested(child) for key, child in nested.items()}
            if isinstance(nested, list | tuple):
                return [escape_nested(child) for child in nested]
            return nested

        return escape_nested(value)

    def unescape(self, text: str) -> str:
        """Return a text with each stand-in replaced by the text of its control token."""
        return _STAND_IN.sub(lambda match: self._token_of_id.get(int(match[1]), match[0]), text)

    def encode(self, text: str) -> list[int]:
        """Tokenize a text that may have stand-ins, adding no special tokens."""
        if has_stand_in(text):
            return self.encode_with_stand_ins(text)
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_with_stand_ins(self, text: str) -> list[int]:
        """Tokenize a text, writing each stand-in as the ordinary characters of its control token."""
        # transformers marks the tokens to spell out with two private-use characters. Marking no token at all changes
        # the text only if it has those characters itself.
        if mark_control_tokens(text, any_of(())) != text:
            raise UnencodableText(
                "has both a control token and the character U+F0000 or U+F0001, which can't be encoded"
            )

        marked_text = _STAND_IN.sub(lambda match: mark_control_tokens(self.unescape(match[0]), self.pattern), text)
        try:
            return encode_marked_chat(self.tokenizer, marked_text)
        except ValueError:
            raise UnencodableText(
                "has a control token in a message, and the tokenizer can't write that as text"
            ) from None


def control_tokens_of(chat: Chat, stop_ids: Sequence[int], markers: Iterable[str]) -> ControlTokens:
    """Return the tokens that a message must not forge: those that the template writes, and the start, end and pad ones.

    The `markers` of images and of reasoning are not among them, since messages are meant to hold those.
    """
    tokenizer = chat.tokenizer
    added_tokens = tokenizer.added_tokens_decoder
    control_ids = dict(chat.markup_tokens)
    for token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *stop_ids):
        if token_id in added_tokens:
            control_ids[added_tokens[token_id].content] = token_id

    for marker in markers:
        control_ids.pop(marker, None)
    return ControlTokens(tokenizer, control_ids)


def has_stand_in(text: str) -> bool:
    """Return whether a text holds a word that `ControlTokens.escape` writes."""
    return _STAND_IN.search(text) is not None
