"""Giving a trained model its general abilities back, by on-policy distillation from two teachers.

The *original* is the model before any fine-tuning, and teaches on general prompts: the rows of `data.replay`. The model
as this fit found it teaches on the task's prompts, which are the rows of `data.train`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lit_ft.checkpoints.record import RunRecord
from lit_ft.common.batch import Batch, Encoded, Group, upload
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import Snapshot
from lit_ft.compute.output import ModelOutput
from lit_ft.models.source import resolve_path
from lit_ft.models.spec import ModelSpec
from lit_ft.objectives.divergences import POSITION_WEIGHTS, ForwardKL, falling_weights, weighted_sum
from lit_ft.objectives.objective import Mean, Objective, RunData, Sampling, Terms
from lit_ft.objectives.on_policy import Prompt, Student, validation_seed
from lit_ft.objectives.step_context import StepContext
from lit_ft.objectives.teacher import Teacher

_IS_GENERAL = "is_general"
"""The field that is 1 for a sequence that the original teaches, and 0 for one of the task."""
_DIVERGENCE = ForwardKL()


class Recover(Objective):
    """Brings a trained model's answers to general prompts back to the original model's, and keeps those to its task.

    The model answers each prompt itself. Its loss is the KL divergence from that prompt's teacher, in which every row
    weighs the same, and the start of an answer most.

    Args:
        original: The model before it was trained: a Hub id or a folder. The default is the base model of the run or
            the adapter that `model.pretrained` names.
        max_completion_length: The most tokens of an answer to one of the task's prompts.
        general_length: The most tokens of an answer to a general prompt.
    """

    rows = "prompts"
    dropout = False

    def __init__(
        self, original: str | None = None, *, max_completion_length: int = 256, general_length: int = 32
    ) -> None:
        if not (max_completion_length >= 1 and general_length >= 1):
            raise UsageError("Recover.max_completion_length and Recover.general_length must be at least 1.")
        self.original = original and resolve_path(original)
        self.max_completion_length = max_completion_length
        self.general_length = general_length

        self._original: Teacher | None = None
        self._trained: Snapshot | None = None
        self._student: Student | None = None

    @property
    def weight_copies(self) -> int:
        """The task's teacher is one copy of the trained weights."""
        return 1

    @property
    def compares_with_start(self) -> bool:
        """The task's teacher has the starting weights."""
        return True

    @property
    def sampling(self) -> Sampling:
        """One answer for each prompt."""
        return Sampling(1, max(self.max_completion_length, self.general_length))

    def other_models(self, spec: ModelSpec) -> list[ModelSpec]:
        """Return the original's spec, and refuse a model whose original is not known."""
        name, revision = (self.original, None) if self.original else _origin_of(spec)
        if self._original is None or not self._original.is_of(name, spec.quantize, revision):
            self._original = Teacher(name, "Recover.original", spec.quantize, revision)
        return [self._original.spec_beside(spec)]

    def check_data(self, data: RunData) -> None:
        """Refuse data without general prompts."""
        if data.replayed_prompt(0) is None:
            raise UsageError(
                "Recover takes its general prompts from data.replay. Name a file of them, or set it to self:questions."
            )

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Load the original, and take the present weights as the task's teacher unless an earlier fit goes on."""
        self.other_models(engine.spec)
        assert self._original is not None
        self._original.load(engine, batches=())
        if is_new_fit or self._trained is None or self._trained.network is not engine.network:
            self._trained = Snapshot(engine)
        self._student = Student(engine, temperature=1, max_length=data.max_length)
        self._general_prompt = data.replayed_prompt

    def release(self) -> None:
        """Drop whatever holds on to the trained model."""
        self._original = self._trained = self._student = None

    def original_as_engine(self) -> AbstractContextManager[Engine]:
        """Return a context with an engine that is the original, to generate with. All ranks enter it together."""
        assert self._original is not None
        return self._original.as_engine()

    def prepare_step(self, groups: list[Group], context: StepContext) -> list[Group]:
        """Return each of this rank's prompts with the model's own answer."""
        rows = [row for [row] in groups]
        seeds = [context.seed(index) for index in range(len(rows))]
        return [[sequence] for sequence in self._answer(rows, context.are_replayed, seeds)]

    def _answer(
        self, rows: Sequence[Encoded], are_general: Sequence[bool], seeds: Sequence[int | Sequence[int]]
    ) -> list[Encoded]:
        """Sample an answer to each prompt, and give it the fields that the loss reads."""
        assert self._student is not None
        lengths = [self.general_length if is_general else self.max_completion_length for is_general in are_general]
        sequences = self._student.answer(list(map(Prompt, rows, lengths, seeds)))
        for sequence, is_general in zip(sequences, are_general, strict=True):
            weights = falling_weights(sequence)
            sequence.fields = {_IS_GENERAL: float(is_general), POSITION_WEIGHTS: (weights / weights.sum()).tolist()}
        return sequences

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Run each teacher on its own sequences, and return the weighted divergence from them."""
        assert self._original is not None and self._trained is not None
        is_general = batch.sequence_field(_IS_GENERAL).bool().numpy()
        original = self._original(batch.select(np.flatnonzero(is_general)))
        trained = self._trained(batch.select(np.flatnonzero(~is_general)))

        teacher_logits = _interleaved(np.repeat(is_general, batch.trained.sum(1).numpy()), original, trained)
        weights = upload(batch.token_field(POSITION_WEIGHTS), output.device)
        return {"loss": (weighted_sum(_DIVERGENCE, teacher_logits, weights), "rows")}

    def validate_prompts(self, prompts: Mapping[int, Encoded]) -> dict[str, Mean]:
        """Return the loss on held-out prompts of the task, each with one general prompt beside it.

        On the task alone, no model could score better than the one that the fit started from.
        """
        assert self._student is not None
        by_key = {(index, False): row for index, row in prompts.items()}
        by_key |= {(index, True): row for index in prompts if (row := self._general_prompt(index)) is not None}
        seeds = [validation_seed(*key) for key in by_key]
        sequences = self._answer(list(by_key.values()), [is_general for _, is_general in by_key], seeds)
        return self._student.score(sequences, [index for index, _ in by_key], self)


def _origin_of(spec: ModelSpec) -> tuple[str, str | None]:
    """Return the name and the revision of the model that was fine-tuned into this one."""
    source = spec.source
    if source.adapter is not None:
        name, revision = source.base
        return name, source.commit or revision

    record = RunRecord.from_export(Path(source.name)) if source.name else None
    if record is None or not record.base:
        raise UsageError(
            "Recover needs the model as it was before training, and model.pretrained doesn't say which that is. "
            "Name a trained run there, or set model.objective.original."
        )
    return record.base, record.commit


def _interleaved(is_first: np.ndarray, first: ModelOutput, second: ModelOutput) -> Callable[[slice], Tensor]:
    """Return a function from a slice of a batch's trained positions to their logits, which two teachers share out.

    `is_first`, (positions,), says which positions `first` has computed. `second` has the others.
    """
    vocabulary = min(first.vocabulary, second.vocabulary)

    def logits(positions: slice) -> Tensor:
        by_teacher = []
        for is_taught, teacher in ((is_first, first), (~is_first, second)):
            start, count = int(is_taught[: positions.start].sum()), int(is_taught[positions].sum())
            if count:
                by_teacher.append(teacher.logits(slice(start, start + count))[:, :vocabulary])

        places = np.argsort(np.argsort(~is_first[positions], kind="stable"))  # of each position, in the joined logits
        return torch.cat(by_teacher)[upload(torch.from_numpy(places), first.device)]

    return logits
