"""Quantize and run the fused expert weights of a mixture-of-experts (MoE) model.

transformers keeps each projection of a block's experts as one parameter of shape `(experts, out, in)` or
`(experts, in, out)`, and not as linear layers. bitsandbytes only quantizes linear layers, so this module does it.
Such a parameter is a "fused weight" here, and "packed" means its quantized bytes.
"""

from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft._compat.transformers import packed_parameter
from lit_ft.common.overrides import overriding
from lit_ft.models.quantize import dequantize_nf4

_NF4_BLOCK_SIZE = 64  # how many values share one scale
_INT8_MAX = 127
_MIN_INT8_SCALE = 1e-30  # so that a channel of zeros isn't divided by zero
# `append_filler_tokens` rounds an expert's token count up to this many significant bits. That leaves eight sizes
# between two powers of two, and adds at most an eighth.
_TOKEN_COUNT_BITS = 4
_MAX_ROUTED_SHARE = 2 / 3  # of the experts; to copy out the bytes of more would cost more than to dequantize all


class _LoraUpdate(NamedTuple):
    """What an adapter adds to one fused expert weight: `scale * left @ right`, for each expert."""

    weight_name: str
    left: Tensor  # (experts, matrix rows, rank)
    right: Tensor  # (experts, rank, matrix columns)
    scale: float


def is_fused_weight(module: nn.Module, name: str) -> bool:
    """Return whether the module's parameter of this name is a fused expert weight."""
    return type(module).__name__.endswith("Experts") and (name.endswith("_proj") or name == "weight")


def fused_weight_names(module: nn.Module) -> list[str]:
    """Return the names of the fused expert weights that the module itself holds."""
    return [name for name, _ in module.named_parameters(recurse=False) if is_fused_weight(module, name)]


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that hold fused expert weights, by their names."""
    return {name: module for name, module in model.named_modules() if fused_weight_names(module)}


def packed_shapes(module: nn.Module) -> dict[str, tuple[str, torch.Size]]:
    """Return the quantization method and the original shape of each of the module's quantized expert weights."""
    return getattr(module, "packed_shapes", {})


def quantize(experts: Any, name: str, method: str) -> None:
    """Replace one fused weight of an experts module by its `nf4` or `int8` form, as a linear layer's would be."""
    weight = getattr(experts, name).data
    if method == "int8":
        input_dim = 1 if getattr(experts, "is_transposed", True) else 2
        packed, scales = _quantize_int8(weight, input_dim)
    else:
        packed, scales = _quantize_nf4(weight)

    setattr(experts, name, packed_parameter(packed, weight.shape))
    # `dequantize_on_forward` makes this a buffer later. During loading, transformers would initialize a buffer.
    setattr(experts, f"{name}_scales", scales)
    experts.packed_shapes = {**packed_shapes(experts), name: (method, weight.shape)}


def _quantize_int8(weight: Tensor, input_dim: int) -> tuple[Tensor, Tensor]:
    """Return a fused expert weight in int8, and an fp32 scale for each output channel of each expert.

    `input_dim` is the dimension of the input features, 1 or 2. The scales have the weight's shape, with 1 there.
    """
    scales = weight.abs().amax(input_dim, keepdim=True).float().div(_INT8_MAX)
    rounded_matrices = [
        (matrix / scale.clamp(min=_MIN_INT8_SCALE)).round_().char()
        for matrix, scale in zip(weight, scales, strict=True)
    ]
    return torch.stack(rounded_matrices), scales


