"""Faster `forward` functions for single layers, which work on any device and under any strategy.

Each takes the layer first. Its input keeps the name that it has in the `forward` that it replaces, such as peft's `x`.
A prepacked weight is a copy of a constant weight in the layout of the CPU's matmul.
"""

import inspect
from collections.abc import Callable
from typing import TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from lit_ft._compat.torch import has_hooks
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.adapters import Adapter, cast_adapter
from lit_ft.compute.fused.elementwise import Normalize
from lit_ft.compute.fused.projection import Weight, project
from lit_ft.compute.fused.stored import StoredWeight, compute_dtype
from lit_ft.models import experts
from lit_ft.models.quantize import is_4bit


def fused_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """Return our replacement for a single layer's `forward`, or None if the layer keeps its own."""
    if "forward" in vars(module):  # someone else has replaced it
        return None
    if is_4bit(module) and not hasattr(module.weight, "quant_state"):
        return _sharded_4bit_linear
    if experts.fused_weight_names(module.get_base_layer() if isinstance(module, lora.ParamWrapper) else module):
        return experts.forward
    if is_lora_linear(module):
        return _lora_linear
    if has_same_code(type(module), LlamaRMSNorm):
        return _rms_norm
    return None


def is_lora_linear(module: nn.Module) -> TypeGuard[lora.Linear]:
    """Return whether the module is peft's LoRA layer around a plain or 4-bit linear layer."""
    if type(module).__module__ == "peft.tuners.lora.bnb":
        return is_4bit(module.base_layer)
    return type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)


def has_same_code(candidate: object, original: object) -> bool:
    """Return whether two functions, or the `forward`s of two module classes, have the same bytecode.

    Many model families have Llama's layers and functions under other names, and this finds them so they can be fused.
    """
    original_code = _bytecode(original)
    return original_code is not None and _bytecode(candidate) == original_code


def _bytecode(function_or_class: object) -> tuple[object, ...] | None:
    """Return the instructions, names and constants of a function or of a class's `forward`, if it has any."""
    function = getattr(function_or_class, "forward", function_or_class)
    if not callable(function):
        return None
    code = getattr(inspect.unwrap(function), "__code__", None)
    return None if code is None else (code.co_code, code.co_names, code.co_consts)


def _rms_norm(module: LlamaRMSNorm, hidden_states: Tensor) -> Tensor:
    """Compute Llama's RMSNorm, and save less for the backward pass than its own code does."""
    return module.weight * Normalize.apply(hidden_states, module.variance_epsilon)


def plain_adapter(layer: lora.Linear) -> Adapter | None:
    """Return the layer's LoRA adapter if all that it adds is `scale * x @ A.T @ B.T`, and None otherwise.

    That rules out merged, disabled and multiple adapters, variants such as DoRA, a bias and active dropout. It also
    rules out a hook on A, which would not be called.
    """
    name, *other_names = layer.active_adapters or [None]
    if layer.merged or layer.disable_adapters or layer.lora_variant or other_names or name not in layer.lora_A:
        return None

    lora_a, lora_b = layer.lora_A[name], layer.lora_B[name]
    has_dropout = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
    if lora_b.bias is not None or has_hooks(lora_a) or has_dropout:
        return None
    return Adapter(lora_a.weight, lora_b.weight, layer.scaling[name])


def uses_4bit_kernel(layer: nn.Module) -> bool:
    """Return whether a linear layer is better left to bitsandbytes in this call.

    Without a gradient, bitsandbytes multiplies a few tokens by a 4-bit weight without dequantizing it.
    """
    return is_4bit(layer) and hasattr(layer.weight, "quant_state") and not torch.is_grad_enabled()


def _sharded_4bit_linear(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a 4-bit linear layer whose weight is sharded, and so is a plain tensor without a `quant_state`.

    That state is what dequantizing needs, and `StoredWeight` takes it from the layer instead.
    """
    weight = StoredWeight([layer])
    return project(x.flatten(0, -2).to(weight.dtype), weight).unflatten(0, x.shape[:-1]).to(x.dtype)


def _lora_linear(layer: lora.Linear, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Apply a frozen linear layer and its LoRA adapter as one autograd node, or fall back to peft's code.

    `x` is (..., in_features). Any further argument, such as peft's `adapter_names`, causes the fallback.
    """
    base = layer.base_layer
    trains_base = base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad)
    weight: Weight = StoredWeight([base])
    adapter = plain_adapter(layer)
    if args or kwargs or trains_base or x.dtype != weight.dtype or adapter is None or uses_4bit_kernel(base):
        return type(layer).forward(layer, x, *args, **kwargs)

    base_forward = getattr(base.forward, "__func__", None)
    if isinstance(base_forward, PrepackedLinear) and base_forward.accepts(x):
        weight = base_forward.weight
    return project(x.reshape(-1, x.shape[-1]), weight, cast_adapter(adapter, weight.dtype)).unflatten(0, x.shape[:-1])


class PrepackedLinear:
    """A replacement for a linear layer's `forward` that uses a copy of its weight in the CPU matmul's layout.

    It has the interface that `Fusions` uses of a `FusedModule`. `training` says whether backward passes will run.
    """

    def __init__(self, layer: nn.Module, dtype: torch.dtype, training: bool) -> None:
        self.module = layer
        self.weight = PrepackedWeight([layer], dtype, training)
        self.prepacked_bytes = self.weight.prepacked_bytes

    def prepare(self) -> bool:
        """Get the prepacked weight ready for a pass, and return whether it can be used in it."""
        return self.weight.prepare()

    def accepts(self, inputs: Tensor) -> bool:
        """Return whether `inputs` is a non-empty batch that would be computed in the prepacked weight's dtype."""
        return inputs.ndim > 1 and inputs.numel() > 0 and compute_dtype(inputs) == self.weight.dtype

    def __call__(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Apply the layer to `x`, from (..., in_features) to (..., out_features)."""
        if not self.accepts(x):
            return type(layer).forward(layer, x)
        return project(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
