"""Single layers, on any device and under any strategy."""

import inspect
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from lit_ft.compute.cpu.prepacked import AsStored, LaidOut
from lit_ft.compute.fused.elementwise import normalize, normalize_slope
from lit_ft.compute.fused.projection import Adapter, project


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D):
            module.__class__ = FusedLoRALinear
        elif is_copy(type(module), LlamaRMSNorm) and "forward" not in vars(module):
            module.forward = partial(_rms_norm, module)


def is_copy(found: Any, original: Any) -> bool:
    """Many families have Llama's layers and functions under other names. The same code is the same function."""

    def code(item: Any) -> tuple[Any, ...] | None:
        own = getattr(inspect.unwrap(getattr(item, "forward", item)), "__code__", None)
        return own and (own.co_code, own.co_names, own.co_consts)

    wanted = code(original)
    return wanted is not None and code(found) == wanted


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return module.weight * _Normalize.apply(hidden_states, module.variance_epsilon)


class _Normalize(torch.autograd.Function):
    """Keeps its output for backward, where autograd would keep two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        unit, factor = normalize(x, epsilon)
        ctx.save_for_backward(unit, factor)
        return unit

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return normalize_slope(slope, *ctx.saved_tensors), None


class FusedLoRALinear(lora.Linear):
    def plain_adapter(self) -> Adapter | None:
        """If all that the layer adds is the product of two matrices, and no hook wants to see it."""
        name, *others = self.active_adapters or [None]
        if self.merged or self.disable_adapters or self.lora_variant or others or name not in self.lora_A:
            return None
        down, up, dropout = self.lora_A[name], self.lora_B[name], self.lora_dropout[name]
        if up.bias is not None or down._forward_hooks or (self.training and not isinstance(dropout, nn.Identity)):
            return None
        return Adapter(down.weight, up.weight, self.scaling[name])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base = self.base_layer
        trains_base = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
        if args or kwargs or trains_base or x.dtype != base.weight.dtype or not (adapter := self.plain_adapter()):
            return super().forward(x, *args, **kwargs)
        stand_in = vars(base).get("forward")
        weight = stand_in.weight if isinstance(stand_in, LaidOutLinear) and stand_in.suits(x) else AsStored(base)
        return project(x.reshape(-1, x.shape[-1]), weight, [adapter]).unflatten(0, x.shape[:-1])


class LaidOutLinear:
    """Stands in for the `forward` of a linear layer."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype, fits: bool) -> None:
        self.module, self.weight = layer, LaidOut([layer], dtype, fits)
        self.bytes = self.weight.bytes

    def prepare(self) -> bool:
        return self.weight.prepare()

    def suits(self, x: Tensor) -> bool:
        return x.ndim > 1 and x.numel() > 0 and self.weight.suits(x)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.suits(x):
            return type(self.module).forward(self.module, x)
        return project(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
