"""Blocks whose forward pass is repeated in backward, so that their activations need not be kept."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_ft.common.overrides import Override, active_overrides, new_forward, overriding


def checkpointed(blocks: Sequence[nn.Module]) -> Iterator[Override]:
    for block in blocks:
        yield block, "gradient_checkpointing", False  # transformers' own would repeat the block without our overrides
        yield new_forward(block, partial(_checkpoint, block.forward))


def _checkpoint(forward: Callable[..., Any], block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = partial(MethodType(forward.__func__, block) if inspect.ismethod(forward) else forward, **kwargs)
    if not (block.training and torch.is_grad_enabled()):
        return forward(*args)
    inside = set(block.modules())
    again = [one for one in active_overrides() if not isinstance(one[0], nn.Module) or one[0] in inside]
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), overriding(again)))
