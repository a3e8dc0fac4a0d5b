"""Matching a teacher's distribution over the vocabulary."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.overrides import overriding
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import FrozenModel
from lit_ft.compute.head import ClosedForm, cross_entropy
from lit_ft.compute.output import ModelOutput
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.source import ModelSource, resolve_path
from lit_ft.models.vocabulary import TokenizerOptions
from lit_ft.objectives.objective import Objective, Term, Terms
from lit_ft.objectives.supervised import Supervised


@dataclass
class MatchTeacher(Objective):
    """`strength × temperature² × KL(teacher ‖ student)`, as a mean over the trained positions."""

    teacher: FrozenModel
    strength: float
    temperature: float

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        divergence = output.over_logits(ForwardKL(self.temperature), self.teacher(batch).logits)
        return {"loss": (self.strength * divergence, "tokens")}


@dataclass
class ForwardKL(ClosedForm):
    temperature: float

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        heat = self.temperature
        student, teacher = (part.div_(heat).log_softmax(-1) for part in (logits, targets.to(torch.float32, copy=True)))
        wanted = teacher.exp()
        divergence = teacher.sub_(student).mul_(wanted).nansum()  # a model may give impossible tokens −inf
        gap = student.exp_().sub_(wanted)
        # The gap sums to what rounding did to the two normalisers, which would otherwise swamp a small divergence.
        return heat**2 * (divergence + gap.sum()), gap.mul_(heat)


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
        if not (0 <= weight <= 1 and temperature > 0 and 0 < beta < 1) or (beta != 0.5 and divergence != "jsd"):
            raise UsageError(
                "Distill takes a weight from 0 to 1, a temperature above 0, and for jsd a beta between 0 and 1."
            )
        self.teacher, self.divergence, self.weight = resolve_path(teacher), divergence, weight
        self.temperature, self.beta, self.quantize = temperature, beta, quantize
        self._builder: ModelBuilder | None = None
        self._engine: Engine | None = None

    def other_models(self, builder: ModelBuilder) -> list[ModelBuilder]:
        if self._builder is None:
            if builder.vision is not None:
                raise UsageError("Distill's teacher reads no images. Train on its predictions instead.")
            rights = {name: getattr(builder.source, name) for name in ("trust_remote_code", "allow_pickle")}
            source = ModelSource(self.teacher, {}, option="Distill.teacher", **rights)
            teacher = ModelBuilder(
                source, TokenizerOptions(None, {}, None, {}), None, self.quantize, None, [], is_frozen=True
            )
            ours, theirs = builder.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
            if odd := next((token for token, index in ours.items() if theirs.get(token) != index), None):
                raise UsageError(
                    f"Distill needs one tokenizer, and that of {self.teacher} has another id for {odd!r}, or none. "
                    "Choose a teacher of the model's family, or train on its predictions."
                )
            self._builder = teacher
        return [self._builder]

    def setup(self, engine: Engine, data: object, is_new_fit: bool) -> None:
        [builder], student = self.other_models(engine.builder), engine.network
        if self._engine is None or (self._engine.network.compute_dtype, self._engine.network.device) != (
            student.compute_dtype,
            student.device,
        ):
            self._engine = Engine(builder, student.compute_dtype, engine.backend.for_another_model())
            self._engine.to_device()
        self._student = student
        self._engine.prepare("auto", training=False, quietly=True)

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        assert self._engine is not None
        network, run = self._engine.network, batch if len(batch) else batch.filler()
        with torch.no_grad():
            [states] = network(lambda: [network.states(run.inputs, run.trained)])
        teacher = ModelOutput(lambda: states, batch, network.device, frozen=True)
        is_forward = self.divergence == "forward" and states.head.vocabulary == self._student.config.vocab_size
        divergence = output.over_logits(ForwardKL(self.temperature) if is_forward else self._divergence, teacher.logits)
        terms: list[Term] = [
            (self.weight * divergence, "tokens"),
            ((1 - self.weight) * output.over_logits(cross_entropy), "tokens"),
        ]
        return {"loss": [term for term, share in zip(terms, (self.weight, 1 - self.weight), strict=True) if share]}

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """The labels' loss, as without a teacher, and the divergence beside it."""
        with overriding([(self, "weight", 1.0)]):
            return {**Supervised().validate(output, batch), "divergence": self(output, batch)["loss"]}

    def _divergence(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Rows past the smaller vocabulary only pad a table."""
        size = min(logits.shape[1], targets.shape[1])
        student, teacher = ((part[:, :size].float() / self.temperature).log_softmax(-1) for part in (logits, targets))
        if self.divergence == "jsd":
            mixed = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
            value = self.beta * _kl(teacher, mixed) + (1 - self.beta) * _kl(student, mixed)
        else:
            value = _kl(teacher, student) if self.divergence == "forward" else _kl(student, teacher)
        return self.temperature**2 * value


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).nansum(-1)
