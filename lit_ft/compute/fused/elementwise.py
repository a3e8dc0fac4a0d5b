"""The elementwise steps between matmuls, with hand-written gradients.

To save memory, the backward pass recomputes a step's output instead of keeping it. The functions at the end of this
file are plain PyTorch for any device, and work in place where they can. `CompiledOnGpu` pairs each with a form from
`cuda/elementwise.py`, which is compiled for large inputs on a GPU. Both forms return a tuple, even of one tensor.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_ft.compute.autograd import AutogradContext
from lit_ft.compute.cuda import elementwise as on_gpu
from lit_ft.compute.cuda.elementwise import CompiledOnGpu

Saved = Sequence[Tensor]
"""The tensors that a step's forward pass saves for its backward pass."""


class Elementwise:
    """A step that is fused into the matmul after it, on (tokens, features). This base class is the identity."""

    trained: Sequence[Tensor] = ()
    """The step's weights that need a gradient."""

    def forward(self, inputs: Tensor) -> tuple[Tensor, Saved]:
        """Return the step's output, and the tensors that the other methods need."""
        return inputs, (inputs,)

    def recompute(self, saved: Saved) -> Tensor:
        """Compute the step's output again from what `forward` saved."""
        return self.forward(*saved)[0]

    def backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, ...]:
        """Return the recomputed output and the input's gradient. `grad_output` may be overwritten.

        The output is the input of the matmul that follows, which needs it for the gradients of its own weights.
        """
        return saved[0], grad_output

    def weight_gradients(self, grad_output: Tensor, saved: Saved) -> list[Tensor]:
        """Compute the gradients of the `trained` weights from the output's gradient. Call this before `backward`."""
        return []


class Norm(Elementwise):
    """Llama's RMSNorm: `weight * normalized`, where `normalized = inputs * inverse_rms`."""

    def __init__(self, module: LlamaRMSNorm) -> None:
        self._weight = module.weight
        self._epsilon = module.variance_epsilon
        self.trained = [module.weight] if module.weight.requires_grad else []

    def forward(self, inputs: Tensor) -> tuple[Tensor, Saved]:
        """Return the norm's output, and save `normalized` and `inverse_rms`."""
        output, normalized, inverse_rms = NORM(inputs, self._weight, self._epsilon)
        return output, (normalized, inverse_rms)

    def recompute(self, saved: Saved) -> Tensor:
        """Compute the norm's output again from the saved `normalized`."""
        normalized, _ = saved
        return self._weight * normalized

    def backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, ...]:
        """Return the norm's recomputed output and the gradient of its input."""
        return NORM_BACKWARD(grad_output, *saved, self._weight)

    def weight_gradients(self, grad_output: Tensor, saved: Saved) -> list[Tensor]:
        """Compute the gradient of the norm's weight, if it is trained."""
        normalized, _ = saved
        return [(grad_output * normalized).sum(0)] if self.trained else []


class Gate(Elementwise):
    """SwiGLU: `silu(gate) * up`, where `gate` and `up` are the two halves of the features."""

    def forward(self, inputs: Tensor) -> tuple[Tensor, Saved]:
        """Return the gated features, which are half as many, and save the input."""
        return GATE(inputs)[0], (inputs,)

    def backward(self, grad_output: Tensor, saved: Saved) -> tuple[Tensor, ...]:
        """Return the recomputed gated features and the input's gradient. `grad_output` may be overwritten."""
        return GATE_BACKWARD(grad_output, *saved)


class Rotary(torch.autograd.Function):
    """Llama's rotary position embedding, `heads * cos + rotate_half(heads) * sin`, for the queries and the keys.

    The values pass through it too. So one kernel writes all that attention reads, which frees the unrotated heads, and
    in the backward pass the same kernel joins the three gradients.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext, heads: Tensor, head_counts: list[int], cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the rotated queries, the rotated keys and the values.

        Args:
            ctx: Autograd's context.
            heads: The queries, keys and values side by side, (tokens, sum of `head_counts`, head_dim).
            head_counts: The number of heads of each of the three.
            cos: The cosines, (tokens, 1, head_dim).
            sin: The sines, of the same shape.
        """
        sin_first, sin_second = sin.chunk(2, -1)
        ctx.save_for_backward(cos, sin_first, sin_second)
        [rotated] = ROTARY(*heads.split_with_sizes(head_counts, 1), cos, sin_first, sin_second, 1.0)
        return tuple(rotated.split_with_sizes(head_counts, 1))

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor, None, None, None]:
        """Rotate the gradients of the queries and keys the opposite way, and join them with that of the values."""
        cos, sin_first, sin_second = ctx.saved_tensors
        return ROTARY(*grad_outputs, cos, sin_second, sin_first, -1.0)[0], None, None, None


