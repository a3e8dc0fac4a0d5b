"""An elementwise step, the linear layers that read it, and their LoRA adapters, as one node of the graph.

It casts the small matrices rather than the activations. The adapters of several layers are one pair of matrices: their
`down`s stacked, and their `up`s along a diagonal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.elementwise import Elementwise
from lit_ft.compute.fused.stored import StoredWeight

_UNCHANGED = Elementwise()


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    start: int = 0
    """Its first column among the outputs."""


def project(
    rows: Tensor,
    weight: StoredWeight | PrepackedWeight,
    adapters: Sequence[Adapter] = (),
    before: Elementwise = _UNCHANGED,
) -> Tensor:
    """From (tokens, inputs) to (tokens, outputs). The adapters must have the same scale."""
    if not torch.is_grad_enabled():
        return _forward(rows, weight, adapters, before)[0]
    matrices = (matrix for adapter in adapters for matrix in adapter[:2])
    return _Project.apply(rows, weight, adapters, before, *matrices, *before.trained, *weight.trained)


def _forward(
    rows: Tensor, weight: StoredWeight | PrepackedWeight, adapters: Sequence[Adapter], before: Elementwise
) -> Any:
    inputs, kept = before.forward(rows)
    inputs = inputs.to(weight.dtype)
    output = weight.times(inputs)
    if weight.bias is not None:
        output += weight.bias
    if not adapters:
        return output, (None, None, None, *(() if before is _UNCHANGED and not weight.trained else kept))
    down, up = _joined(adapters, output.shape[1], weight.dtype)
    low = (inputs @ down.T).mul_(adapters[0].scale)
    return output.addmm_(low, up.T), (low, down, up, *kept)


def _joined(adapters: Sequence[Adapter], outputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if adapters[0].up.shape[0] == outputs:
        return adapters[0].down.to(dtype), adapters[0].up.to(dtype)
    down = torch.cat([adapter.down for adapter in adapters]).to(dtype)
    up = down.new_zeros(outputs, down.shape[0])
    for adapter, place in zip(adapters, _places(adapters), strict=True):
        up[place] = adapter.up
    return down, up


def _places(adapters: Sequence[Adapter]) -> list[tuple[slice, slice]]:
    """Where each adapter's `up` lies in the joined one."""
    places, rank = [], 0
    for adapter in adapters:
        height, width = adapter.up.shape
        places.append((slice(adapter.start, adapter.start + height), slice(rank, rank + width)))
        rank += width
    return places


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: StoredWeight | PrepackedWeight,
        adapters: Sequence[Adapter],
        before: Elementwise,
        *_: Tensor,
    ) -> Tensor:
        output, saved = _forward(rows, weight, adapters, before)
        ctx.save_for_backward(*saved)
        ctx.parts = weight, before, _places(adapters), adapters[0].scale if adapters else None
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, before, places, scale), (low, down, up, *kept) = ctx.parts, ctx.saved_tensors
        goes_on = ctx.needs_input_grad[0] or before.trained
        onward = weight.times(grad, backward=True) if goes_on else None
        if not kept:
            return onward, None, None, None
        grad_low, of_before = (grad @ up).mul_(scale) if places else None, []
        if onward is None:
            inputs = before.output(kept)
        else:
            onward = onward if grad_low is None else onward.addmm_(grad_low, down)
            of_before = before.gradients(onward, kept)
            inputs, onward = before.backward(onward, kept)
        inputs, of_matrices = inputs.to(grad.dtype), list[Tensor]()
        if grad_low is not None:
            of_down = (grad_low.T @ inputs).float()
            of_up = (low.T @ grad).T  # several times faster than grad.T @ low
            for place in places:
                of_matrices += of_down[place[1]], of_up[place].to(torch.float32, memory_format=torch.contiguous_format)
        of_weights = weight.gradients(grad, inputs) if isinstance(weight, StoredWeight) else ()
        return onward, None, None, None, *of_matrices, *of_before, *of_weights
