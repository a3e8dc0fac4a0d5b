"""LoRA adapters in the form that a projection multiplies by: copies in the matmul's dtype, with stacked A's.

Casting A and B is cheaper than casting the activations to their dtype. All of a module's adapters are copied in one
operation, and so are their gradients on the way back. The copies serve one call, so none can be stale.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lit_ft._compat.torch import copy_each
from lit_ft.compute.autograd import AutogradContext


class Adapter(NamedTuple):
    """One linear layer's LoRA adapter."""

    lora_a: Tensor
    """(rank, in_features)."""
    lora_b: Tensor
    """(the layer's out_features, rank)."""
    scale: float
    first_output: int = 0
    """Where the layer's outputs begin among those of the joined layers."""


class Placement(NamedTuple):
    """Where one of several stacked adapters lies."""

    ranks: slice
    """Its rows of the stacked A."""
    outputs: slice
    """Its layer's outputs, among those of the joined layers."""


class StackedAdapters(NamedTuple):
    """The adapters of linear layers that read the same input, in the dtype of their matmul."""

    matrices: Sequence[Tensor]
    """The stacked A, (total rank, in_features), and then each adapter's B, (its layer's out_features, its rank)."""
    placements: Sequence[Placement]
    scale: float


NO_ADAPTERS = StackedAdapters((), (), 1.0)


def placements_of(adapters: Sequence[Adapter]) -> list[Placement]:
    """Return where each adapter lies once they are stacked in this order."""
    placements = []
    first_rank = 0
    for adapter in adapters:
        out_features, rank = adapter.lora_b.shape
        outputs = slice(adapter.first_output, adapter.first_output + out_features)
        placements.append(Placement(slice(first_rank, first_rank + rank), outputs))
        first_rank += rank
    return placements


def cast_adapter(adapter: Adapter, dtype: torch.dtype) -> StackedAdapters:
    """Return a single layer's adapter in `dtype`, without a copy if it has that dtype already."""
    return StackedAdapters(
        (adapter.lora_a.to(dtype), adapter.lora_b.to(dtype)), placements_of([adapter]), adapter.scale
    )


def stack_adapters(groups: Sequence[Sequence[Adapter]], dtype: torch.dtype) -> list[StackedAdapters]:
    """Copy each group of adapters into one `StackedAdapters`, through which gradients reach the originals.

    A group's adapters belong to layers that read the same input, and have the same scale. A group may be empty.
    """
    stacks: list[list[Tensor]] = []
    for adapters in filter(None, groups):
        stacks.append([adapter.lora_a for adapter in adapters])
        stacks += ([adapter.lora_b] for adapter in adapters)
    copies = iter(_Stack.apply(stacks, dtype, *itertools.chain(*stacks)) if stacks else ())

    stacked = []
    for adapters in groups:
        if adapters:
            matrices = list(itertools.islice(copies, 1 + len(adapters)))
            stacked.append(StackedAdapters(matrices, placements_of(adapters), adapters[0].scale))
        else:
            stacked.append(NO_ADAPTERS)
    return stacked


class _StackContext(AutogradContext, Protocol):
    """What `_Stack` keeps for its backward pass."""

    heights: list[list[int]]
    """The number of rows of each matrix, stack by stack."""
    dtypes: list[torch.dtype]


class _Stack(torch.autograd.Function):
    """Computes `torch.cat(stack).to(dtype)` for several lists of matrices, in one operation for all."""

    @staticmethod
    def forward(
        ctx: _StackContext, stacks: list[list[Tensor]], dtype: torch.dtype, *matrices: Tensor
    ) -> tuple[Tensor, ...]:
        """Return one matrix for each stack. `matrices` are those of all stacks in order, for autograd to see."""
        ctx.heights = [[matrix.shape[0] for matrix in stack] for stack in stacks]
        ctx.dtypes = [matrix.dtype for matrix in matrices]
        outputs = tuple(
            stack[0].new_empty(sum(heights), stack[0].shape[1], dtype=dtype)
            for stack, heights in zip(stacks, ctx.heights, strict=True)
        )
        copy_each(_unstack(outputs, ctx.heights), matrices)
        return outputs

    @staticmethod
    def backward(ctx: _StackContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Return each matrix's rows of its stack's gradient, contiguous and in the matrix's dtype."""
        sources = _unstack(grad_outputs, ctx.heights)
        grads = [rows.new_empty(rows.shape, dtype=dtype) for rows, dtype in zip(sources, ctx.dtypes, strict=True)]
        copy_each(grads, sources)
        return None, None, *grads


def _unstack(stacked: Sequence[Tensor], heights: list[list[int]]) -> list[Tensor]:
    """Return the rows of each matrix within its stack, as views."""
    matrices: list[Tensor] = []
    for stack, stack_heights in zip(stacked, heights, strict=True):
        matrices += stack.split_with_sizes(stack_heights) if len(stack_heights) > 1 else [stack]
    return matrices
