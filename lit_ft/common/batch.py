"""The types that go from the data to the model: encoded sequences, and batches for training and evaluation.

An optimizer step has one or more micro-batches on each rank. Each of those is run in one or more *passes*, which are
forward and backward computations small enough to fit in memory.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ft.common.errors import UsageError

IGNORE = -100
"""The label of a token that is not trained."""
BLANK = "?"
"""The character that stands for one token in the text of a query that is to be filled in."""
MAIN = "loss"
"""The stream of the sequences that the model's own objective is given. A stream names the loss that they are for."""
FILLER = ""
"""The stream of a filler: a sequence that no loss reads, which keeps a rank with no work in step with the others."""

Tensors = dict[str, Any]
"""A model's inputs by name: `input_ids`, `attention_mask` and any others. A collator's result has `labels` too."""
FieldValue = float | Sequence[float] | str | Sequence[str]
"""A value that only the loss reads: a number, a list of numbers for the sequence or its tokens, or class names."""
Totals = dict[str, int]
"""The counts that a loss may be divided by, under names such as `tokens` or `pairs`."""


class Query(NamedTuple):
    """A row that generation is to answer."""

    number: int
    """The query's index among the queries of its set."""
    id: str | int
    prompt: str
    target: str | None
    """The answer that the row gives, if it has one."""
    request: str | None = None
    """For a dialogue, the JSON of what was asked."""
    text: str | None = None
    """The prompt as the row has it, before any chat template, if it is one text and not a list of messages."""


@dataclass
class Encoded:
    """One sequence of tokens, as a collator receives it."""

    id: str | int
    input_ids: list[int]
    labels: list[int]
    """`input_ids` where they are trained and -100 elsewhere, not shifted."""
    extras: dict[str, list[int]] = field(default_factory=dict)
    """Further inputs of the model with one value for each token, such as `position_ids`."""
    images: list[Any] = field(default_factory=list)
    """The sequence's images. `extras["image_keys"]` identifies the image at each of its tokens, and is 0 elsewhere."""
    role: str = ""
    """`chosen` or `rejected`, if the sequence is one of the answers to a prompt."""
    fields: dict[str, FieldValue] = field(default_factory=dict)
    """Values that only the loss reads, through `Batch.sequence_field` or `Batch.token_field`. The model gets none."""
    columns: dict[str, object] = field(default_factory=dict)
    """The cells of the row that `Objective.columns` asks for, as JSON values. They are in no hash of the data."""
    query: Query | None = None
    """The row's prompt and target as text, if the sequence is only a prompt, for an objective that samples answers."""
    text: str | None = None
    """The text that the tokens were made from, if a classifier scores the sequence."""


Group = list[Encoded]
"""The sequences of a row that a loss compares, or else a single one. It is never split between ranks or passes."""


