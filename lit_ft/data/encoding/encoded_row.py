"""Defines `EncodedRow`, the result of encoding one row, and builds one from tokenized prompts and replies."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from lit_ft.common.batch import IGNORE, Encoded, Group, Query
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.processing.images import LazyImage


class TooLong(RowError):
    """A row has more tokens than `data.max_length` allows, and can't or mustn't be cut."""


@dataclass
class EncodedRow:
    """The token ids and labels of one row, with its prompt for generation and any warnings about it."""

    groups: list[Group] = field(default_factory=list)
    """The sequences to train on. A group is a single sequence, or the several that a loss compares."""
    prompt: Encoded | None = None
    """What generation is given: everything before the last reply."""
    prompt_text: str = ""
    untemplated_prompt: str | None = None
    """The prompt as the row has it, if that is one text. It is only set for rows that are answered."""
    target: str | None = None
    """The text of the last reply, with which a generated answer is compared."""
    request: dict[str, object] = field(default_factory=dict)
    """What a prediction records of a dialogue: the `input` messages, any `tools`, and the reply's `target_calls`."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """The warnings for the user: what was done with the row, such as `cut`, and why."""
    unused_fields: list[str] = field(default_factory=list)
    """The fields inside the row's columns that were not encoded, such as `user.name`, to warn of."""
    used_template: bool = False
    is_partly_tokenized: bool = False
    """Whether the text is so far past `max_length` that the rest was not tokenized."""
    images: list[LazyImage] = field(default_factory=list)
    columns: dict[str, object] = field(default_factory=dict)
    """The cells that the objective asks for, which each of the row's sequences carries too."""

    def as_query(self, row_id: str | int) -> Query:
        """Return the row as generation sees it. Its number in a set is not known here, and is 0."""
        request = json.dumps(self.request, ensure_ascii=False, default=str) if self.request else None
        return Query(0, row_id, self.prompt_text, self.target, request, self.untemplated_prompt)


class Exchange(NamedTuple):
    """One tokenized reply, with the whole prompt that comes before it."""

    prompt_text: str
    prompt_ids: list[int]
    reply_ids: list[int]
    """The tokens to train, including the one that ends the reply. It is empty if there is nothing to train."""
    target: str | None
    """The reply's text, with which a generated answer is compared."""


def append_exchange(sequences: list[Encoded], exchange: Exchange, row_id: str | int) -> None:
    """Add a reply to the last sequence if its prompt continues that sequence's tokens, and else to a new sequence.

    Only the reply's tokens get labels. A prompt fails to continue them if the chat template rewrites earlier turns.
    """
    continues_last = sequences and exchange.prompt_ids[: len(sequences[-1].input_ids)] == sequences[-1].input_ids
    if not continues_last:
        sequences.append(Encoded(row_id, [], []))
    sequence = sequences[-1]

    new_prompt_tokens = len(exchange.prompt_ids) - len(sequence.input_ids)
    sequence.labels += [IGNORE] * new_prompt_tokens + exchange.reply_ids
    sequence.input_ids = exchange.prompt_ids + exchange.reply_ids
    if sequence.labels:
        sequence.labels[0] = IGNORE  # no token comes before the first to predict it


def build_row(
    example: Example, sequences: list[Encoded], last_exchange: Exchange, is_partly_tokenized: bool
) -> EncodedRow:
    """Return a row that has each sequence as a group of its own, and the last exchange's prompt for generation."""
    return EncodedRow(
        groups=[[sequence] for sequence in sequences],
        prompt=prompt_sequence(example.id, last_exchange.prompt_ids),
        prompt_text=last_exchange.prompt_text,
        target=last_exchange.target,
        is_partly_tokenized=is_partly_tokenized,
        images=example.images,
    )


def prompt_sequence(row_id: str | int, ids: list[int]) -> Encoded | None:
    """Return a prompt's ids as a sequence in which nothing is trained, or None if the prompt is empty."""
    if not ids:
        return None
    return Encoded(row_id, ids, [IGNORE] * len(ids))
