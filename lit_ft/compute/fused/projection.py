"""An elementwise step, the linear layers that read its result, and their LoRA adapters, as one autograd node.

With W the layers' weights stacked along their outputs, the node computes

    inputs   = prologue(hidden)                        (tokens, in_features)
    low_rank = scale * inputs @ A.T                    (tokens, rank)
    output   = inputs @ W.T + bias + low_rank @ B.T    (tokens, out_features)

The prologue is the elementwise step: an RMSNorm, SwiGLU's gate, or nothing.

The adapters of several layers become one pair of matrices: their A's are stacked, and their B's lie along a diagonal.
A and B are cast to the weight's dtype, which is cheaper than casting the activations to theirs.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lit_ft.compute.autograd import AutogradContext
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.elementwise import Elementwise
from lit_ft.compute.fused.stored import StoredWeight

Weight = StoredWeight | PrepackedWeight
"""The weights of linear layers that read the same input, used as one matrix."""

_IDENTITY = Elementwise()


class Adapter(NamedTuple):
    """One linear layer's LoRA adapter."""

    lora_a: Tensor
    """(rank, in_features)."""
    lora_b: Tensor
    """(the layer's out_features, rank)."""
    scale: float
    first_output: int = 0
    """Where the layer's outputs begin among those of the joined layers."""


def project(
    hidden: Tensor, weight: Weight, adapters: Sequence[Adapter] = (), prologue: Elementwise = _IDENTITY
) -> Tensor:
    """Apply an elementwise step and then linear layers with their adapters, giving (tokens, out_features).

    Args:
        hidden: (tokens, features).
        weight: The linear layers' weights and biases.
        adapters: The LoRA adapters of those layers that have one. All must have the same scale.
        prologue: The step to apply first, such as a norm. The backward pass recomputes its output.
    """
    if not torch.is_grad_enabled():
        return _forward(hidden, weight, adapters, prologue)[0]
    lora_matrices = (matrix for adapter in adapters for matrix in (adapter.lora_a, adapter.lora_b))
    return _Project.apply(hidden, weight, adapters, prologue, *lora_matrices, *prologue.trained, *weight.trained)


def _forward(
    hidden: Tensor, weight: Weight, adapters: Sequence[Adapter], prologue: Elementwise
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Compute the projection's output, and the tensors to save for the backward pass.

    The saved tensors are `low_rank`, A and B, which are None without adapters, and then those that the prologue saves.
    """
    inputs, prologue_saved = prologue.forward(hidden)
    inputs = inputs.to(weight.dtype)
    output = weight.matmul(inputs)
    if weight.bias is not None:
        output += weight.bias

    if not adapters:
        if prologue is _IDENTITY and not weight.trained:  # a frozen matmul's backward pass doesn't read its input
            prologue_saved = ()
        return output, (None, None, None, *prologue_saved)

    lora_a, lora_b = join_adapters(adapters, output.shape[1], weight.dtype)
    low_rank = (inputs @ lora_a.T).mul_(adapters[0].scale)
    return output.addmm_(low_rank, lora_b.T), (low_rank, lora_a, lora_b, *prologue_saved)


def join_adapters(adapters: Sequence[Adapter], out_features: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return one A, (total rank, in_features), and one B, (out_features, total rank), that act as all the adapters."""
    if adapters[0].lora_b.shape[0] == out_features:  # there is a single layer
        return adapters[0].lora_a.to(dtype), adapters[0].lora_b.to(dtype)

    lora_a = torch.cat([adapter.lora_a for adapter in adapters]).to(dtype)
    lora_b = lora_a.new_zeros(out_features, lora_a.shape[0])
    for adapter, (outputs, ranks) in zip(adapters, _diagonal_blocks(adapters), strict=True):
        lora_b[outputs, ranks] = adapter.lora_b
    return lora_a, lora_b


def _diagonal_blocks(adapters: Sequence[Adapter]) -> list[tuple[slice, slice]]:
    """Return where each adapter's B lies in the joined B, as a slice of the outputs and a slice of the total rank."""
    blocks = []
    first_rank = 0
    for adapter in adapters:
        out_features, rank = adapter.lora_b.shape
        outputs = slice(adapter.first_output, adapter.first_output + out_features)
        blocks.append((outputs, slice(first_rank, first_rank + rank)))
        first_rank += rank
    return blocks


class _ProjectContext(AutogradContext, Protocol):
    """What `_Project` keeps for its backward pass, beside tensors."""

    weight: Weight
    prologue: Elementwise
    adapter_blocks: list[tuple[slice, slice]]
    adapter_scale: float


class _Project(torch.autograd.Function):
    """The autograd node of `project`."""

    @staticmethod
    def forward(
        ctx: _ProjectContext,
        hidden: Tensor,
        weight: Weight,
        adapters: Sequence[Adapter],
        prologue: Elementwise,
        *_parameters: Tensor,
    ) -> Tensor:
        """Compute the projection. `_parameters` are passed only so that autograd sends gradients to them."""
        output, saved = _forward(hidden, weight, adapters, prologue)
        ctx.save_for_backward(*saved)
        ctx.weight = weight
        ctx.prologue = prologue
        ctx.adapter_blocks = _diagonal_blocks(adapters)
        ctx.adapter_scale = adapters[0].scale if adapters else 1.0
        return output

    @staticmethod
    def backward(ctx: _ProjectContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients of `hidden`, each adapter's A and B, and the prologue's and layers' trained weights.

        grad_low_rank = scale * grad_output @ B
        grad_input    = grad_output @ W + grad_low_rank @ A, which then goes back through the prologue
        grad_A        = grad_low_rank.T @ inputs
        grad_B        = grad_output.T @ low_rank

        The result follows the order of `forward`'s arguments, with None for `weight`, `adapters` and `prologue`.
        """
        weight, prologue = ctx.weight, ctx.prologue
        low_rank, lora_a, lora_b, *prologue_saved = ctx.saved_tensors

        needs_grad_input = ctx.needs_input_grad[0] or prologue.trained
        grad_input = weight.matmul(grad_output, backward=True) if needs_grad_input else None
        if not prologue_saved:  # frozen layers, with no adapter and no prologue
            return grad_input, None, None, None
        grad_low_rank = (grad_output @ lora_b).mul_(ctx.adapter_scale) if ctx.adapter_blocks else None

        # Go back through the prologue, which also recomputes the input of the linear layers.
        prologue_grads = []
        if grad_input is None:
            inputs = prologue.recompute(prologue_saved)
        else:
            if grad_low_rank is not None:
                grad_input.addmm_(grad_low_rank, lora_a)
            prologue_grads = prologue.weight_gradients(grad_input, prologue_saved)
            inputs, grad_input = prologue.backward(grad_input, prologue_saved)
        inputs = inputs.to(grad_output.dtype)

        lora_grads = []
        if grad_low_rank is not None:
            grad_a = (grad_low_rank.T @ inputs).float()
            grad_b = (low_rank.T @ grad_output).T  # several times faster than grad_output.T @ low_rank
            for outputs, ranks in ctx.adapter_blocks:
                lora_grads.append(grad_a[ranks])
                lora_grads.append(grad_b[outputs, ranks].to(torch.float32, memory_format=torch.contiguous_format))

        weight_grads = weight.weight_gradients(grad_output, inputs) if isinstance(weight, StoredWeight) else ()
        return grad_input, None, None, None, *lora_grads, *prologue_grads, *weight_grads