@dataclass
class Batch:
    """Right-padded sequences: one rank's micro-batch, or one pass of that. A batch stays on the host."""

    inputs: Tensors
    """The model's inputs, of which `input_ids` and `attention_mask` are (sequences, width)."""
    labels: Tensor
    """The labels, (sequences, width), not shifted."""
    groups: np.ndarray
    """For each sequence, the number of its group. The sequences of a group are adjacent."""
    roles: np.ndarray
    """For each sequence, its `Encoded.role`."""
    streams: np.ndarray
    """For each sequence, the name of the loss that it is there for, or `FILLER`."""
    step_totals: dict[str, Totals] = field(default_factory=dict)
    """For each stream, the `totals` of the whole optimizer step, over all micro-batches and ranks."""
    fields: Sequence[dict[str, FieldValue]] = ()
    """For each sequence, its `Encoded.fields`. It is empty if no sequence has any."""
    group_counts: Sequence[Totals] = ()
    """What `Objective.counts` gave for each group, by the group's number. It is empty for most objectives."""

    @classmethod
    def from_collated(
        cls, collated: Tensors, groups: Sequence[Group] | None = None, streams: Sequence[str] | None = None
    ) -> Self:
        """Make a batch from a collator's result.

        Args:
            collated: The model's inputs and `labels`.
            groups: The groups that were collated. By default each sequence is a group of its own.
            streams: The stream of each group. By default all are in the main one.
        """
        inputs = {name: value for name, value in collated.items() if name != "labels"}
        if groups is None:
            roles_by_group = [[""]] * len(inputs["input_ids"])
            fields = []
        else:
            roles_by_group = [[sequence.role for sequence in group] for group in groups]
            fields = [sequence.fields for group in groups for sequence in group]

        group_count = len(roles_by_group)
        group_numbers = np.repeat(np.arange(group_count), [len(roles) for roles in roles_by_group])
        group_streams = np.array(streams or [MAIN] * group_count)
        return cls(
            inputs,
            collated["labels"],
            groups=group_numbers,
            roles=np.concatenate(roles_by_group),
            streams=group_streams[group_numbers],
            fields=fields if any(fields) else (),
        )

    @classmethod
    def from_sequences(cls, sequences: Sequence[Encoded]) -> Self:
        """Pad sequences that have no inputs but their tokens, each a group of its own. With none, return a filler."""
        if not sequences:
            return cls.from_sequences([Encoded("", [0], [IGNORE])]).filler()

        def padded(rows: Iterable[list[int]], value: int) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

        collated = {
            "input_ids": padded((sequence.input_ids for sequence in sequences), 0),
            "attention_mask": padded(([1] * len(sequence.input_ids) for sequence in sequences), 0),
            "labels": padded((sequence.labels for sequence in sequences), IGNORE),
        }
        return cls.from_collated(collated, [[sequence] for sequence in sequences])

    def __len__(self) -> int:
        """Return the number of sequences."""
        return len(self.labels)

    def to(self, *_: object, **__: object) -> Self:
        """Return the batch unmoved, when Lightning tries to move it to the device.

        The network joins the sequences into one without padding on the host, and sends only that to the device.
        """
        return self

    @property
    def trained(self) -> Tensor:
        """A mask, (sequences, width), of the positions whose next token is trained."""
        return torch.nn.functional.pad(self.labels[:, 1:] != IGNORE, (0, 1))

    @property
    def targets(self) -> Tensor:
        """The ids of the trained tokens, (trained tokens,), one sequence after another."""
        return self.labels[:, 1:][self.labels[:, 1:] != IGNORE]

    @property
    def chosen(self) -> list[int]:
        """The indices of the preferred answers. In pairs, the n-th belongs with the n-th of `rejected`."""
        return np.flatnonzero(self.roles == "chosen").tolist()

    @property
    def rejected(self) -> list[int]:
        """The indices of the answers that are not preferred."""
        return np.flatnonzero(self.roles == "rejected").tolist()

    @property
    def totals(self) -> Totals:
        """This batch's own counts of what a loss may be divided by: the built-in ones, and the objective's."""
        group_numbers = np.unique(self.groups)
        totals = totals_of(self.trained.sum(1).numpy(), self.roles, len(group_numbers))
        if self.group_counts:
            for number in group_numbers:
                for name, count in self.group_counts[number].items():
                    totals[name] = totals.get(name, 0) + count
        return totals

    def sequence_field(self, name: str) -> Tensor:
        """Return a field's value for each sequence, on the host: (sequences,), or (sequences, size) for lists."""
        return torch.tensor(self.field_values(name))

    def token_field(self, name: str) -> Tensor:
        """Return a per-token field's values at the trained tokens, on the host and in the order of `targets`."""
        values = torch.zeros(self.labels.shape)
        for index, token_values in enumerate(self.field_values(name)):
            kept = torch.tensor(token_values)[: self.labels.shape[1]]  # the sequence may have been cut
            values[index, : len(kept)] = kept
        return values[:, 1:][self.labels[:, 1:] != IGNORE]

    def field_values(self, name: str) -> list[FieldValue]:
        """Return each sequence's value of a field, and refuse a field that some sequence lacks."""
        values = [fields[name] for fields in self.fields if name in fields]
        if len(values) != len(self):
            raise UsageError(f"The objective reads the field {name!r}, which not every sequence has.")
        return values

    def select(self, sequences: Sequence[int] | np.ndarray) -> Self:
        """Return a batch of the sequences with these indices, with no more padding than they need."""
        indices = np.asarray(sequences, dtype=int)
        width = max(self.inputs["attention_mask"][indices].sum(1).tolist(), default=1)
        return replace(
            self,
            inputs=select_inputs(self.inputs, indices.tolist(), width),
            labels=self.labels[indices, :width],
            groups=self.groups[indices],
            roles=self.roles[indices],
            streams=self.streams[indices],
            fields=[self.fields[index] for index in indices] if self.fields else (),
        )

    def in_stream(self, stream: str) -> Self:
        """Return a batch of the sequences that belong to one stream. It may have none."""
        return self.select(np.flatnonzero(self.streams == stream))

    def filler(self) -> Self:
        """Return a batch of one token that trains nothing, for a rank that has fewer passes than another."""
        inputs: Tensors = {
            name: value.new_zeros(1, 1, *value.shape[2:]) for name, value in per_token_inputs(self.inputs).items()
        }
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if len(self):
            inputs["input_ids"] += first_text_token(self.inputs)
            inputs = select_inputs(self.inputs, [0], 1) | inputs  # the first sequence lends its other inputs

        return type(self)(
            inputs,
            labels=torch.tensor([[IGNORE]]),
            groups=np.array([0]),
            roles=np.array([""]),
            streams=np.array([FILLER]),
            step_totals=self.step_totals,
        )