def _quantize_nf4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a fused expert weight in NF4, as bytes of shape `(numel / 2, 1)`, and the scale of each block."""
    from bitsandbytes.functional import quantize_4bit

    # Where no block spans two experts, quantizing one expert at a time gives the same blocks in less memory.
    blocks_span_experts = weight[0].numel() % _NF4_BLOCK_SIZE != 0
    chunks = [weight] if blocks_span_experts else weight
    quantized_chunks = [quantize_4bit(chunk, blocksize=_NF4_BLOCK_SIZE, quant_type="nf4") for chunk in chunks]

    packed = torch.cat([packed_chunk for packed_chunk, _ in quantized_chunks])
    scales = torch.cat([state.absmax for _, state in quantized_chunks])
    return packed, scales.to(weight.dtype)  # a scale is its block's largest absolute value, so this cast is exact


def dequantize_fused_weight(experts: nn.Module, name: str, dtype: torch.dtype, routed: Tensor | None = None) -> Tensor:
    """Return one fused weight of an experts module in this dtype, dequantized if it is quantized.

    With `routed`, which holds indices of experts, the result has only their matrices.
    """
    weight = getattr(experts, name)
    if name not in packed_shapes(experts):
        return _select(weight, routed).to(dtype)

    method, shape = packed_shapes(experts)[name]
    scales = getattr(experts, f"{name}_scales")
    if method == "int8":
        return _select(weight, routed).to(dtype).mul_(_select(scales, routed))

    from bitsandbytes.functional import QuantState

    if routed is not None:
        weight = _select(weight.data.view(torch.uint8).view(shape[0], -1), routed)
        scales = _select(scales.view(shape[0], -1), routed).flatten()
        shape = torch.Size([len(routed), *shape[1:]])

    # bitsandbytes' AVX512 kernel takes the wrong scales unless each matrix row consists of whole blocks.
    block_count, remainder = divmod(shape.numel(), _NF4_BLOCK_SIZE)
    flat_shape = torch.Size([1, shape.numel()] if remainder else [block_count, _NF4_BLOCK_SIZE])
    state = QuantState(scales.float(), flat_shape, blocksize=_NF4_BLOCK_SIZE, quant_type="nf4", dtype=dtype)
    return dequantize_nf4(weight, state).reshape(shape)


def _select(by_expert: Tensor, routed: Tensor | None) -> Tensor:
    """Return the entries of a tensor (experts, ...) for the `routed` experts, or for all if that is None."""
    return by_expert if routed is None else by_expert.index_select(0, routed)


def dequantize_on_forward(model: nn.Module) -> None:
    """Give quantized experts, and any LoRA wrappers around them, a forward pass that dequantizes their weights.

    Call this once, after the model is loaded and adapted. It also turns the scales into buffers.
    """
    for module in model.modules():
        for name in packed_shapes(module):
            scales = vars(module).pop(f"{name}_scales")
            module.register_buffer(f"{name}_scales", scales, persistent=False)

        base_layer = module.get_base_layer() if isinstance(module, ParamWrapper) else module
        if packed_shapes(base_layer):
            module.forward = MethodType(forward, module)


def forward(layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: object) -> Tensor:
    """Run an experts module's own forward code on its dequantized weights, with any LoRA updates added to them.

    Dequantized weights are not kept for the backward pass, which computes them again. If the tokens go to few of the
    experts, as in decoding, only those are dequantized, and the module runs as if it had no others.

    Args:
        layer: The experts module, or the outermost of peft's wrappers around it.
        hidden: The hidden states, `(tokens, hidden)` in most model families.
        *args: The module's other inputs. In most families, each token's chosen experts and their routing weights.
        **kwargs: The module's keyword arguments.
    """
    device_type = hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
    # The adapters' weights are read here and not in `run_experts`, which the backward pass runs again. A frozen copy of
    # the model, such as a teacher, swaps its own weights in only for the length of its forward pass.
    experts, lora_updates = _unwrap_adapters(layer, dtype)
    can_select = _has_top_k_routing(hidden, *args) and _has_separable_experts(experts)

    def run_experts(*inputs: Tensor) -> Tensor:
        routed = _routed_experts(inputs[1], experts.num_experts) if can_select else None
        weights = {name: dequantize_fused_weight(experts, name, dtype, routed) for name in fused_weight_names(experts)}
        for name, left, right, scale in lora_updates:
            weights[name] = torch.baddbmm(weights[name], _select(left, routed), _select(right, routed), alpha=scale)

        attributes: dict[str, object] = {**weights}
        if routed is not None:
            biases = {name: getattr(experts, f"{name}_bias") for name in weights if experts.has_bias}
            attributes |= {f"{name}_bias": _select(bias, routed) for name, bias in biases.items()}
            attributes["num_experts"] = len(routed)
            inputs = (inputs[0], torch.searchsorted(routed, inputs[1].contiguous()), inputs[2])
        with overriding((experts, name, value) for name, value in attributes.items()):
            return type(experts).forward(experts, *inputs, **kwargs)

    is_recomputed = packed_shapes(experts) and torch.is_grad_enabled()
    run = partial(checkpoint, run_experts, use_reentrant=False) if is_recomputed else run_experts

    is_16_bit_on_cpu = device_type == "cpu" and dtype.itemsize < 4
    if is_16_bit_on_cpu and _has_top_k_routing(hidden, *args):
        return run(*append_filler_tokens(hidden, *args))[: len(hidden)]
    return run(hidden, *args)


def _has_separable_experts(experts: nn.Module) -> bool:
    """Return whether the module is quantized, and can run on some of its experts as if it had no others.

    transformers' `use_experts_implementation` sets `has_bias` on the modules whose experts are just their matrices and
    biases, unless a norm follows each. No block of NF4 may span two experts.
    """
    if not hasattr(experts, "has_bias") or getattr(experts, "has_post_expert_norm", False):
        return False
    forms = packed_shapes(experts).values()
    return bool(forms) and all(method == "int8" or shape[1:].numel() % _NF4_BLOCK_SIZE == 0 for method, shape in forms)


def _routed_experts(chosen: Tensor, expert_count: int) -> Tensor | None:
    """Return the sorted indices of the experts in `chosen` (tokens, top_k), or None if that may be most experts.

    On an accelerator, an expert is listed once for each token that goes to it. The result's size then follows from the
    shape of `chosen`, so the host never waits to learn it.
    """
    routed = chosen.unique() if chosen.device.type == "cpu" else chosen.flatten()
    return routed.sort().values if 0 < len(routed) <= _MAX_ROUTED_SHARE * expert_count else None


def _unwrap_adapters(layer: nn.Module, dtype: torch.dtype) -> tuple[Any, list[_LoraUpdate]]:
    """Return the experts module inside peft's wrappers, and the updates of the active adapters in this dtype.

    peft nests one wrapper for each fused weight that it adapts.
    """
    lora_updates = []
    while isinstance(layer, ParamWrapper):
        if not layer.disable_adapters:
            lora_updates += [_read_lora_update(layer, adapter_name, dtype) for adapter_name in layer.active_adapters]
        layer = layer.base_layer
    return layer, lora_updates


def _read_lora_update(wrapper: ParamWrapper, adapter_name: str, dtype: torch.dtype) -> _LoraUpdate:
    """Return the low-rank factors that one adapter adds to the weight that this wrapper adapts."""
    # peft casts the factors to the dtype of the adapted weight, which is an integer dtype if that is quantized.
    with overriding([(wrapper, "get_param", lambda: torch.empty(0, dtype=dtype))]):
        return _LoraUpdate(wrapper.parameter_name, *wrapper.get_delta_factors(adapter_name))


def _has_top_k_routing(hidden: Tensor, *args: Tensor) -> bool:
    """Return whether an experts module's inputs have the usual form, which `append_filler_tokens` takes."""
    arg_ndims = [getattr(arg, "ndim", 0) for arg in args]
    return hidden.ndim == 2 and arg_ndims == [2, 2] and args[0].dtype == torch.long


