"""Steps between matmuls, with their gradients by hand. Backward computes their output again, to save memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Kept = tuple[Tensor, ...]
Gradient = Callable[[Tensor], Tensor]
"""From the gradient of the output, which it may overwrite, to that of the input."""


class Elementwise:
    """The identity, and the interface of the others."""

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        return x, (x,)

    def recompute(self, kept: Kept) -> tuple[Tensor, Gradient]:
        """The output again, and its backward function."""
        return kept[0], lambda grad: grad


class Norm(Elementwise):
    """Llama's RMSNorm, with a constant weight."""

    def __init__(self, module: Any) -> None:
        self._weight, self._epsilon = module.weight, module.variance_epsilon

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        unit, factor = normalize(x, self._epsilon)
        return self._weight * unit, (unit, factor)

    def recompute(self, kept: Kept) -> tuple[Tensor, Gradient]:
        return self._weight * kept[0], lambda grad: normalize_backward(self._weight * grad, *kept)


class Gate(Elementwise):
    """The SiLU of the first half of the features, times the second half."""

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up), (x,)

    def recompute(self, kept: Kept) -> tuple[Tensor, Gradient]:
        gate, up = kept[0].chunk(2, -1)
        opened = F.silu(gate)

        def gradient(grad: Tensor) -> Tensor:
            both = torch.empty_like(kept[0])
            of_gate, of_up = both.chunk(2, -1)
            torch.mul(grad, opened, out=of_up)
            torch.ops.aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=of_gate)
            return both

        return opened * up, gradient


def normalize(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Each row with a mean square of one, and the factor that made it so."""
    precise = x.to(torch.float32, copy=True)
    factor = torch.linalg.vector_norm(precise, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return precise.mul_(factor).to(x.dtype), factor


def normalize_backward(grad: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    along = (grad * unit).sum(-1, keepdim=True)
    return torch.addcmul(grad, unit, along, value=-1 / unit.shape[-1]).mul_(factor.to(grad.dtype))
