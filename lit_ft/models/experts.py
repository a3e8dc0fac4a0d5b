"""The experts of a mixture. Each projection of a block's experts is one stack of matrices, not a linear layer."""

from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft._compat.transformers import packed_parameter
from lit_ft.common.overrides import overriding
from lit_ft.models.quantize import dequantized

_BLOCK = 64
_BITS_OF_A_COUNT = 4  # eight sizes between powers of two, which adds at most an eighth


def is_stack(module: nn.Module, name: str) -> bool:
    return type(module).__name__.endswith("Experts") and (name.endswith("_proj") or name == "weight")


def stacks_of(module: nn.Module) -> list[str]:
    return [name for name, _ in module.named_parameters(recurse=False) if is_stack(module, name)]


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if stacks_of(module)}


def packed_shapes(module: nn.Module) -> dict[str, tuple[str, torch.Size]]:
    """For each of its quantized stacks, the method and the shape that it stands for."""
    return getattr(module, "packed_shapes", {})


def quantize(experts: Any, name: str, method: str) -> None:
    """As a linear layer's weight would be: NF4 in blocks, or int8 with a scale for each output."""
    from bitsandbytes.functional import quantize_4bit

    stack = getattr(experts, name).data
    if method == "int8":
        scales = stack.abs().amax(1 if getattr(experts, "is_transposed", True) else 2, keepdim=True).float().div(127)
        parts = [(one / scale.clamp(min=1e-30)).round_().char() for one, scale in zip(stack, scales, strict=True)]
        packed = torch.stack(parts)
    else:
        each = [stack] if stack[0].numel() % _BLOCK else stack  # the same blocks, in less memory
        pairs = [quantize_4bit(one, blocksize=_BLOCK, quant_type="nf4") for one in each]
        packed, scales = torch.cat([one for one, _ in pairs]), torch.cat([state.absmax for _, state in pairs])
        scales = scales.to(stack.dtype)  # each is one of the weights
    setattr(experts, name, packed_parameter(packed, stack.shape))
    setattr(experts, f"{name}_scales", scales)  # no buffer yet: transformers would take it for one to initialize
    experts.packed_shapes = {**packed_shapes(experts), name: (method, stack.shape)}


def matrices(experts: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """A stack, unpacked, in this dtype."""
    stack = getattr(experts, name)
    if name not in packed_shapes(experts):
        return stack.to(dtype)
    (method, shape), scales = packed_shapes(experts)[name], getattr(experts, f"{name}_scales")
    if method == "int8":
        return stack.to(dtype).mul_(scales)
    from bitsandbytes.functional import QuantState

    # bitsandbytes' AVX512 kernel takes the wrong scales unless each row is whole blocks.
    rows = torch.Size([1, shape.numel()] if shape.numel() % _BLOCK else [shape.numel() // _BLOCK, _BLOCK])
    state = QuantState(scales.float(), rows, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    return dequantized(stack, state).reshape(shape)


def unpack_on_use(model: nn.Module) -> None:
    """Give quantized experts, and any adapters around them, a forward pass that works on what they hold."""
    for module in model.modules():
        for name in packed_shapes(module):
            module.register_buffer(f"{name}_scales", vars(module).pop(f"{name}_scales"), persistent=False)
        if packed_shapes(module.get_base_layer() if isinstance(module, ParamWrapper) else module):
            module.forward = MethodType(forward, module)


def forward(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The layer's own code, on stacks in the dtype that is computed in. Unpacked ones are not kept for backward."""
    kind, wrappers = hidden.device.type, list[ParamWrapper]()
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    while isinstance(layer, ParamWrapper):
        wrappers, layer = [*wrappers, layer], layer.base_layer
    # Looked up now, because a teacher's weights are in place only during its pass.
    factors = [
        _factors(one, name, dtype) for one in wrappers if not one.disable_adapters for name in one.active_adapters
    ]

    def run(*args: Any) -> Tensor:
        stacks = {name: matrices(layer, name, dtype) for name in stacks_of(layer)}
        for name, left, right, scale in factors:
            stacks[name] = torch.baddbmm(stacks[name], left, right, alpha=scale)
        with overriding((layer, name, stack) for name, stack in stacks.items()):
            return type(layer).forward(layer, *args, **kwargs)

    repeats = packed_shapes(layer) and torch.is_grad_enabled()
    compute = partial(checkpoint, run, use_reentrant=False) if repeats else run
    if kind == "cpu" and dtype.itemsize < 4 and _is_routing(hidden, *args):
        return compute(*with_fillers(hidden, *args))[: len(hidden)]
    return compute(hidden, *args)


def _is_routing(hidden: Tensor, *args: Any) -> bool:
    """Most families give each token's chosen experts and their weights."""
    return hidden.ndim == 2 and [getattr(arg, "ndim", 0) for arg in args] == [2, 2] and args[0].dtype == torch.long


def with_fillers(hidden: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Append tokens of zeros, routed so that the experts' numbers of rows are round.

    A CPU compiles a 16-bit matmul for each new shape, which takes several times as long as an expert's product.
    """
    counts, top_k = chosen.flatten().bincount(), chosen.shape[1]
    steps = 2 ** (counts.float().frexp().exponent - _BITS_OF_A_COUNT).clamp(min=0)
    fillers = torch.repeat_interleave(-counts % steps)
    fillers = F.pad(fillers, (0, -len(fillers) % top_k)).view(-1, top_k)  # the first expert takes what is left over
    rows = (0, 0, 0, len(fillers))
    return F.pad(hidden, rows), torch.cat([chosen, fillers]), F.pad(weights, rows)


def _factors(wrapper: ParamWrapper, adapter: str, dtype: torch.dtype) -> tuple[str, Tensor, Tensor, float]:
    with overriding([(wrapper, "get_param", lambda: torch.empty(0, dtype=dtype))]):  # peft casts them to its dtype
        return wrapper.parameter_name, *wrapper.get_delta_factors(adapter)