def append_filler_tokens(hidden: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the experts' inputs with dummy tokens (fillers) appended, to round up each expert's token count.

    A CPU compiles a 16-bit matmul for each new shape, which takes several times as long as an expert's product. Round
    counts make the shapes recur. The fillers are zeros with a routing weight of zero, so they change no result.

    Args:
        hidden: The hidden states, `(tokens, hidden)`.
        chosen: The indices of each token's experts, `(tokens, top_k)`.
        weights: The routing weights of those experts, `(tokens, top_k)`.
    """
    top_k = chosen.shape[1]
    token_counts = chosen.flatten().bincount()  # (experts,)
    bit_lengths = token_counts.float().frexp().exponent
    multiples = 2 ** (bit_lengths - _TOKEN_COUNT_BITS).clamp(min=0)

    # List each expert's index once for every token that it lacks, and deal the list out to the fillers.
    # Expert 0 takes the choices that the last filler has left over.
    filler_choices = torch.repeat_interleave(-token_counts % multiples)
    filler_choices = F.pad(filler_choices, (0, -len(filler_choices) % top_k)).view(-1, top_k)  # (fillers, top_k)

    padding = (0, 0, 0, len(filler_choices))
    return F.pad(hidden, padding), torch.cat([chosen, filler_choices]), F.pad(weights, padding)
