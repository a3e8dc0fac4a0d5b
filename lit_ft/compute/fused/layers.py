"""Single layers, on any device and under any strategy."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from lit_ft._compat.torch import has_hooks
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.elementwise import Normalize
from lit_ft.compute.fused.projection import Adapter, project
from lit_ft.compute.fused.stored import StoredWeight, compute_dtype
from lit_ft.models import experts
from lit_ft.models.quantize import is_4bit


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    if "forward" in vars(module):
        return None
    if is_4bit(module) and not hasattr(module.weight, "quant_state"):  # sharded
        return _stored_linear
    if experts.stacks_of(module.get_base_layer() if isinstance(module, lora.ParamWrapper) else module):
        return experts.forward
    return _lora_linear if is_lora_linear(module) else _rms_norm if is_copy(type(module), LlamaRMSNorm) else None


def is_lora_linear(module: nn.Module) -> bool:
    if type(module).__module__ == "peft.tuners.lora.bnb":
        return is_4bit(module.base_layer)
    return type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)


def is_copy(found: object, original: object) -> bool:
    """Many families have Llama's layers and functions under other names. The same code is the same function."""

    def code(item: Any) -> tuple[object, ...] | None:
        own = getattr(inspect.unwrap(getattr(item, "forward", item)), "__code__", None)
        return own and (own.co_code, own.co_names, own.co_consts)

    wanted = code(original)
    return wanted is not None and code(found) == wanted


def _rms_norm(module: LlamaRMSNorm, hidden_states: Tensor) -> Tensor:
    return module.weight * Normalize.apply(hidden_states, module.variance_epsilon)


def plain_adapter(layer: lora.Linear) -> Adapter | None:
    """The layer's adapter, if all that it adds is the product of two matrices and no hook wants to see that."""
    name, *others = layer.active_adapters or [None]
    if layer.merged or layer.disable_adapters or layer.lora_variant or others or name not in layer.lora_A:
        return None
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if up.bias is not None or has_hooks(down) or (layer.training and not isinstance(dropout, nn.Identity)):
        return None
    return Adapter(down.weight, up.weight, layer.scaling[name])


def has_own_kernel(layer: nn.Module) -> bool:
    """Without a gradient, bitsandbytes multiplies a few rows without dequantizing."""
    return is_4bit(layer) and hasattr(layer.weight, "quant_state") and not torch.is_grad_enabled()


def _stored_linear(layer: nn.Module, x: Tensor) -> Tensor:
    weight = StoredWeight([layer])
    return project(x.flatten(0, -2).to(weight.dtype), weight).unflatten(0, x.shape[:-1]).to(x.dtype)


def _lora_linear(layer: lora.Linear, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    base = layer.base_layer
    trains_base = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    stored, adapter = StoredWeight([base]), plain_adapter(layer)
    if args or kwargs or trains_base or x.dtype != stored.dtype or not adapter or has_own_kernel(base):
        return type(layer).forward(layer, x, *args, **kwargs)
    prepacked = getattr(base.forward, "__func__", None)
    weight = prepacked.weight if isinstance(prepacked, PrepackedLinear) and prepacked.suits(x) else stored
    return project(x.reshape(-1, x.shape[-1]), weight, [adapter]).unflatten(0, x.shape[:-1])


class PrepackedLinear:
    """Stands in for the `forward` of a linear layer."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype, training: bool) -> None:
        self.module, self.weight = layer, PrepackedWeight([layer], dtype, training)
        self.bytes = self.weight.bytes

    def prepare(self) -> bool:
        return self.weight.prepare()

    def suits(self, x: Tensor) -> bool:
        return x.ndim > 1 and x.numel() > 0 and compute_dtype(x) == self.weight.dtype

    def __call__(self, layer: nn.Module, x: Tensor) -> Tensor:
        if not self.suits(x):
            return type(layer).forward(layer, x)
        return project(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
