"""Steps between matmuls, with their gradients by hand. Backward computes their output again, to save memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_ft.compute.cuda import elementwise as on_gpu
from lit_ft.compute.cuda.elementwise import Fused

Kept = tuple[Tensor, ...]


class Elementwise:
    """The identity, and the interface of the others."""

    trained: Sequence[Tensor] = ()

    def gradients(self, grad: Tensor, kept: Kept) -> list[Tensor]:
        """Those of `trained`, from the output's."""
        return []

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        return x, (x,)

    def output(self, kept: Kept) -> Tensor:
        return self.forward(*kept)[0]

    def backward(self, grad: Tensor, kept: Kept) -> tuple[Tensor, ...]:
        """The output again, and the input's gradient. It may overwrite `grad`."""
        return kept[0], grad


class Norm(Elementwise):
    """Llama's RMSNorm."""

    def __init__(self, module: LlamaRMSNorm) -> None:
        self._weight, self._epsilon = module.weight, module.variance_epsilon
        self.trained = [module.weight] * module.weight.requires_grad

    def gradients(self, grad: Tensor, kept: Kept) -> list[Tensor]:
        return [(grad * kept[0]).sum(0) for _ in self.trained]

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        output, *kept = NORM(x, self._weight, self._epsilon)
        return output, tuple(kept)

    def output(self, kept: Kept) -> Tensor:
        return self._weight * kept[0]

    def backward(self, grad: Tensor, kept: Kept) -> tuple[Tensor, ...]:
        return NORM_BACKWARD(grad, *kept, self._weight)


class Gate(Elementwise):
    """The SiLU of the first half of the features, times the second half."""

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        return GATE(x)[0], (x,)

    def backward(self, grad: Tensor, kept: Kept) -> tuple[Tensor, ...]:
        return GATE_BACKWARD(grad, *kept)


class Rotary(torch.autograd.Function):
    """Llama's rotation of (tokens, heads, size). Its `rotate_half` swaps the halves and negates the first."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = sin.chunk(2, -1)
        ctx.save_for_backward(cos, torch.cat([second, -first], -1))
        return ROTARY(heads, cos, torch.cat([-first, second], -1))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ROTARY(grad, *ctx.saved_tensors)[0], None, None


class Normalize(torch.autograd.Function):
    """Keeps its output for backward, where autograd would keep two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        unit, factor = normalize(x, epsilon)
        ctx.save_for_backward(unit, factor)
        return unit

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return normalize_backward(grad, *ctx.saved_tensors), None


def normalize(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Each row with a mean square of one, and the factor that made it so."""
    precise = x.to(torch.float32, copy=True)
    factor = torch.linalg.vector_norm(precise, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return precise.mul_(factor).to(x.dtype), factor


def normalize_backward(grad: Tensor, unit: Tensor, factor: Tensor) -> Tensor:
    along = (grad * unit).sum(-1, keepdim=True)
    return torch.addcmul(grad, unit, along, value=-1 / unit.shape[-1]).mul_(factor.to(grad.dtype))


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    unit, factor = normalize(x, epsilon)
    return weight * unit, unit, factor


def _norm_backward(grad: Tensor, unit: Tensor, factor: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return weight * unit, normalize_backward(weight * grad, unit, factor)


def _gate(x: Tensor) -> tuple[Tensor]:
    gate, up = x.chunk(2, -1)
    return (F.silu(gate).mul_(up),)


def _gate_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (gate, up), both = x.chunk(2, -1), torch.empty_like(x)
    opened, (of_gate, of_up) = F.silu(gate), both.chunk(2, -1)
    torch.mul(grad, opened, out=of_up)
    torch.ops.aten.silu_backward.grad_input(grad.mul_(up), gate, grad_input=of_gate)
    return opened.mul_(up), both


def _rotary(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor]:
    return (torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin).to(heads.dtype),)


NORM, NORM_BACKWARD = Fused(on_gpu.norm, _norm), Fused(on_gpu.norm_backward, _norm_backward)
GATE, GATE_BACKWARD = Fused(on_gpu.gate, _gate), Fused(on_gpu.gate_backward, _gate_backward)
ROTARY = Fused(on_gpu.rotary, _rotary)
