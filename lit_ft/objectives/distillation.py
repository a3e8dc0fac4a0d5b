"""Matching a teacher's distribution over the vocabulary.

The *trained positions* are those whose next token has a label. A loss is returned as `(sum, "tokens")`, and is later
divided by the number of such positions in the whole step.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from lit_ft.common.batch import Batch
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import FrozenModel, SeparateModel
from lit_ft.compute.head import ClosedForm, LogitSum, cross_entropy
from lit_ft.compute.network import Network, Route
from lit_ft.compute.output import ModelOutput
from lit_ft.models.source import ModelSource, resolve_path
from lit_ft.models.spec import ModelSpec, Preprocessor
from lit_ft.models.structure import embeddings_of
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.objectives.objective import Objective, RunData, Term, Terms
from lit_ft.objectives.supervised import Supervised

_MAX_POSITION_OFFSET = 2  # some tables of positions begin with rows that are never used


@dataclass
class MatchTeacher(Objective):
    """The loss `strength × temperature² × KL(teacher ‖ student)`, as a mean over the trained positions.

    The callback LwF (Learning without Forgetting) adds it to a run, with an earlier state of the model as the teacher.
    """

    teacher: FrozenModel
    strength: float
    temperature: float

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Run the teacher on the batch, and return the weighted divergence from it."""
        divergence = output.over_logits(ForwardKL(self.temperature), self.teacher(batch).logits)
        return {"loss": (self.strength * divergence, "tokens")}


