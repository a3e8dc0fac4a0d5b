"""Defines `Example`, the common form that a row of any format takes before it is tokenized."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_ft.common.batch import Encoded, FieldValue
from lit_ft.processing.chat import Message, Tool


class RowError(ValueError):
    """Says why one row can't be used.

    The message names no place. A caller that knows the file and the row's number adds them for the user.
    """


class Prefill(NamedTuple):
    """The start of a reply that belongs to the prompt, and so is not trained."""

    message_index: int
    text: str


@dataclass
class Example:
    """One row of data as a dialogue (`messages`), a plain text (`text`) or ready token ids (`tokens`)."""

    id: str | int = ""
    messages: list[Message] = field(default_factory=list)
    """The dialogue, in OpenAI's form. Every assistant message is trained, unless its `weight` is 0."""
    tools: list[Tool] | None = None
    """The tools that the assistant may call."""
    text: str | None = None
    """A plain text to train on, or the question of a multiple-choice row."""
    images: list[Any] = field(default_factory=list)
    """An image for each `<image>` marker in the messages: as the row gave it, and a `LazyImage` once it is read."""
    image_texts: list[str] = field(default_factory=list)
    """For each image, the text of the image tokens that the model's processor writes in place of its marker."""
    is_completion: bool = False
    """Whether the messages are a prompt and its completion, which need no chat template if the model has none."""
    answers: list[list[Message]] = field(default_factory=list)
    """For a row of preferences, the messages of each continuation of `messages`, with the best first."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    """For each preference pair, the indices of its chosen and its rejected answer. Tied answers make none."""
    prefill: Prefill | None = None
    """The start of one reply that the prompt gave. The encoder sets this when it joins that with its continuation."""
    template_kwargs: dict[str, object] = field(default_factory=dict)
    """The row's own variables for the chat template, such as `enable_thinking`."""
    tokens: Encoded | None = None
    """The ids and labels of a row that comes tokenized."""

    role: str = ""
    """`chosen` or `rejected`, if the row is an unpaired preference: one answer that is labelled good or bad."""
    fields: dict[str, FieldValue] = field(default_factory=dict)
    """What a classifier's loss reads of the row: its `label`, or a pair's `margin`."""
    choices: list[tuple[str, bool]] = field(default_factory=list)
    """For a multiple-choice row, each continuation of `text` and whether it is the right one."""
    is_cut_off: bool = False
    """Whether the last reply or the text stops short, so that the model must not be trained to end there."""
    is_templated: bool = False
    """Whether the prompt has been through the chat template already."""
    defect: str | None = None
    """Why the row can't be trained on or scored, although its prompt can be answered."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """The warnings for the user about how the row was read: an action, and its cause."""

    @property
    def kind(self) -> str:
        """The kind of row: `pairs`, `choices`, `verdicts` (unpaired preferences) or plain `examples`."""
        if self.answers:
            return "pairs"
        if self.choices:
            return "choices"
        if self.role:
            return "verdicts"
        return "examples"
