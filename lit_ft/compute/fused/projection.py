"""An elementwise step, the linear layers that read its result, and their LoRA adapters, as one autograd node.

With W the layers' weights stacked along their outputs, the node computes

    inputs   = prologue(hidden)                        (tokens, in_features)
    low_rank = scale * inputs @ A.T                    (tokens, rank)
    output   = inputs @ W.T + bias + low_rank @ B.T    (tokens, out_features)

The prologue is the elementwise step: an RMSNorm, SwiGLU's gate, or nothing.

The A's of several layers' adapters are stacked. Their B's lie along the diagonal of the B above, which is never built:
each multiplies its own columns of `low_rank`, and adds to its own layer's columns of `output`.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lit_ft.compute.autograd import AutogradContext
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.adapters import NO_ADAPTERS, Placement, StackedAdapters
from lit_ft.compute.fused.elementwise import Elementwise
from lit_ft.compute.fused.stored import StoredWeight

Weight = StoredWeight | PrepackedWeight
"""The weights of linear layers that read the same input, used as one matrix."""

_IDENTITY = Elementwise()


def project(
    hidden: Tensor, weight: Weight, adapters: StackedAdapters = NO_ADAPTERS, prologue: Elementwise = _IDENTITY
) -> Tensor:
    """Apply an elementwise step and then linear layers with their adapters, giving (tokens, out_features).

    Args:
        hidden: (tokens, features).
        weight: The linear layers' weights and biases.
        adapters: The LoRA adapters of those layers that have one, in the weight's dtype.
        prologue: The step to apply first, such as a norm. The backward pass recomputes its output.
    """
    if not torch.is_grad_enabled():
        return _forward(hidden, weight, adapters, prologue)[0]
    return _Project.apply(hidden, weight, adapters, prologue, *adapters.matrices, *prologue.trained, *weight.trained)


def _forward(
    hidden: Tensor, weight: Weight, adapters: StackedAdapters, prologue: Elementwise
) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
    """Compute the projection's output, and what the adapters and the prologue save for the backward pass.

    The adapters save `low_rank`, A and the B's.
    """
    inputs, prologue_saved = prologue.forward(hidden)
    inputs = inputs.to(weight.dtype)
    output = weight.matmul(inputs)
    if weight.bias is not None:
        output += weight.bias

    if not adapters.matrices:
        if prologue is _IDENTITY and not weight.trained:  # a frozen matmul's backward pass doesn't read its input
            prologue_saved = ()
        return output, (), prologue_saved

    lora_a, *lora_bs = adapters.matrices
    low_rank = inputs.new_empty(inputs.shape[0], lora_a.shape[0])
    low_rank.addmm_(inputs, lora_a.T, beta=0, alpha=adapters.scale)
    for lora_b, (ranks, outputs) in zip(lora_bs, adapters.placements, strict=True):
        _columns(output, outputs).addmm_(_columns(low_rank, ranks), lora_b.T)
    return output, (low_rank, *adapters.matrices), prologue_saved


def _columns(matrix: Tensor, columns: slice) -> Tensor:
    """Return `matrix[:, columns]`, without the cost of making a view if those are all."""
    return matrix if columns.stop - columns.start == matrix.shape[1] else matrix[:, columns]


class _ProjectContext(AutogradContext, Protocol):
    """What `_Project` keeps for its backward pass, beside tensors."""

    weight: Weight
    prologue: Elementwise
    placements: Sequence[Placement]
    scale: float
    adapter_tensors: int
    """How many of the saved tensors are the adapters'. The prologue's follow them."""


class _Project(torch.autograd.Function):
    """The autograd node of `project`."""

    @staticmethod
    def forward(
        ctx: _ProjectContext,
        hidden: Tensor,
        weight: Weight,
        adapters: StackedAdapters,
        prologue: Elementwise,
        *_parameters: Tensor,
    ) -> Tensor:
        """Compute the projection. `_parameters` are passed only so that autograd sends gradients to them."""
        output, adapter_saved, prologue_saved = _forward(hidden, weight, adapters, prologue)
        ctx.save_for_backward(*adapter_saved, *prologue_saved)
        ctx.weight = weight
        ctx.prologue = prologue
        ctx.placements = adapters.placements
        ctx.scale = adapters.scale
        ctx.adapter_tensors = len(adapter_saved)
        return output

    @staticmethod
    def backward(ctx: _ProjectContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients of `hidden`, A, the B's, and the prologue's and layers' trained weights.

        grad_low_rank = scale * grad_output @ B
        grad_input    = grad_output @ W + grad_low_rank @ A, which then goes back through the prologue
        grad_A        = grad_low_rank.T @ inputs
        grad_B        = grad_output.T @ low_rank

        The result follows the order of `forward`'s arguments, with None for `weight`, `adapters` and `prologue`.
        """
        weight, prologue = ctx.weight, ctx.prologue
        saved = ctx.saved_tensors
        adapter_saved, prologue_saved = saved[: ctx.adapter_tensors], saved[ctx.adapter_tensors :]

        needs_grad_input = ctx.needs_input_grad[0] or prologue.trained
        grad_input = weight.matmul(grad_output, backward=True) if needs_grad_input else None
        if not prologue_saved:  # frozen layers, with no adapter and no prologue
            return grad_input, None, None, None

        if adapter_saved:
            low_rank, lora_a, *lora_bs = adapter_saved
            grad_low_rank, grad_bs = _lora_b_backward(grad_output, low_rank, lora_bs, ctx.placements, ctx.scale)
            if grad_input is not None:
                grad_input.addmm_(grad_low_rank, lora_a)

        # Go back through the prologue, which also recomputes the input of the linear layers.
        prologue_grads = []
        if grad_input is None:
            inputs = prologue.recompute(prologue_saved)
        else:
            prologue_grads = prologue.weight_gradients(grad_input, prologue_saved)
            inputs, grad_input = prologue.backward(grad_input, prologue_saved)
        inputs = inputs.to(grad_output.dtype)

        lora_grads = [grad_low_rank.T @ inputs, *grad_bs] if adapter_saved else []
        weight_grads = weight.weight_gradients(grad_output, inputs) if isinstance(weight, StoredWeight) else ()
        return grad_input, None, None, None, *lora_grads, *prologue_grads, *weight_grads


def _lora_b_backward(
    grad_output: Tensor, low_rank: Tensor, lora_bs: Sequence[Tensor], placements: Sequence[Placement], scale: float
) -> tuple[Tensor, list[Tensor]]:
    """Return `grad_low_rank`, (tokens, total rank), and the gradient of each B."""
    grad_low_rank = torch.empty_like(low_rank)
    grad_bs = []
    for lora_b, (ranks, outputs) in zip(lora_bs, placements, strict=True):
        layer_grad = _columns(grad_output, outputs)
        layer_low_rank = _columns(low_rank, ranks)
        _columns(grad_low_rank, ranks).addmm_(layer_grad, lora_b, beta=0, alpha=scale)
        # On a CPU the transposed product is several times faster. A GPU casts all gradients in one launch only if
        # they are laid out as their parameters are.
        grad_bs.append((layer_low_rank.T @ layer_grad).T if layer_grad.is_cpu else layer_grad.T @ layer_low_rank)
    return grad_low_rank, grad_bs
