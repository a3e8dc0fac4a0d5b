"""What every row becomes, whatever its format."""

from dataclasses import dataclass, field
from typing import Any

from lit_ft.common.batch import Encoded
from lit_ft.processing.chat import Message


class RowError(ValueError):
    """Why one row can't be used. Whoever knows the row's place turns this into a message for the user."""


@dataclass
class Example:
    """A dialogue, a text or tokens."""

    id: str | int = ""
    messages: list[Message] = field(default_factory=list)
    """In OpenAI's form. Every assistant message is trained, unless its `weight` is 0."""
    tools: list[Any] | None = None
    text: str | None = None
    images: list[Any] = field(default_factory=list)
    """One for each marker in the messages: as the row gave them, and then as pictures."""
    image_texts: list[str] = field(default_factory=list)
    """What the model's processor writes for each."""
    is_completion: bool = False
    """A prompt and its completion, which need no template if the model has none."""
    answers: list[tuple[str, list[Message]]] = field(default_factory=list)
    """Continuations of `messages` that a loss compares, each with its role."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: Encoded | None = None
    """The ids and labels of a row that comes tokenized."""

    role: str = ""
    """`chosen` or `rejected`, if the row is one answer with a verdict."""
    choices: list[tuple[str, bool]] = field(default_factory=list)
    """Continuations of `text`, and whether each is the right one."""
    is_cut_off: bool = False
    """Whether its last reply or its text stops short, so that it must not be trained to end there."""
    is_templated: bool = False
    """Whether its prompt has been through the chat template already."""

    @property
    def kind(self) -> str:
        return "pairs" if self.answers else "choices" if self.choices else "verdicts" if self.role else "examples"
