"""`model.quantize`: frozen base weights in 4 or 8 bits, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from lit_ft._compat.transformers import mark_loaded

DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")
"""Stored formats that have no backward pass, and that transformers can unpack as it loads."""


def config(quantize: str | None, dtype: torch.dtype, unquantized: list[str]) -> BitsAndBytesConfig | None:
    skipped = {"llm_int8_skip_modules": [*unquantized, "lm_head"]} if unquantized else {}
    if quantize == "int8":
        # Outlier columns are chosen per batch, which would make a row's result depend on its neighbours.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, **skipped)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    return BitsAndBytesConfig(load_in_4bit=True, **options, **skipped) if quantize else None


def replace_linear(model: PreTrainedModel, path: str, quantize: str, dtype: torch.dtype) -> nn.Module:
    """Quantize a layer that has its weight, as `config` would have."""
    from bitsandbytes import nn as bnb

    plain = model.get_submodule(path)
    sizes, weight = (plain.in_features, plain.out_features, False), plain.weight.data
    if quantize == "int8":
        layer = bnb.Linear8bitLt(*sizes, has_fp16_weights=False, device="meta")
        layer.weight = bnb.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False).to(weight.device)
    else:
        layer = bnb.Linear4bit(*sizes, dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
    layer.bias = plain.bias
    mark_loaded(layer, layer.weight)
    model.set_submodule(path, layer)
    setattr(model, f"is_loaded_in_{8 if quantize == 'int8' else 4}bit", True)  # peft asks
    return layer


def is_4bit(layer: object) -> bool:
    """By name, so that bitsandbytes need not be imported."""
    return (type(layer).__module__, type(layer).__name__) == ("bitsandbytes.nn.modules", "Linear4bit")


def shardable(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as a column of the dtype that FSDP gathers in, so that it has nothing to cast."""
    return packed.view(-1).view(dtype)[:, None]


def prepare_for_sharding(model: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[str, int]:
    """Make 4-bit weights plain parameters, and return how many weights each stands for."""
    sizes = {}
    for name, weight in list(model.named_parameters()):
        if weight.dtype == torch.uint8:
            path, _, key = name.rpartition(".")
            module, sizes[name] = model.get_submodule(path), 2 * weight.numel()
            if is_4bit(module):
                module.quant_state = weight.quant_state  # type: ignore[attr-defined]
                module.quant_state.to(device)  # in place; no strategy knows of it
            setattr(module, key, nn.Parameter(shardable(weight.data, dtype), requires_grad=False))
    return sizes


def dequantized(packed: Tensor, state: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(packed.data.view(torch.uint8).view(-1, 1), state)


def keep_differentiable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, a pass in eval mode repacks 4-bit weights, and every later gradient is wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
