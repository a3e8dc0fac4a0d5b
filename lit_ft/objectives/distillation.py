"""Matching a teacher's distribution over the vocabulary.

The *trained positions* are those whose next token has a label. A loss is returned as `(sum, "tokens")`, and is later
divided by the number of such positions in the whole step.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from lit_ft.common.batch import Batch, Encoded, Group, upload
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import FrozenModel
from lit_ft.compute.head import LogitSum, cross_entropy
from lit_ft.compute.output import ModelOutput
from lit_ft.models.source import resolve_path
from lit_ft.models.spec import ModelSpec
from lit_ft.objectives.divergences import (
    POSITION_WEIGHTS,
    Divergence,
    ForwardKL,
    JensenShannon,
    ReverseKL,
    weighted_sum,
)
from lit_ft.objectives.objective import Mean, Objective, RunData, Sampling, Term, Terms
from lit_ft.objectives.on_policy import Prompt, Student, sampled_positions, validation_seed
from lit_ft.objectives.step_context import StepContext
from lit_ft.objectives.supervised import Supervised
from lit_ft.objectives.teacher import Teacher

_DEFAULT_COMPLETION_LENGTH = 512
_HAS_LABELS = "has_labels"
"""The field that is 1 for a row with the data's own answer, and 0 for one with a sample."""


