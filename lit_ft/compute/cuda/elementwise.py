"""Chains of elementwise operations that a GPU compiles into one kernel each, for any number of tokens.

The functions here are written for the compiler, which fuses away their temporary tensors. Each is paired with a
portable form, which is plain PyTorch for any device, and is used only if it gives that form's results in a trial on
its first input of each kind. If it doesn't, its name appears in the log.

That trial comes at the first step's peak of memory, so the portable form gets only a few of the tokens. The compiled
form gets them all, since the compiler tunes a kernel for the first size that it sees.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft._compat.torch import mark_dynamic
from lit_ft.compute.cuda.trial import passes_trial

TensorFunction = Callable[..., tuple[Tensor, ...]]

_MIN_COMPILED_ELEMENTS = 2**20  # below this, the call of a compiled function takes longer than what it replaces
_TRIAL_TOKENS = 8  # about how many tokens a trial compares


class CompiledOnGpu:
    """A function of tensors in two forms: one that is compiled for large inputs on a GPU, and a portable one.

    Among the arguments and results, a vector is a weight, and any tensor of more dimensions has the tokens as its
    first. A token's results may not depend on other tokens.
    """

    def __init__(self, on_gpu: TensorFunction, portable: TensorFunction) -> None:
        self.on_gpu = on_gpu
        self.portable = portable

    def __call__(self, inputs: Tensor, *others: Tensor | float) -> tuple[Tensor, ...]:
        """Run the compiled form if `inputs` is large and on a GPU and the form passes its trial, else the portable."""
        if inputs.is_cuda and inputs.numel() >= _MIN_COMPILED_ELEMENTS:
            tensors = (argument for argument in (inputs, *others) if isinstance(argument, Tensor))
            variant = tuple((tensor.shape[1:], tensor.dtype) for tensor in tensors)
            run_compiled = partial(self._sample_of_compiled, inputs, *others)
            run_portable = partial(self._portable_on_sample, inputs, *others)
            if passes_trial(f"The compiled {self.on_gpu.__name__}", variant, run_compiled, run_portable):
                return self.compiled(inputs, *others)
        return self.portable(inputs, *others)

    def compiled(self, *arguments: Tensor | float) -> tuple[Tensor, ...]:
        """Run the compiled form, with grad mode and autocast both turned off so that neither causes a recompilation."""
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            return self._compiled(*map(_for_compiler, arguments))

    def _sample_of_compiled(self, *arguments: Tensor | float) -> Sequence[Tensor]:
        return [_sample_tokens(result) for result in self.compiled(*arguments)]

    def _portable_on_sample(self, *arguments: Tensor | float) -> Sequence[Tensor]:
        return self.portable(*(_sample_tokens(value) if isinstance(value, Tensor) else value for value in arguments))

    @cached_property
    def _compiled(self) -> TensorFunction:
        return torch.compile(self.on_gpu, dynamic=False)


def _for_compiler(argument: Tensor | float) -> Tensor | float:
    """Detach a tensor argument and mark its number of tokens as dynamic, so that one compilation serves all calls."""
    if not isinstance(argument, Tensor):
        return argument
    return mark_dynamic(argument) if argument.ndim > 1 else argument.detach()


def _sample_tokens(tensor: Tensor) -> Tensor:
    """Return a copy of a few evenly spaced tokens, or of a whole weight. A portable form may overwrite it."""
    step = max(1, len(tensor) // _TRIAL_TOKENS) if tensor.ndim > 1 else 1
    return tensor.detach()[::step].clone()


def norm(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return RMSNorm's output, the normalized input before the weight, and the inverse RMS as (tokens, 1)."""
    inverse_rms = (inputs.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    normalized = (inputs * inverse_rms).to(inputs.dtype)
    return weight * normalized, normalized, inverse_rms


def norm_backward(
    grad_output: Tensor, normalized: Tensor, inverse_rms: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return RMSNorm's recomputed output and the gradient of its input, both (tokens, features)."""
    grad_normalized = weight.float() * grad_output
    grad_input = (grad_normalized - normalized * (grad_normalized * normalized).mean(-1, keepdim=True)) * inverse_rms
    return weight * normalized, grad_input.to(normalized.dtype)


def gate(gate_up: Tensor) -> tuple[Tensor]:
    """Compute SwiGLU: the SiLU of the first half of the features, times the second half."""
    gate_input, up = gate_up.chunk(2, -1)
    return (F.silu(gate_input) * up,)


def gate_backward(grad_output: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    """Return SwiGLU's recomputed output, (tokens, features), and its input's gradient, (tokens, 2 * features)."""
    dtype = gate_up.dtype
    gate_input, up = gate_up.float().chunk(2, -1)
    sigmoid = gate_input.sigmoid()
    activated = gate_input * sigmoid
    grad_gate = grad_output * up * (sigmoid + activated * (1 - sigmoid))  # the last factor is SiLU's derivative
    grad_up = grad_output * activated
    return (activated * up).to(dtype), torch.cat([grad_gate.to(dtype), grad_up.to(dtype)], -1)


def rotary(
    query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin_first: Tensor, sin_second: Tensor, sign: float
) -> tuple[Tensor]:
    """Return the rotated queries, the rotated keys and the values side by side, as (tokens, all heads, head_dim).

    With a `sign` of 1, that is Llama's rotary embedding, whose sines come as two halves.
    """
    signed_sin = sign * torch.cat([-sin_first, sin_second], -1)

    def rotate(heads: Tensor) -> Tensor:
        swapped_halves = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return (heads * cos + swapped_halves * signed_sin).to(heads.dtype)

    return (torch.cat([rotate(query), rotate(key), value], 1),)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy, (tokens, 1), and its gradient `softmax(logits) - one_hot(targets)`.

    `logits` and the gradient are (tokens, vocabulary), and `targets` has the right token ids as (tokens, 1).
    """
    logits_fp32 = logits.float()
    logsumexp = logits_fp32.logsumexp(-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    losses = logsumexp - logits_fp32.gather(1, targets)
    return losses, ((logits_fp32 - logsumexp).exp() - is_target.float()).to(logits.dtype)
