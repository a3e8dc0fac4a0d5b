"""Chains of elementwise operations as one compiled kernel each, for any number of rows."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft._compat.torch import with_any_length
from lit_ft.compute.cuda.trial import passes_trial

Function = Callable[..., tuple[Tensor, ...]]
_FEWEST_VALUES = 2**20  # below this, the call of a compiled function takes longer than what it replaces


class Fused:
    """A function of tensors, with a form for GPUs. Matrices have a row for each token, and vectors are weights."""

    def __init__(self, on_gpu: Function, portable: Function) -> None:
        self.on_gpu, self.portable = on_gpu, portable

    @cached_property
    def _compiled(self) -> Function:
        return torch.compile(self.on_gpu, dynamic=False)

    def compiled(self, *arguments: Tensor | float) -> tuple[Tensor, ...]:
        """Whatever else the compiler would tell apart is held constant."""
        marked = (
            one if not isinstance(one, Tensor) else with_any_length(one) if one.ndim > 1 else one.detach()
            for one in arguments
        )
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            return self._compiled(*marked)

    def __call__(self, rows: Tensor, *others: Tensor | float) -> tuple[Tensor, ...]:
        if rows.is_cuda and rows.numel() >= _FEWEST_VALUES:
            kind = tuple((one.shape[1:], one.dtype) for one in (rows, *others) if isinstance(one, Tensor))
            sides = partial(self.compiled, rows, *others), partial(_on_copies, self.portable, rows, *others)
            if passes_trial(f"The compiled {self.on_gpu.__name__}", kind, *sides):
                return self.compiled(rows, *others)
        return self.portable(rows, *others)


def _on_copies(function: Function, *arguments: Tensor | float) -> tuple[Tensor, ...]:
    """The portable form may overwrite its arguments."""
    return function(*(one.clone() if isinstance(one, Tensor) else one for one in arguments))


def norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    factor = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    unit = (x * factor).to(x.dtype)
    return weight * unit, unit, factor


def norm_backward(grad: Tensor, unit: Tensor, factor: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    inner = weight.float() * grad
    onward = (inner - unit * (inner * unit).mean(-1, keepdim=True)) * factor
    return weight * unit, onward.to(unit.dtype)


def gate(x: Tensor) -> tuple[Tensor]:
    opening, up = x.chunk(2, -1)
    return (F.silu(opening) * up,)


def gate_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    opening, up = x.float().chunk(2, -1)
    sigmoid = opening.sigmoid()
    opened = opening * sigmoid
    parts = grad * up * (sigmoid + opened * (1 - sigmoid)), grad * opened
    return (opened * up).to(x.dtype), torch.cat([part.to(x.dtype) for part in parts], -1)


def rotary(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> tuple[Tensor]:
    swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return ((heads * cos + swapped * signed_sin).to(heads.dtype),)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient. The targets are a column."""
    precise = logits.float()
    total = precise.logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    return total - precise.gather(1, targets), ((precise - total).exp() - is_target.float()).to(logits.dtype)
