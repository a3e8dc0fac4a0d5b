"""Blocks whose forward pass is repeated in backward, so that their activations need not be kept."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft.common.overrides import Override, active_overrides, new_forward, overriding


def checkpointed(blocks: Sequence[nn.Module], offload: bool) -> Iterator[Override]:
    """With `offload`, their inputs wait in the host's memory."""
    for block in blocks:
        yield block, "gradient_checkpointing", False  # transformers' own would repeat the block without our overrides
        yield new_forward(block, partial(_checkpoint, block.forward, offload))


def _checkpoint(forward: Callable[..., Any], offload: bool, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = partial(MethodType(forward.__func__, block) if inspect.ismethod(forward) else forward, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    with torch.autograd.graph.saved_tensors_hooks(to_host, from_host) if offload else nullcontext():
        return repeated_in_backward(block, forward, *args)


def repeated_in_backward(module: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function of the module's layers. They will have their present overrides again when it is repeated."""
    inside = set(module.modules())
    again = [one for one in active_overrides() if not isinstance(one[0], nn.Module) or one[0] in inside]
    return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), overriding(again)))


def to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Both copies are queued behind the device's work, so the host never waits."""
    kept = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return kept.copy_(tensor, non_blocking=tensor.is_cuda), tensor.device


def from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
