"""Matching a teacher's distribution over the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.compute.frozen import FrozenModel
from lit_ft.compute.head import ClosedForm
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms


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
        return heat**2 * divergence, student.exp_().sub_(wanted).mul_(heat)