BUILT_IN_TOTALS = ("tokens", "chosen_tokens", "rows", "pairs", "chosen", "rejected")
"""The names of the totals that `totals_of` counts for every objective."""


def totals_of(trained: np.ndarray, roles: np.ndarray, rows: int) -> Totals:
    """Count the built-in totals of some sequences.

    Args:
        trained: Each sequence's number of trained tokens.
        roles: Each sequence's role.
        rows: The number of groups that the sequences make up. Each sequence beyond one in a group counts as a pair.
    """
    is_chosen = roles == "chosen"
    return {
        "tokens": int(trained.sum()),
        "chosen_tokens": int(trained[is_chosen].sum()),
        "rows": rows,
        "pairs": len(roles) - rows,
        "chosen": int(is_chosen.sum()),
        "rejected": int((roles == "rejected").sum()),
    }


def per_token_inputs(inputs: Tensors) -> Tensors:
    """Return the inputs that have a value for each token, apart from the labels and the attention mask.

    A prefix that two sequences have is computed once only as far as they agree in all of these.
    """
    shape = inputs["input_ids"].shape
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.shape[:2] == shape and name not in ("labels", "attention_mask")
    }


def first_text_token(inputs: Tensors) -> Tensor:
    """Return the id of the first text token in a batch, (1,), to pad with.

    The real pad token's embedding may be zero, which gives some models NaN.
    """
    is_text = inputs["attention_mask"].bool() & (inputs.get("image_keys", 0) == 0)
    first = is_text.flatten().int().argmax(keepdim=True)
    return (inputs["input_ids"] * is_text).flatten()[first]


def select_inputs(inputs: Tensors, sequences: list[int], width: int) -> Tensors:
    """Return the model's inputs for the sequences with these indices, cut to their first `width` positions."""
    shape = inputs["input_ids"].shape

    def selected(value: object) -> object:
        if isinstance(value, list):
            return [value[sequence] for sequence in sequences]
        if not isinstance(value, Tensor):
            return value
        is_per_token = value.shape[:2] == shape
        return value[sequences, :width] if is_per_token else value[sequences]

    return {name: selected(value) for name, value in inputs.items()}