@dataclass
class ForwardKL(ClosedForm):
    """The token loss `temperature² × KL(teacher ‖ student)`, with its gradient worked out by hand."""

    temperature: float

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and its gradient with respect to the student's logits.

        Args:
            logits: The student's logits, (tokens, vocabulary), which are overwritten.
            targets: The teacher's logits, of the same shape.
        """
        temperature = self.temperature
        student_log_probs = logits.div_(temperature).log_softmax(-1)
        teacher_log_probs = targets.to(torch.float32, copy=True).div_(temperature).log_softmax(-1)
        teacher_probs = teacher_log_probs.exp()

        # A model may give impossible tokens −inf, which makes their products NaN.
        divergence = teacher_log_probs.sub_(student_log_probs).mul_(teacher_probs).nansum()
        gap = student_log_probs.exp_().sub_(teacher_probs)
        # Without rounding, the gap would sum to 0. Adding its sum cancels the rounding error of the two softmaxes,
        # which would otherwise swamp a small divergence.
        return temperature**2 * (divergence + gap.sum()), gap.mul_(temperature)


class Distill(Objective):
    """Distillation from a teacher with the same tokenizer, at the trained positions.

    Args:
        teacher: A Hub id, a model folder or an adapter folder.
        divergence: `forward` for KL(teacher ‖ student), `reverse`, or `jsd` for Jensen-Shannon.
        weight: The divergence's share of the loss. The rest is the labels' cross-entropy.
        temperature: Both models' logits are divided by this, and the divergence is multiplied by its square.
        beta: For `jsd`, the teacher's share of the mixture.
        quantize: Hold the teacher's weights in 4 or 8 bits.
    """

    def __init__(
        self,
        teacher: str,
        divergence: Literal["forward", "reverse", "jsd"] = "forward",
        weight: float = 0.9,
        temperature: float = 1.0,
        beta: float = 0.5,
        quantize: Literal["nf4", "int8"] | None = None,
    ) -> None:
        check_choice("Distill.divergence", divergence, ("forward", "reverse", "jsd"))
        in_range = 0 <= weight <= 1 and temperature > 0 and 0 < beta < 1
        if not in_range or (beta != 0.5 and divergence != "jsd"):
            raise UsageError(
                "Distill takes a weight from 0 to 1, a temperature above 0, and for jsd a beta between 0 and 1."
            )

        self.teacher = resolve_path(teacher)
        self.divergence = divergence
        self.weight = weight
        self.temperature = temperature
        self.beta = beta
        self.quantize = quantize
        self._teacher_spec: ModelSpec | None = None
        self._teacher_model: SeparateModel | None = None

    def other_models(self, spec: ModelSpec) -> list[ModelSpec]:
        """Return the teacher's spec, and refuse a student that this teacher can't teach."""
        if self._teacher_spec is not None:
            pinned_spec = self._teacher_spec.at_commits(spec.teacher_commits)
            if pinned_spec.source.commits != self._teacher_spec.source.commits:  # a run of an older teacher resumes
                self._teacher_spec = None
                self._teacher_model = None

        if self._teacher_spec is None:
            if spec.vision is not None:
                raise UsageError("Distill's teacher reads no images. Train on its predictions instead.")
            source = ModelSource(
                self.teacher,
                overrides={},
                trust_remote_code=spec.source.trust_remote_code,
                allow_pickle=spec.source.allow_pickle,
                option="Distill.teacher",
                pinned_commits=spec.teacher_commits,
            )
            teacher_spec = ModelSpec(Preprocessor(source, TokenizerOptions(None, {}, None, {})), quantize=self.quantize)
            self._check_vocabularies(spec.tokenizer.get_vocab(), teacher_spec.tokenizer.get_vocab())
            self._teacher_spec = teacher_spec
        return [self._teacher_spec]

    def _check_vocabularies(self, student_ids: dict[str, int], teacher_ids: dict[str, int]) -> None:
        """Refuse a teacher that doesn't give each of the student's tokens the same id."""
        mismatch = min((token for token, index in student_ids.items() if teacher_ids.get(token) != index), default="")
        if mismatch:
            raise UsageError(
                f"Distill needs one tokenizer, and that of {self.teacher} has another id for {mismatch!r}, or none. "
                "Choose a teacher of the model's family, or train on its predictions."
            )

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Load the teacher in the student's precision and on its device, unless it is there already."""
        if self._teacher_model is None or not self._teacher_model.suits(engine):
            [teacher_spec] = self.other_models(engine.spec)
            self._teacher_model = SeparateModel(teacher_spec, beside=engine)
        self._student_vocabulary: int = engine.network.config.vocab_size
        self._has_checked_values = False
        self._has_warned_of_length = False

        [teacher_spec] = self.other_models(engine.spec)
        context = self._teacher_context = teacher_spec.source.context_length
        self._has_position_table = context is not None and _has_position_table(self._teacher_model.network, context)
        if context and self._has_position_table and context < (engine.spec.source.context_length or math.inf):
            longest = max(map(_longest_sequence, data.all_batches(self.rows)), default=0)
            self._check_length(max(engine.backend.all_gather_object(longest)))

    def _check_length(self, length: int) -> None:
        """Refuse a sequence for which the teacher has no positions, and warn of one that is only past its context."""
        assert self._teacher_model is not None
        context = self._teacher_context
        is_packed = self._teacher_model.network.route is Route.PACKED  # then a sequence's last token is not computed
        if context is None or length <= context + is_packed:
            return

        way_out = f"Set data.max_length to {context}, or choose a teacher with a longer context."
        if self._has_position_table:
            raise UsageError(
                f"The teacher {self.teacher} takes {context:,} tokens at most, and a row has {length:,}. {way_out}"
            )
        if not self._has_warned_of_length:
            log.warning(
                f"The teacher {self.teacher} was made for {context:,} tokens, and a row has {length:,}. "
                f"Its predictions beyond that may be poor. {way_out}"
            )
        self._has_warned_of_length = True

    def _check_values(self, teacher_output: ModelOutput) -> None:
        """Warn if the teacher's first pass is not finite. Checking every pass would wait for the device each time."""
        if not self._has_checked_values and not teacher_output.states.hidden.isfinite().all():
            log.warning(
                f"The teacher {self.teacher} gives NaN or infinite values, and so does the loss. "
                "Check it with `lit-ft validate`, or try another precision."
            )
        self._has_checked_values = True

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the mixture of the divergence from the teacher and the labels' cross-entropy."""
        divergence = self._divergence_from_teacher(output, batch)
        loss: list[Term] = []
        if self.weight > 0:
            loss.append((self.weight * divergence, "tokens"))
        if self.weight < 1:
            loss.append(((1 - self.weight) * output.over_logits(cross_entropy), "tokens"))
        return {"loss": loss}

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the labels' loss, as without a teacher, and the unweighted divergence beside it."""
        supervised = Supervised().validate(output, batch)
        return {**supervised, "divergence": (self._divergence_from_teacher(output, batch), "tokens")}

    def _divergence_from_teacher(self, output: ModelOutput, batch: Batch) -> LogitSum:
        """Run the teacher on the batch, and return the student's divergence, summed over the trained positions."""
        assert self._teacher_model is not None
        self._check_length(_longest_sequence(batch))  # streamed rows could not be checked ahead
        teacher_output = self._teacher_model(batch)
        self._check_values(teacher_output)

        has_closed_form = self.divergence == "forward" and teacher_output.vocabulary == self._student_vocabulary
        token_loss = ForwardKL(self.temperature) if has_closed_form else self._token_divergences
        return output.over_logits(token_loss, teacher_output.logits)

    def _token_divergences(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the divergence at each position, (tokens,), from both models' logits, (tokens, vocabulary).

        Logits beyond the smaller vocabulary are left out, because they only pad an embedding matrix.
        """
        size = min(logits.shape[1], teacher_logits.shape[1])
        student = (logits[:, :size].float() / self.temperature).log_softmax(-1)
        teacher = (teacher_logits[:, :size].float() / self.temperature).log_softmax(-1)

        if self.divergence == "jsd":
            mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
            divergences = self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)
        elif self.divergence == "forward":
            divergences = _kl(teacher, student)
        else:
            divergences = _kl(student, teacher)
        return self.temperature**2 * divergences


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p ‖ q) at each position, from two sets of log-probabilities, (tokens, vocabulary)."""
    p = log_p.exp()
    # An impossible token adds nothing. `nansum` would do that too, but would also hide a model that gives NaN.
    return (p * (log_p - log_q).masked_fill(p == 0, 0)).sum(-1)


def _longest_sequence(batch: Batch) -> int:
    return max(batch.inputs["attention_mask"].sum(1).tolist(), default=0)


def _has_position_table(network: Network, context_length: int) -> bool:
    """Return whether a model looks its positions up in a table, which ends with its context."""
    model = network.model
    tables = [module for module in embeddings_of(model) if module is not model.get_input_embeddings()]
    sizes = [table.num_embeddings for table in tables if isinstance(table, nn.Embedding)]
    sizes += [len(buffer) for buffer in model.buffers() if buffer.ndim == 2]
    return any(0 <= size - context_length <= _MAX_POSITION_OFFSET for size in sizes)
