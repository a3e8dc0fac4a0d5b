"""Faster forms of common layers. Each gives its layer's result, and steps aside for anything unusual."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D):
            module.__class__ = FusedLoRALinear
        elif _code(type(module)) == _code(LlamaRMSNorm) and "forward" not in vars(module):
            module.forward = partial(_rms_norm, module)


def _code(kind: type[nn.Module]) -> tuple[Any, ...] | None:
    """Many families have a copy of Llama's layer under another name. The same code is the same function."""
    code = getattr(kind.forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return module.weight * _Normalize.apply(hidden_states, module.variance_epsilon)


class _Normalize(torch.autograd.Function):
    """Keeps its output for backward, where autograd would keep two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, epsilon: float) -> Tensor:
        precise = x.to(torch.float32, copy=True)
        factor = (
            torch.linalg.vector_norm(precise, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        )
        output = precise.mul_(factor).to(x.dtype)
        ctx.save_for_backward(output, factor)
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        output, factor = ctx.saved_tensors
        along = (slope * output).sum(-1, keepdim=True).div_(output.shape[-1])
        return torch.addcmul(slope, output, along, value=-1).mul_(factor.to(slope.dtype)), None


class FusedLoRALinear(lora.Linear):
    """Casts the small matrices rather than the activations, and adds their product in the matmul."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, active = self.base_layer, self.active_adapters
        unusual = args or kwargs or self.merged or self.disable_adapters or self.lora_variant or len(active) != 1
        if unusual or active[0] not in self.lora_A or base.weight.requires_grad or x.dtype != base.weight.dtype:
            return super().forward(x, *args, **kwargs)
        down, up, dropout = self.lora_A[active[0]], self.lora_B[active[0]], self.lora_dropout[active[0]]
        trains_bias = up.bias is not None or (base.bias is not None and base.bias.requires_grad)
        if trains_bias or down._forward_hooks or (self.training and not isinstance(dropout, nn.Identity)):
            return super().forward(x)
        weight = base.weight if isinstance(base, nn.Linear) else base.weight.T
        return _LoRAProduct.apply(x, weight, base.bias, down.weight, up.weight, self.scaling[active[0]])


class _LoRAProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        down, up = down.to(x.dtype), up.to(x.dtype)
        low = rows @ down.T
        output = x.new_empty(*x.shape[:-1], len(weight))
        flat = torch.mm(rows, weight.T, out=output.view(len(rows), -1)).addmm_(low, up.T, alpha=scale)
        if bias is not None:
            flat += bias
        ctx.save_for_backward(rows, low, weight, down, up)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        rows, low, weight, down, up = ctx.saved_tensors
        flat = slope.reshape(len(rows), -1)
        low_slope = (flat @ up).mul_(ctx.scale)
        up_slope = (low.T @ flat).mul_(ctx.scale).T  # several times faster than flat.T @ low
        x_slope = None
        if ctx.needs_input_grad[0]:
            x_slope = (flat @ weight).addmm_(low_slope, down).view(*slope.shape[:-1], -1)
        return x_slope, None, None, low_slope.T @ rows, up_slope, None
