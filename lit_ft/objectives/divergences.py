"""The divergences between a student's distribution over the vocabulary and a teacher's, as losses of the chunked head.

Each takes the student's logits and the teacher's, both (tokens, vocabulary), divides them by a temperature, and is
multiplied by its square. Its gradient is worked out by hand, which goes over the logits half as often as autograd.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.compute.head import ClosedForm, LogitSum

POSITION_WEIGHTS = "position_weights"
"""The field in which a sequence has a weight for each of its tokens."""


@dataclass
class Divergence(ClosedForm):
    """The base class of the divergences, which sums them over the tokens."""

    temperature: float = 1.0

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and its gradient. `targets` are the teacher's logits, and `logits` are overwritten."""
        divergences, gradient = self.of_each_token(logits, targets)
        return divergences.sum(), gradient

    def of_each_token(self, logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's loss, (tokens,), and its gradient with respect to the student's fp32 logits.

        Logits beyond the smaller vocabulary are left out, because they only pad an embedding matrix.
        """
        temperature = self.temperature
        size = min(logits.shape[1], teacher_logits.shape[1])
        student = logits[:, :size].div_(temperature).log_softmax(-1)
        teacher = teacher_logits[:, :size].to(torch.float32, copy=True).div_(temperature).log_softmax(-1)

        divergences, gradient = self._between(student, teacher)
        if size < logits.shape[1]:
            gradient = torch.nn.functional.pad(gradient, (0, logits.shape[1] - size))
        return temperature**2 * divergences, gradient.mul_(temperature)

    def _between(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Return the divergences and their gradient at temperature 1, and overwrite these log-probabilities."""
        raise NotImplementedError


class ForwardKL(Divergence):
    """KL(teacher ‖ student), under which the student covers all that the teacher finds likely."""

    def _between(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        teacher_probs = teacher.exp()
        divergences = _weighted_in_place(teacher.sub_(student), teacher_probs).sum(-1)
        gap = student.exp_().sub_(teacher_probs)
        # Without rounding, the gap would sum to 0. Adding its sum cancels the rounding error of the two softmaxes,
        # which would otherwise swamp a small divergence.
        return divergences + gap.sum(-1), gap


class ReverseKL(Divergence):
    """KL(student ‖ teacher), under which the student avoids all that the teacher finds unlikely."""

    def _between(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        student_probs = student.exp()
        terms = _weighted_in_place(student.sub_(teacher), student_probs)
        divergences = terms.sum(-1)
        return divergences, terms.addcmul_(student_probs, divergences[:, None], value=-1)


@dataclass
class JensenShannon(Divergence):
    """The weighted mean of both models' KL divergences from their mixture, of which `beta` is the teacher's share."""

    beta: float = 0.5

    def _between(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        teacher_probs, student_probs = teacher.exp(), student.exp()
        of_teacher = _weighted_in_place(teacher.sub_(mixture), teacher_probs).sum(-1)
        terms = _weighted_in_place(student.sub_(mixture), student_probs)
        of_student = terms.sum(-1)

        # The mixture minimises the sum, so its own dependence on the student adds no gradient.
        gradient = terms.addcmul_(student_probs, of_student[:, None], value=-1).mul_(1 - self.beta)
        return self.beta * of_teacher + (1 - self.beta) * of_student, gradient


def _weighted_in_place(log_ratios: Tensor, probabilities: Tensor) -> Tensor:
    """Multiply log-ratios by probabilities, where an impossible token, whose logit may be −inf, adds nothing.

    `nansum` would do that too, but would also hide a model that gives NaN.
    """
    return log_ratios.mul_(probabilities).masked_fill_(probabilities == 0, 0)


@dataclass
class _Weighted(ClosedForm):
    """A divergence with a weight for each token."""

    divergence: Divergence

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum and its gradient. `targets` has the teacher's logits, and the weight after them."""
        weights = targets[:, -1]
        divergences, gradient = self.divergence.of_each_token(logits, targets[:, :-1])
        return (divergences * weights).sum(), gradient.mul_(weights[:, None])


def weighted_sum(divergence: Divergence, teacher_logits: Callable[[slice], Tensor], weights: Tensor) -> LogitSum:
    """Return the deferred sum of a divergence over the trained positions, each with its weight: (positions,).

    A weight is rounded to the logits' dtype, so that 16-bit logits are not copied to 32 bits.
    """

    def targets(positions: slice) -> Tensor:
        logits = teacher_logits(positions)
        return torch.cat([logits, weights[positions, None].to(logits.dtype)], 1)

    return LogitSum(_Weighted(divergence), targets)


def falling_weights(sequence: Encoded) -> np.ndarray:
    """Return `1 / n` at the n-th labelled token of a sequence, and 0 at the tokens without a label.

    An answer's first tokens decide what kind of answer follows, and would be lost in an even mean.
    """
    is_labelled = np.array(sequence.labels) != IGNORE
    return is_labelled / np.maximum(is_labelled.cumsum(), 1)
