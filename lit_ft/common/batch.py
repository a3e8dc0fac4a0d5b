"""The types that go from the data to the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.errors import UsageError

IGNORE = -100
"""The label of a token that is not trained."""
BLANK = "?"
"""In the text of a query that is to be filled in, it stands for one token."""
MAIN = "loss"
"""The stream of the sequences that the model's own objective is given."""

Tensors = dict[str, Any]
"""A model's inputs by name: `input_ids`, `attention_mask` and any others. A collator's result has `labels` too."""
FieldValue = float | Sequence[float]
"""A value that only the loss reads: a number, a list of numbers for the sequence, or one number for each token."""


@dataclass
class Encoded:
    """One sequence of tokens, as a collator receives it."""

    id: str | int
    input_ids: list[int]
    labels: list[int]
    """`input_ids` where they are trained and -100 elsewhere, not shifted."""
    extras: dict[str, list[int]] = field(default_factory=dict)
    """Further inputs with one value for each token, such as `position_ids`."""
    images: list[Any] = field(default_factory=list)
    """Its images. The extra `image_keys` has an image's key at each of its tokens, and 0 elsewhere."""
    role: str = ""
    """`chosen` or `rejected`, if it is one of the answers to a prompt."""
    fields: dict[str, FieldValue] = field(default_factory=dict)
    """Values that only the loss reads, through `Batch.sequence_field` or `Batch.token_field`. The model gets none."""
    columns: dict[str, object] = field(default_factory=dict)
    """The cells of its row that `Objective.columns` asks for, as JSON values. They are in no hash of the data."""


Group = list[Encoded]
"""The sequences of a row that a loss compares, or else a single one. It is never split between ranks or passes."""


@dataclass
class Batch:
    """Right-padded sequences: one rank's share of a step, or a part of that. It stays on the host."""

    inputs: Tensors
    labels: Tensor
    groups: np.ndarray
    """For each sequence, the number of its group. Those of a group are adjacent."""
    roles: np.ndarray
    streams: np.ndarray
    """For each sequence, the name of the objective that it is there for, or "" for a filler."""
    step_totals: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each stream, the `totals` of the whole optimizer step, over all micro-batches and ranks."""
    fields: Sequence[dict[str, FieldValue]] = ()
    """For each sequence, its `Encoded.fields`. It is empty if no sequence has any."""

    mismatched: "Batch | None" = None
    """With a step's first micro-batch of verdicts: this rank's share of its prompts, each with another row's answer."""

    @classmethod
    def of(cls, collated: Tensors, groups: Sequence[Group] | None = None, streams: Sequence[str] | None = None) -> Self:
        """Without `groups`, each sequence is one. Without `streams`, all belong to the main one."""
        inputs = {name: value for name, value in collated.items() if name != "labels"}
        roles = [[""]] * len(inputs["input_ids"]) if groups is None else [[s.role for s in own] for own in groups]
        numbers = np.repeat(np.arange(len(roles)), [len(own) for own in roles])
        own_streams = np.array(streams or [MAIN] * len(roles))[numbers]
        fields = [sequence.fields for group in groups or () for sequence in group]
        return cls(
            inputs, collated["labels"], numbers, np.concatenate(roles), own_streams, {}, fields if any(fields) else ()
        )

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, *_: object, **__: object) -> Self:
        """Lightning calls this. The packed row is worked out on the host, and only that is sent to the device."""
        return self

    @property
    def trained(self) -> Tensor:
        """For each sequence and position, whether the next token is trained."""
        return torch.nn.functional.pad(self.labels[:, 1:] != IGNORE, (0, 1))

    @property
    def targets(self) -> Tensor:
        """The trained tokens, one sequence after another."""
        return self.labels[:, 1:][self.labels[:, 1:] != IGNORE]

    @property
    def chosen(self) -> list[int]:
        """The indices of the preferred answers. Of pairs, the n-th belongs with the n-th of `rejected`."""
        return np.flatnonzero(self.roles == "chosen").tolist()

    @property
    def rejected(self) -> list[int]:
        return np.flatnonzero(self.roles == "rejected").tolist()

    @property
    def totals(self) -> dict[str, int]:
        return totals_of(self.trained.sum(1).numpy(), self.roles, len(np.unique(self.groups)))

    def sequence_field(self, name: str) -> Tensor:
        """Return a field's value for each sequence, on the host: (sequences,), or (sequences, size) for lists."""
        return torch.tensor(self._field_values(name))

    def token_field(self, name: str) -> Tensor:
        """Return a per-token field's values at the trained tokens, on the host and in the order of `targets`."""
        values = torch.zeros(self.labels.shape)
        for index, token_values in enumerate(self._field_values(name)):
            kept = torch.tensor(token_values)[: self.labels.shape[1]]  # the sequence may have been cut
            values[index, : len(kept)] = kept
        return values[:, 1:][self.labels[:, 1:] != IGNORE]

    def _field_values(self, name: str) -> list[FieldValue]:
        values = [fields[name] for fields in self.fields if name in fields]
        if len(values) != len(self):
            raise UsageError(f"The objective reads the field {name!r}, which not every sequence has.")
        return values

    def select(self, sequences: Sequence[int] | np.ndarray) -> Self:
        """Some of the sequences, with no more padding than they need."""
        index = np.asarray(sequences, dtype=int)
        width = max(self.inputs["attention_mask"][index].sum(1).tolist(), default=1)
        inputs, labels = select_inputs(self.inputs, index.tolist(), width), self.labels[index, :width]
        per_sequence = {name: getattr(self, name)[index] for name in ("groups", "roles", "streams")}
        fields = [self.fields[sequence] for sequence in index] if self.fields else ()
        return replace(self, inputs=inputs, labels=labels, fields=fields, **per_sequence)

    def filler(self) -> Self:
        """One token that trains nothing, for a rank that has fewer passes than another."""
        inputs: Tensors = {
            name: value.new_zeros(1, 1, *value.shape[2:]) for name, value in per_token(self.inputs).items()
        }
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if len(self):
            inputs["input_ids"] += plain_token(self.inputs)
            inputs = select_inputs(self.inputs, [0], 1) | inputs
        nothing = np.array([""])
        return type(self)(inputs, torch.tensor([[IGNORE]]), np.array([0]), nothing, nothing, self.step_totals)