class Normalize(torch.autograd.Function):
    """RMSNorm without a weight. It saves its output, where autograd would save two fp32 copies of the input."""

    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, epsilon: float) -> Tensor:
        """Scale each vector along the last dimension to a mean square of one."""
        normalized, inverse_rms = _normalize(inputs, epsilon)
        ctx.save_for_backward(normalized, inverse_rms)
        return normalized

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, None]:
        """Compute the input's gradient."""
        return _normalize_backward(grad_output, *ctx.saved_tensors), None


def _normalize(inputs: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return `inputs * inverse_rms`, and `inverse_rms = 1 / sqrt(mean(inputs²) + epsilon)` as (..., 1) in fp32."""
    inputs_fp32 = inputs.to(torch.float32, copy=True)
    mean_square = torch.linalg.vector_norm(inputs_fp32, dim=-1, keepdim=True).square_().div_(inputs.shape[-1])
    inverse_rms = mean_square.add_(epsilon).rsqrt_()
    return inputs_fp32.mul_(inverse_rms).to(inputs.dtype), inverse_rms


def _normalize_backward(grad: Tensor, normalized: Tensor, inverse_rms: Tensor) -> Tensor:
    """Compute the gradient of `_normalize`'s input: `(grad - normalized * mean(grad * normalized)) * inverse_rms`."""
    dot = (grad * normalized).sum(-1, keepdim=True)
    return torch.addcmul(grad, normalized, dot, value=-1 / normalized.shape[-1]).mul_(inverse_rms.to(grad.dtype))


def _norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return RMSNorm's output, the normalized input before the weight, and the inverse RMS of each token."""
    normalized, inverse_rms = _normalize(inputs, epsilon)
    return weight * normalized, normalized, inverse_rms


def _norm_backward(
    grad_output: Tensor, normalized: Tensor, inverse_rms: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return RMSNorm's recomputed output and the gradient of its input."""
    return weight * normalized, _normalize_backward(weight * grad_output, normalized, inverse_rms)


def _gate(gate_up: Tensor) -> tuple[Tensor]:
    """Compute `silu(gate) * up`, (tokens, features), from the two halves of `gate_up`, (tokens, 2 * features)."""
    gate, up = gate_up.chunk(2, -1)
    return (F.silu(gate).mul_(up),)


def _gate_backward(grad_output: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the recomputed `silu(gate) * up` and the gradient of `gate_up`. `grad_output` is overwritten.

    grad_up   = grad_output * silu(gate)
    grad_gate = grad_output * up * silu'(gate)
    """
    gate, up = gate_up.chunk(2, -1)
    grad_input = torch.empty_like(gate_up)
    activated = F.silu(gate)

    grad_gate, grad_up = grad_input.chunk(2, -1)
    torch.mul(grad_output, activated, out=grad_up)
    torch.ops.aten.silu_backward.grad_input(grad_output.mul_(up), gate, grad_input=grad_gate)
    return activated.mul_(up), grad_input


def _rotary(
    query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin_first: Tensor, sin_second: Tensor, sign: float
) -> tuple[Tensor]:
    """Return the rotated queries, the rotated keys and the values side by side, as (tokens, all heads, head_dim).

    The halves of a rotated head are `first * cos - sign * second * sin_first` and
    `second * cos + sign * first * sin_second`. The sines are (tokens, 1, head_dim / 2).
    """
    heads = torch.cat([query, key, value], 1)
    query_key = heads[:, : -value.shape[1]]
    first, second = query_key.chunk(2, -1)
    rotated = query_key * cos
    rotated_first, rotated_second = rotated.chunk(2, -1)
    rotated_first.addcmul_(second, sin_first, value=-sign)
    rotated_second.addcmul_(first, sin_second, value=sign)
    query_key.copy_(rotated)
    return (heads,)


NORM = CompiledOnGpu(on_gpu.norm, _norm)
NORM_BACKWARD = CompiledOnGpu(on_gpu.norm_backward, _norm_backward)
GATE = CompiledOnGpu(on_gpu.gate, _gate)
GATE_BACKWARD = CompiledOnGpu(on_gpu.gate_backward, _gate_backward)
ROTARY = CompiledOnGpu(on_gpu.rotary, _rotary)
