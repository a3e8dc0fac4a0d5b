"""Activation checkpointing: blocks are recomputed in the backward pass, so that their activations need not be kept.

An override is an attribute that `overriding` sets on an object for the length of a `with` block, such as a layer's
fused `forward`. A recomputed block must run under the same overrides as it did the first time.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft.common.overrides import Override, active_overrides, new_forward, overriding

Output = TypeVar("Output")


def checkpointing_overrides(blocks: Sequence[nn.Module], offload: bool) -> Iterator[Override]:
    """Yield the overrides that checkpoint the blocks. With `offload`, the blocks' inputs wait in the host's memory."""
    for block in blocks:
        # transformers' own checkpointing would recompute the block without our overrides.
        yield block, "gradient_checkpointing", False
        yield new_forward(block, partial(_checkpointed_forward, block.forward, offload))


def _checkpointed_forward(
    forward: Callable[..., Output], offload: bool, block: nn.Module, *args: object, **kwargs: object
) -> Output:
    """Call a block's `forward`, and if gradients are on, keep only its inputs for the backward pass."""
    if inspect.ismethod(forward):  # `block` may be a copy of the one to which `forward` is bound
        forward = MethodType(forward.__func__, block)
    forward = partial(forward, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    with torch.autograd.graph.saved_tensors_hooks(to_host, from_host) if offload else nullcontext():
        return checkpoint_with_overrides(block, forward, *args)


def checkpoint_with_overrides(module: nn.Module, function: Callable[..., Output], *args: object) -> Output:
    """Call `function(*args)` under activation checkpointing, and recompute it under the overrides that are active.

    The backward pass runs after those overrides have ended. They are restored for `module`, whose layers the function
    uses, for its submodules, and for objects that aren't modules, such as the config.
    """
    submodules = set(module.modules())
    overrides = [
        (owner, name, value)
        for owner, name, value in active_overrides()
        if not isinstance(owner, nn.Module) or owner in submodules
    ]
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), overriding(overrides)))


def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Copy a saved tensor to the host's memory, and return the copy with the device that it came from.

    This copy and the one back are queued behind the device's work, so the host never waits.
    """
    host_copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return host_copy.copy_(tensor, non_blocking=tensor.is_cuda), tensor.device


def from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    """Copy a tensor that `to_host` offloaded back to its device."""
    host_copy, device = saved
    return host_copy.to(device, non_blocking=True)