@dataclass
class EvalBatch:
    """One rank's share of a round of evaluation: sequences to score, prompts to answer, or both."""

    set: str
    """The name of the set that the batch comes from."""
    kind: str = "examples"
    """The kind of the set's rows, such as `examples` or `pairs`."""
    in_overall_loss: bool = True
    """Whether the set counts in the loss over all sets."""
    scored: Batch | None = None
    """The sequences whose loss is computed, if any are."""
    rows: list[int] = field(default_factory=list)
    """For each group of `scored`, the number of the row that it comes from, if that is known."""
    groups: dict[int, Group] | None = None
    """For a classifier, the groups that `scored` was collated from, by their index in the set."""
    to_sample: dict[int, Encoded] | None = None
    """In place of `scored`, the prompts whose answers the objective samples and scores, by their index in the set."""
    prompts: Tensors | None = None
    """Left-padded prompts: one for each query, or one filler if there is none. Prompts with blanks to fill are
    right-padded instead, with `labels` that mark the blanks and the `choices` for them."""
    queries: list[Query] = field(default_factory=list)
    columns: list[dict[str, object]] = field(default_factory=list)
    """For each query, the cells of its row that are kept for rewards."""
    max_running: int | None = None
    """How many queries may be answered at once, if the user has said."""
    upcoming_batches: Callable[[], Iterable["EvalBatch"]] = tuple
    """Gives this rank's next batches, with prompts only, so that generation can start on them as others finish."""

    def to(self, *_: object, **__: object) -> Self:
        """Return the batch unmoved, when Lightning tries to move it to the device."""
        return self


@dataclass
class Prediction:
    """The model's answer to one row, as `Trainer.predict` returns it."""

    set: str
    number: int
    """The row's index among those of its set that are answered."""
    id: str | int
    prompt: str
    prediction: str
    target: str | None
    token_ids: list[int]
    images: tuple[str, ...] = ()
    """The paths of the row's images that are files."""
    reasoning: str = ""
    answer: str = ""
    """The prediction without its reasoning and calls, and without what the template has a model write around it."""
    target_answer: str | None = None
    """The target without its reasoning."""
    finish_reason: str = "stop"
    """`stop` if the model ended the prediction, and `length` if it ran out of tokens."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The calls in the prediction, each with a `name` and `arguments`."""
    request: dict[str, Any] = field(default_factory=dict)
    """For a dialogue: its `input` messages, and any `tools`, `chat_template_kwargs` and `target_calls`."""
    answer_with_calls: str = ""
    """The text that is compared with `target_answer`."""
    has_unread_calls: bool = False
    """Whether even the target's tool calls can't be parsed, so that calls are compared as text only."""
    sample: int = 0
    """Which of its row's `num_return_sequences` answers this is, from 0."""
    stop_token_id: int | None = None
    """The token that ended the prediction, if one did. It is not in `token_ids`."""


@dataclass
class ScoredRow:
    """A classifier's or a reward model's result for one row, as `Trainer.predict` returns it."""

    set: str
    number: int
    """The row's index in its set. A row that ranks several answers has one result for each pair."""
    id: str | int
    text: str
    """What the model read. Of a pair, it is the start that both sides share."""
    prediction: str | list[str] | float
    """A class, the classes, a value or a reward. Of a pair, it is `chosen`, `rejected` or `tie`."""
    target: str | list[str] | float | None = None
    confidence: float | None = None
    """The probability of the prediction, for classes and pairs."""
    probabilities: dict[str, float] = field(default_factory=dict)
    """The probability of each class."""
    pair: dict[str, str | float] = field(default_factory=dict)
    """Of a pair, the rest of the `chosen` and the `rejected` text, with `chosen_reward` and `rejected_reward`."""
    columns: dict[str, object] = field(default_factory=dict)
    """The row's other cells."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for the device to finish its work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)  # a copy from pageable memory would wait
    return tensor.to(device)
