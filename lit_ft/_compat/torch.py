"""torch's private names."""

import importlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_ft._compat.transformers import HOOKS_INSTALLED


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def without_hooks(module: Any, replacements: Mapping[nn.Module, Any] = {}) -> Any:
    """A copy that shares the weights. No strategy notices its calls, so ranks may make different numbers of them."""
    if module is None or module in replacements:
        return replacements.get(module)
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    vars(copy)["_modules"] = {name: without_hooks(child, replacements) for name, child in module._modules.items()}
    vars(copy).pop(HOOKS_INSTALLED, None)
    if isinstance(forward := vars(module).get("forward"), MethodType):
        copy.forward = MethodType(forward.__func__, copy)
    return copy


@contextmanager
def without_backward_hooks(model: nn.Module) -> Iterator[None]:
    hooks = {module: module._backward_hooks for module in model.modules() if module._backward_hooks}
    for module in hooks:
        module._backward_hooks = OrderedDict()
    try:
        yield
    finally:
        for module, own in hooks.items():
            module._backward_hooks = own


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers of `state_dict()`, which would also gather or serialize the parameters."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def prepack(weight: Tensor) -> Tensor:
    """A linear layer's weight in the layout of oneDNN's matmul."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512)  # the number of tokens is only a hint


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, prepacked or not. On AMD's CPUs it is much faster in fp32 than torch's own matmul."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def timeout_of(group: Any) -> timedelta:
    if dist.get_backend(group) == "fake":
        return timedelta()
    return group._get_backend(group._device_types[0]).options._timeout


def set_timeout(group: Any, timeout: timedelta) -> None:
    if dist.get_backend(group) != "fake":
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def unscale_before_step(optimizer: Any) -> None:
    """A fused optimizer would take a loss scale out of the gradients inside its step, too late for clipping."""
    optimizer._step_supports_amp_scaling = False


def flash_forward(inputs: Sequence[Tensor], layout: Sequence[Any], dropout: float, **options: Any) -> list[Tensor]:
    """Causal attention over sequences of any lengths: the output, its log-sum-exp, and the state of its dropout.

    `varlen_attn` calls the same kernel, but hides its backward pass and can't differentiate the log-sum-exp.
    """
    return torch.ops.aten._flash_attention_forward(*inputs, *layout, dropout, True, False, **options)[:4]


def flash_backward(
    tensors: Sequence[Tensor], layout: Sequence[Any], dropout: float, state: Sequence[Tensor], **options: Any
) -> list[Tensor]:
    """From the output's gradient, the inputs, the output and its log-sum-exp to the inputs' gradients."""
    return torch.ops.aten._flash_attention_backward(*tensors, *layout, dropout, True, *state, **options)


def with_any_length(tensor: Tensor, dimension: int = 0) -> Tensor:
    """An alias for which `torch.compile` makes code that serves every size of this dimension."""
    tensor = tensor.detach()
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def newton_schulz_override(function: Any) -> tuple[object, str, Any]:
    return importlib.import_module("torch.optim._muon"), "_zeropower_via_newtonschulz", function


def recompile_limit(limit: int) -> Any:
    return torch._dynamo.config.patch(recompile_limit=limit)