def totals_of(trained: np.ndarray, roles: np.ndarray, rows: int) -> dict[str, int]:
    """What a loss may be divided by, from each sequence's count of trained tokens and its role."""
    chosen, rejected = (int((roles == role).sum()) for role in ("chosen", "rejected"))
    tokens = {"tokens": int(trained.sum()), "chosen_tokens": int(trained[roles == "chosen"].sum())}
    return {**tokens, "rows": rows, "pairs": len(roles) - rows, "chosen": chosen, "rejected": rejected}


def per_token(inputs: Tensors) -> Tensors:
    """The inputs that have a value for each token. Two tokens can be shared only if they agree in all of them."""
    shape = inputs["input_ids"].shape
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.shape[:2] == shape and name not in ("labels", "attention_mask")
    }


def plain_token(inputs: Tensors) -> Tensor:
    """A token of the batch's text, to pad with. A pad token's embedding may be zero, which gives some models NaN."""
    is_text = inputs["attention_mask"].bool() & (inputs.get("image_keys", 0) == 0)
    first = is_text.flatten().int().argmax(keepdim=True)
    return (inputs["input_ids"] * is_text).flatten()[first]


def select_inputs(inputs: Tensors, sequences: list[int], width: int) -> Tensors:
    shape = inputs["input_ids"].shape

    def part(value: object) -> object:
        if isinstance(value, list):
            return [value[sequence] for sequence in sequences]
        if isinstance(value, Tensor):
            return value[sequences, :width] if value.shape[:2] == shape else value[sequences]
        return value

    return {name: part(value) for name, value in inputs.items()}


class Query(NamedTuple):
    """A row that generation is to answer."""

    number: int
    """Its index among the queries of its set."""
    id: str | int
    prompt: str
    target: str | None
    request: str | None = None
    """For a dialogue, the JSON of what was asked."""


@dataclass
class EvalBatch:
    """One rank's share of a round of evaluation: sequences to score, prompts to answer, or both."""

    set: str
    rows: str = "examples"
    """The kind of its set's rows."""
    in_overall_loss: bool = True
    scored: Batch | None = None
    prompts: Tensors | None = None
    """Left-padded prompts: one for each query, or one filler if there is none. Prompts with blanks to fill are
    right-padded instead, with `labels` that mark the blanks and the `choices` for them."""
    queries: list[Query] = field(default_factory=list)
    most_rows: int | None = None
    """How many rows may be answered at once, if the user has said."""
    later: Callable[[], Iterable["EvalBatch"]] = tuple
    """The prompts of this rank's next batches, which may take the places of rows that finish early."""

    def to(self, *_: object, **__: object) -> Self:
        return self


@dataclass
class Prediction:
    """What `Trainer.predict` returns for each row."""

    set: str
    number: int
    id: str | int
    prompt: str
    prediction: str
    target: str | None
    token_ids: list[int]
    images: tuple[str, ...] = ()
    """The paths of those that are files."""
    reasoning: str = ""
    answer: str = ""
    """The prediction without its reasoning and calls, and without what the template has a model write around it."""
    target_answer: str | None = None
    """The target without its reasoning."""
    finish_reason: str = "stop"
    """`stop` if the model ended it, and `length` if it ran out of tokens."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Each with a `name` and `arguments`."""
    request: dict[str, Any] = field(default_factory=dict)
    """For a dialogue: its `input` messages, and any `tools`, `chat_template_kwargs` and `target_calls`."""
    answer_with_calls: str = ""
    """What is compared with `target_answer` as text."""
    has_unread_calls: bool = False
    """Whether even the target's calls can't be parsed."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it to finish its work."""
    pins = device.type == "cuda" and tensor.is_cpu  # a copy from pageable memory would wait
    return tensor.contiguous().pin_memory().to(device, non_blocking=True) if pins else tensor.to(device)