@dataclass
class MatchTeacher(Objective):
    """The loss `strength × temperature² × KL(teacher ‖ student)`, as a mean over the trained positions.

    If the sequences have weights for their positions, it is the mean over the rows of each row's weighted sum. The
    callback LwF (Learning without Forgetting) adds it to a run, with an earlier state of the model as the teacher.
    """

    teacher: FrozenModel
    strength: float
    temperature: float
    has_weights: bool = False

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Run the teacher on the batch, and return the weighted divergence from it."""
        kl, teacher_logits = ForwardKL(self.temperature), self.teacher(batch).logits
        if self.has_weights:
            weights = upload(batch.token_field(POSITION_WEIGHTS), output.device)
            return {"loss": (self.strength * weighted_sum(kl, teacher_logits, weights), "rows")}
        return {"loss": (self.strength * output.over_logits(kl, teacher_logits), "tokens")}


class Distill(Objective):
    """Distillation from a teacher with the same tokenizer, on the data's answers or on the student's own.

    Args:
        teacher: A Hub id, a model folder or an adapter folder. Under LoRA, the model's own base is not loaded again.
        divergence: `forward` for KL(teacher ‖ student), `reverse`, or `jsd` for Jensen-Shannon.
        weight: The divergence's share of the loss. The rest is the cross-entropy of the data's answers.
        temperature: Both models' logits are divided by this, also in sampling. The divergence is multiplied by its
            square.
        beta: For `jsd`, the teacher's share of the mixture.
        quantize: Hold the teacher's weights in 4 or 8 bits.
        on_policy: The share of each step's prompts that the student answers itself. At 1, rows need no answers.
        max_completion_length: The most tokens of such an answer. The default is 512.
    """

    def __init__(
        self,
        teacher: str,
        divergence: Literal["forward", "reverse", "jsd"] = "forward",
        weight: float = 0.9,
        temperature: float = 1.0,
        beta: float = 0.5,
        quantize: Literal["nf4", "int8"] | None = None,
        *,
        on_policy: float = 0.0,
        max_completion_length: int | None = None,
    ) -> None:
        self.teacher = resolve_path(teacher)
        self.divergence = divergence
        self.weight = weight
        self.temperature = temperature
        self.beta = beta
        self.quantize = quantize
        self.on_policy = on_policy
        self.max_completion_length = max_completion_length
        self._check_options()

        self.rows = "prompts" if on_policy == 1 else "examples"
        self._teacher = Teacher(self.teacher, "Distill.teacher", quantize)
        self._student: Student | None = None

    def __copy__(self) -> Self:
        """Return a copy for another model, which doesn't share a teacher that may hold on to this one's."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _teacher=Teacher(self.teacher, "Distill.teacher", self.quantize), _student=None)
        return copy

    def _check_options(self) -> None:
        """Refuse options that are out of range or don't fit together."""
        check_choice("Distill.divergence", self.divergence, ("forward", "reverse", "jsd"))
        in_range = 0 <= self.weight <= 1 and self.temperature > 0 and 0 < self.beta < 1
        if not in_range or (self.beta != 0.5 and self.divergence != "jsd"):
            raise UsageError(
                "Distill takes a weight from 0 to 1, a temperature above 0, and for jsd a beta between 0 and 1."
            )
        if not 0 <= self.on_policy <= 1:
            raise UsageError(f"Distill.on_policy is a share of the prompts, from 0 to 1, not {self.on_policy}.")
        if self.on_policy and not self.weight:
            raise UsageError("A sampled answer is trained by the divergence alone. Set Distill.weight above 0.")
        if self.max_completion_length is not None and not (self.on_policy and self.max_completion_length >= 1):
            raise UsageError("Distill.max_completion_length must be at least 1, and needs on_policy above 0.")

    @property
    def sampling(self) -> Sampling | None:
        """One answer for each prompt, if the student answers any."""
        return Sampling(1, self._max_tokens) if self.on_policy else None

    @property
    def _max_tokens(self) -> int:
        return self.max_completion_length or _DEFAULT_COMPLETION_LENGTH

    @property
    def prepares_steps(self) -> bool:
        """Whether a step's rows are replaced by samples, or a subclass prepares or counts them."""
        return bool(self.on_policy) or self.has_own_counts or type(self).prepare_step is not Distill.prepare_step

    def other_models(self, spec: ModelSpec) -> list[ModelSpec]:
        """Return the teacher's spec, and refuse a student that this teacher can't teach."""
        return [self._teacher.spec_beside(spec)]

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Load the teacher, and get ready to sample."""
        self._teacher.load(engine, data.all_batches(self.rows))
        if self.on_policy:
            max_length = min(filter(None, (data.max_length, self._teacher.max_length)), default=None)
            self._student = Student(engine, self.temperature, max_length)

    def release(self) -> None:
        """Drop whatever holds on to the trained model."""
        self._teacher.release()
        self._student = None

    def prepare_step(self, groups: list[Group], context: StepContext) -> list[Group]:
        """Put the student's own answer in place of the data's, in a share of the whole step's rows."""
        if self._student is None:
            return groups

        positions = sampled_positions(self.on_policy, context)
        prompts = {
            index: Prompt(row, self._max_tokens, context.seed(index))
            for index, [row] in enumerate(groups)
            if context.positions[index] in positions
        }
        sampled = dict(zip(prompts, self._student.answer(list(prompts.values())), strict=True))
        return [
            [replace(sampled.get(index, row), fields={**row.fields, _HAS_LABELS: float(index not in sampled)})]
            for index, [row] in enumerate(groups)
        ]

    def step_metrics(self) -> dict[str, float]:
        """Return the length of the step's samples, and the share of them that ran out of tokens."""
        return {} if self._student is None else self._student.metrics

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the mixture of the divergence from the teacher and the cross-entropy of the data's answers."""
        divergence = self._divergence_from_teacher(output, batch)
        loss: list[Term] = []
        if self.weight > 0:
            loss.append((self.weight * divergence, "tokens"))
        if self.weight < 1 and not self.on_policy:
            loss.append(((1 - self.weight) * output.over_logits(cross_entropy), "tokens"))
        elif self.weight < 1 and self.on_policy < 1:
            has_labels = batch.sequence_field(_HAS_LABELS).repeat_interleave(batch.trained.sum(1))
            loss.append(((self.weight - 1) * output.log_probs * upload(has_labels, output.device), "tokens"))
        return {"loss": loss}

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the labels' loss, as without a teacher, and the unweighted divergence beside it."""
        supervised = Supervised().validate(output, batch)
        return {**supervised, "divergence": (self._divergence_from_teacher(output, batch), "tokens")}

    def validate_prompts(self, prompts: Mapping[int, Encoded]) -> dict[str, Mean]:
        """Return as the loss the unweighted divergence on the student's answers to held-out prompts."""
        assert self._student is not None
        to_answer = [Prompt(row, self._max_tokens, validation_seed(index)) for index, row in prompts.items()]

        def terms(output: ModelOutput, batch: Batch) -> Terms:
            return {"loss": (self._divergence_from_teacher(output, batch), "tokens")}

        return self._student.score(self._student.answer(to_answer), list(prompts), terms)

    def _divergence_from_teacher(self, output: ModelOutput, batch: Batch) -> LogitSum:
        """Run the teacher on the batch, and return the student's divergence, summed over the trained positions."""
        teacher_logits = self._teacher(batch).logits
        return output.over_logits(self._token_loss, teacher_logits)

    @property
    def _token_loss(self) -> Divergence:
        if self.divergence == "jsd":
            return JensenShannon(self.temperature, self.beta)
        return ForwardKL(self.temperature) if self.divergence == "forward" else ReverseKL(self.temperature)
