"""Hold a model's frozen linear layers in 4 or 8 bits through bitsandbytes, for the option `model.quantize`."""

import traceback
from collections.abc import Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from peft.tuners.lora.dora import DoraLinearLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from lit_ft._compat.transformers import mark_loaded

DEQUANTIZED_FORMATS = ("fp8", "mxfp4", "compressed-tensors")
"""The checkpoint formats that transformers is asked to dequantize as it loads, since they have no backward pass."""

_NF4_WEIGHTS_PER_BYTE = 2


def bitsandbytes_config(quantize: str | None, dtype: torch.dtype, unquantized: list[str]) -> BitsAndBytesConfig | None:
    """Return the config with which `from_pretrained` quantizes a model, or None if `quantize` is None.

    Args:
        quantize: `nf4`, `int8` or None.
        dtype: The dtype that 4-bit layers compute in.
        unquantized: The names of modules to leave as they are, besides the LM head.
    """
    if not quantize:
        return None

    # A list replaces transformers' default, which skips the head. Despite its name, it applies to 4 bits too.
    skip_options = {"llm_int8_skip_modules": [*unquantized, "lm_head"]} if unquantized else {}
    if quantize == "int8":
        # Outlier columns are chosen per batch, which would make a sequence's result depend on its neighbours.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0, **skip_options)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        **skip_options,
    )


def replace_linear(model: PreTrainedModel, path: str, quantize: str, dtype: torch.dtype) -> nn.Module:
    """Replace the loaded linear layer at `path` by an `nf4` or `int8` one, and return the new layer.

    This is for a checkpoint that is stored quantized in another format, where `bitsandbytes_config` can't be used.
    `dtype` is what a 4-bit layer computes in.
    """
    from bitsandbytes import nn as bnb

    linear = model.get_submodule(path)
    weight = linear.weight.data
    sizes = (linear.in_features, linear.out_features)
    if quantize == "int8":
        layer = bnb.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False, device="meta")
        # bitsandbytes quantizes a parameter as `to` moves it.
        layer.weight = bnb.Int8Params(weight.cpu(), requires_grad=False, has_fp16_weights=False).to(weight.device)
        loaded_flag = "is_loaded_in_8bit"
    else:
        layer = bnb.Linear4bit(*sizes, bias=False, compute_dtype=dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
        loaded_flag = "is_loaded_in_4bit"
    layer.bias = linear.bias

    mark_loaded(layer, layer.weight)
    model.set_submodule(path, layer)
    setattr(model, loaded_flag, True)  # peft chooses its kind of LoRA layer by this
    return layer


def is_4bit(layer: object) -> bool:
    """Return whether the layer is bitsandbytes' `Linear4bit`."""
    return _is_bitsandbytes(layer, "Linear4bit")


def _is_bitsandbytes(layer: object, class_name: str) -> bool:
    """Return whether the layer is of one of bitsandbytes' classes, without importing bitsandbytes."""
    layer_class = type(layer)
    return layer_class.__module__ == "bitsandbytes.nn.modules" and layer_class.__name__ == class_name


def failed_weight_reader(error: RuntimeError) -> nn.Module | None:
    """Return the module in which an error arose, if its own code reads a `weight` and it has a quantized layer.

    Such a weight holds packed integers, which only that layer can multiply by.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    in_modules = [frame for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)]
    if not in_modules or isinstance(error, torch.OutOfMemoryError):
        return None
    module = in_modules[-1].f_locals["self"]
    layers = [layer for child in module.children() for layer in child.modules()]
    has_quantized_layer = any(is_4bit(layer) or _is_bitsandbytes(layer, "Linear8bitLt") for layer in layers)
    return module if has_quantized_layer and "weight" in in_modules[-1].f_code.co_names else None


def shardable(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a view of a quantized weight's bytes as an `(n, 1)` tensor of `dtype`.

    If that is the dtype that FSDP gathers in, FSDP casts nothing, and the bytes arrive unchanged.
    """
    return packed.view(-1).view(dtype)[:, None]


def prepare_for_sharding(model: nn.Module, dtype: torch.dtype, device: torch.device) -> dict[str, int]:
    """View each 4-bit weight's bytes as a plain parameter of `dtype`, which a strategy can shard like any other.

    The result is each such weight's number of elements before quantization, by name.
    """
    weight_counts = {}
    for name, weight in list(model.named_parameters()):
        if weight.dtype != torch.uint8:
            continue

        weight_counts[name] = _NF4_WEIGHTS_PER_BYTE * weight.numel()
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if is_4bit(module):
            module.quant_state = weight.quant_state  # type: ignore[attr-defined]
            module.quant_state.to(device)  # this moves the scales in place; no strategy knows of them
        setattr(module, attribute, nn.Parameter(shardable(weight.data, dtype), requires_grad=False))
    return weight_counts


def dequantize_nf4(packed: Tensor, state: object) -> Tensor:
    """Return a 4-bit weight as floats, for code that multiplies by it without going through bitsandbytes' layer.

    `packed` holds the weight's bytes, and may be viewed as any dtype, as `shardable` leaves it. `state` is
    bitsandbytes' `QuantState`, which has the scales and gives the result its shape and dtype.
    """
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(packed.data.view(torch.uint8).view(-1, 1), state)


def flatten_int8_inputs(model: nn.Module) -> None:
    """Have the model's 8-bit layers take inputs of any shape, as other linear layers do.

    bitsandbytes fails on more than three dimensions, and DeepSeek's latent attention gives a layer four.
    """
    for module in model.modules():
        if _is_bitsandbytes(module, "Linear8bitLt"):
            module.forward = MethodType(_forward_flattened, module)


def _forward_flattened(layer: nn.Module, inputs: Tensor) -> Tensor:
    outputs = type(layer).forward(layer, inputs.reshape(-1, inputs.shape[-1]))
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def dequantize_for_dora(model: nn.Module) -> None:
    """Hand each DoRA layer its base layer's weight as floats, in place of a bitsandbytes layer.

    DoRA needs that weight's norms in every forward pass. peft's own way to dequantize it doesn't recognize a sharded
    4-bit weight, and on a CPU it leaves an 8-bit one without its scales.
    """
    for module in model.modules():
        if isinstance(module, DoraLinearLayer):
            module.register_forward_pre_hook(_with_dequantized_base_layer, with_kwargs=True)


def _with_dequantized_base_layer(
    _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, nn.Module]
) -> tuple[tuple[Tensor, ...], Mapping[str, object]] | None:
    """Return a DoRA layer's arguments with a stand-in for a quantized base layer, or None for any other."""
    layer: Any = kwargs["base_layer"]
    if is_4bit(layer):
        weight = dequantize_nf4(layer.weight, layer.quant_state)
    elif _is_bitsandbytes(layer, "Linear8bitLt"):
        weight = dequantize_bnb_weight(layer.weight, layer.state)
    else:
        return None
    return args, {**kwargs, "base_layer": SimpleNamespace(weight=weight, bias=layer.bias)}


def keep_differentiable(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking the model's 4-bit weights for inference.

    On a CPU with AVX512-BF16 it does so during a forward pass in eval mode, and every later gradient is wrong.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
