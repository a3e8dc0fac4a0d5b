"""The chunked head: from hidden states to a loss, without a whole matrix of (tokens, vocabulary) ever existing.

The head computes the logits of one chunk of positions at a time. Each chunk's gradient is taken at once, in the forward
pass, and its logits are dropped. A loss that takes fp32 copies of them works through a chunk in still smaller blocks.

The backbone is the model without its LM head. The positions are those whose next token is trained.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput as BackboneOutput

from lit_ft._compat.torch import copy_without_hooks
from lit_ft.compute.autograd import AutogradContext
from lit_ft.compute.cuda import elementwise as on_gpu
from lit_ft.compute.cuda.elementwise import CompiledOnGpu
from lit_ft.models.structure import backbone_of

# How many logits a chunk and a block have, by the type of device. A CPU's block fits its cache.
_CHUNK_LOGITS = {"cpu": 2**23}
_DEFAULT_CHUNK_LOGITS = 2**27
_CPU_CACHE_LOGITS = 2**20
_DEFAULT_BLOCK_LOGITS = 2**24

_UNSHARED = (0, 1)  # a `share` of (rank, ranks) in which one rank has all the positions

TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""Takes fp32 logits, (tokens, vocabulary), and their targets, and returns each token's loss or the sum of those."""


@dataclass
class LogitSum:
    """A deferred sum of a function of the logits over the trained positions.

    `sum_over_logits` computes all such sums together, so that the logits are computed once.
    """

    function: TokenLoss
    targets: Callable[[slice], Tensor]
    """Returns the function's targets for a slice of the positions."""
    weight: float = 1.0
    """The factor of the sum in the loss. Multiplying a `LogitSum` by a number changes it, and computes nothing."""

    def __mul__(self, factor: float) -> "LogitSum":
        """Return the same sum with its weight multiplied by `factor`."""
        return replace(self, weight=self.weight * factor)

    __rmul__ = __mul__


class ClosedForm:
    """A `TokenLoss` that knows its own gradient, and so goes over the logits half as often as autograd does."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss summed over the tokens, and leave the logits as they are."""
        return self.with_gradient(logits.to(torch.float32, copy=True), targets)[0]

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and its gradient with respect to the fp32 logits, which may be overwritten."""
        raise NotImplementedError


class CrossEntropy(ClosedForm):
    """The cross-entropy of logits, (tokens, vocabulary), against token ids, (tokens,)."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the cross-entropy summed over the tokens."""
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed cross-entropy, and its gradient `softmax(logits) - one_hot(targets)` in `logits`' place."""
        target_column = targets[:, None]
        log_probs, normalizer = _exponentiate_in_place(logits, target_column)
        return -log_probs.sum(), _finish_gradient_in_place(logits, normalizer, target_column, log_probs)


def _exponentiate_in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite logits with `exp(logits - max)`, and return the targets' log-probabilities and the normalizer.

    The normalizer is each token's sum of those exponentials. `logits` is (tokens, vocabulary). `targets` and both
    results are (tokens, 1).
    """
    target_logits = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets)
    normalizer = logits.exp_().sum(-1, keepdim=True)
    return target_logits.sub_(normalizer.log()), normalizer


def _finish_gradient_in_place(exponentials: Tensor, normalizer: Tensor, targets: Tensor, log_probs: Tensor) -> Tensor:
    """Turn what `_exponentiate_in_place` left into the cross-entropy's gradient, `softmax - one_hot(targets)`.

    A target's entry is `expm1(log_prob)`, which keeps its digits when the probability is near 1.
    """
    return exponentials.mul_(normalizer.reciprocal_()).scatter_(1, targets, log_probs.expm1())


cross_entropy = CrossEntropy()
_GPU_CROSS_ENTROPY = CompiledOnGpu(on_gpu.cross_entropy, on_gpu.cross_entropy)


class Head:
    """Whatever a model does after its backbone: projection, bias, scaling, soft-capping and the router's loss.

    It runs the model's own `forward` on a copy whose backbone only hands back the hidden states that it is given. The
    copy shares the weights but not the hooks, so ranks may call it different numbers of times under any sharding.

    Args:
        model: The whole model.
        output: An output of the model's backbone, whose other fields are handed back with the hidden states.
        loss_scale: The factor by which fp16 training scales the loss, if it does.
        share: (rank, ranks) under sequence parallelism, where those ranks all have the same hidden states and each sums
            the logits of its own slice of the positions. Otherwise (0, 1).
    """

    def __init__(
        self,
        model: PreTrainedModel,
        output: BackboneOutput,
        loss_scale: float | None = None,
        share: tuple[int, int] = _UNSHARED,
    ) -> None:
        self.loss_scale = loss_scale
        self.share = share
        self.vocabulary = model.config.get_text_config().vocab_size
        self._has_router = hasattr(output, "router_logits")

        backbone = backbone_of(model)
        self._backbone_stub = _BackboneStub(backbone, output)
        self._model = copy_without_hooks(model, {backbone: self._backbone_stub})

        head_layers = [child for child in model.children() if child is not backbone]
        parameters = [parameter for layer in head_layers for parameter in layer.parameters()]
        parameters += model.parameters(recurse=False)
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        """The head's trained parameters, in a fixed order because ranks must finish their gradients in the same one."""

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute the logits, (tokens, vocabulary), of hidden states, (tokens, hidden)."""
        return self.run(hidden).logits.squeeze(0)  # indexing would fill and copy all logits in backward

    def run(self, hidden: Tensor, router_logits: tuple[Tensor, ...] | None = None) -> BackboneOutput:
        """Return the model's whole output, as if its backbone had given these hidden states and router logits."""
        self._backbone_stub.set_output(last_hidden_state=hidden[None], router_logits=router_logits)
        unused_ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        options = {"output_router_logits": router_logits is not None} if self._has_router else {}
        return self._model(input_ids=unused_ids, **options)


class NoHead:
    """A stand-in for `Head` where the model's own `forward` has run, so the hidden states are the logits already."""

    parameters: Sequence[Tensor] = ()
    loss_scale = None

    def __init__(self, vocabulary: int, share: tuple[int, int] = _UNSHARED) -> None:
        self.vocabulary = vocabulary
        self.share = share

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return a copy of the logits, which the caller may overwrite."""
        return hidden.clone()


class _BackboneStub:
    """An object in place of a backbone, which computes nothing and returns the output that has been set."""

    def __init__(self, backbone: PreTrainedModel, output: BackboneOutput) -> None:
        self._backbone = backbone
        self._original_output = output

    def set_output(self, **fields: object) -> None:
        """Make calls return the backbone's original output with these fields replaced, ignoring any that it lacks."""
        original = self._original_output
        known_fields = {name: value for name, value in fields.items() if hasattr(original, name)}
        self._output = type(original)(**{**original, **known_fields})

    def __call__(self, *args: object, **kwargs: object) -> BackboneOutput:
        return self._output

    def __getattr__(self, name: str) -> object:
        """Return the backbone's attribute, or this stub in place of its decoder, which some heads call directly."""
        value = getattr(self._backbone, name)
        is_decoder = isinstance(value, nn.Module) and value is self._backbone.get_decoder()
        return self if is_decoder else value

    def __bool__(self) -> bool:
        return True


def logits_per_chunk(device: str) -> int:
    """Return how many logits, tokens × vocabulary, a chunk has on this type of device."""
    return _CHUNK_LOGITS.get(device, _DEFAULT_CHUNK_LOGITS)


def logits_per_block(device: str) -> int:
    """Return how many of a chunk's logits a loss gets at a time in fp32, on this type of device."""
    return _CPU_CACHE_LOGITS if device == "cpu" else _DEFAULT_BLOCK_LOGITS


def chunk_slices(head: Head | NoHead, hidden: Tensor, share: tuple[int, int] = _UNSHARED) -> list[slice]:
    """Cut the positions of `hidden` into chunks whose logits are small enough to compute at once.

    With a `share` of (rank, ranks), the chunks cover only that rank's slice of the positions.
    """
    rank, ranks = share
    first = len(hidden) * rank // ranks
    stop = len(hidden) * (rank + 1) // ranks
    size = max(1, logits_per_chunk(hidden.device.type) // head.vocabulary)
    return [slice(start, min(start + size, stop)) for start in range(first, stop, size)]


def sum_over_logits(head: Head | NoHead, hidden: Tensor, terms: Sequence[LogitSum]) -> tuple[Tensor, Tensor]:
    """Compute sums over the logits of `hidden`, (positions, hidden), a chunk at a time.

    The gradient is taken here, chunk by chunk, so that no logits are kept. The backward pass only scales it.

    Returns:
        The weighted total of the terms, ready for backward, and each term's sum without its weight, (terms,).
        Under sequence parallelism both cover only this rank's slice of the positions.
    """
    unit = _weight_unit(head, terms)
    weights = [term.weight / unit if torch.is_grad_enabled() else 0.0 for term in terms]
    sums = hidden.new_zeros(len(terms), dtype=torch.float32)
    grad_hidden = torch.zeros_like(hidden)
    parameter_grads: dict[Tensor, Tensor] = {}  # each is made when first needed, because a head's gradient is large

    def add_chunk(chunk: slice) -> None:  # a function, so that a chunk's tensors are freed before the next is computed
        states = hidden[chunk].detach().requires_grad_(any(weights))
        logits = head(states)
        grad_logits = _sum_chunk(logits.detach(), terms, weights, chunk, sums)
        if grad_logits is None:
            return
        grad_hidden[chunk], *chunk_grads = torch.autograd.grad(
            logits, [states, *head.parameters], grad_logits, allow_unused=True
        )
        _accumulate(parameter_grads, head.parameters, chunk_grads)

    if terms:
        for chunk in chunk_slices(head, hidden, head.share):
            add_chunk(chunk)

    weighted_sums = (weight * term_sum for weight, term_sum in zip(weights, sums, strict=True) if weight)
    total = sum(weighted_sums, sums.new_zeros(()))
    if torch.is_grad_enabled():
        gradients = [grad_hidden]
        for parameter in head.parameters:
            is_used = parameter in parameter_grads
            gradients.append(parameter_grads[parameter] if is_used else torch.zeros_like(parameter))
        total = _WithGradients.apply(total, gradients, hidden, *head.parameters)
    return total * unit, sums


def sum_by_segment(head: Head | NoHead, hidden: Tensor, terms: Sequence[LogitSum], lengths: Sequence[int]) -> Tensor:
    """Compute each term's weighted sum over each run of positions, without a gradient: (terms, segments).

    `hidden` is (positions, hidden), and `lengths` has the number of positions of each segment.
    """
    sums = hidden.new_zeros((len(terms), len(lengths)), dtype=torch.float32)
    ends = list(itertools.accumulate(lengths))
    if not terms:
        return sums

    for chunk in chunk_slices(head, hidden):
        logits = head(hidden[chunk])
        targets = [term.targets(chunk) for term in terms]
        block_starts = range(chunk.start, chunk.stop, _block_size(logits))
        cuts = sorted({*block_starts, *(end for end in ends if chunk.start < end < chunk.stop), chunk.stop})
        for start, stop in itertools.pairwise(cuts):
            block = slice(start - chunk.start, stop - chunk.start)
            for term_sums, term, term_targets in zip(sums, terms, targets, strict=True):
                value = term.function(logits[block].to(torch.float32, copy=True), term_targets[block]).sum()
                term_sums[bisect.bisect_right(ends, start)] += term.weight * value
        del logits, targets  # before the next chunk's are computed
    return sums


def _weight_unit(head: Head | NoHead, terms: Sequence[LogitSum]) -> float:
    """Return the factor that is divided out of the terms' weights while gradients are taken, and multiplied in after.

    It is the first weight that isn't zero, so that the usual single term needs no scaling of its logits' gradient. In
    fp16 it is the inverse of the loss scale, because small gradients survive only at that scale.
    """
    if head.loss_scale:
        return 1 / head.loss_scale
    return next((term.weight for term in terms if term.weight), 1.0)


def _accumulate(totals: dict[Tensor, Tensor], parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Add one chunk's gradients to each parameter's total, which is in fp32 from the second chunk on."""
    for parameter, grad in zip(parameters, grads, strict=True):
        if grad is not None:
            totals[parameter] = totals[parameter].float().add_(grad) if parameter in totals else grad


def token_log_probs(
    head: Head | NoHead, hidden: Tensor, targets: Tensor, temperature: float, with_gradients: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute each target's log-probability a chunk at a time, without an autograd graph.

    `hidden` is (positions, hidden), and `targets` has the token ids, (positions,). The logits are divided by
    `temperature`.

    Returns:
        The log-probabilities, (positions,). With `with_gradients`, also the gradient of each with respect to its own
        hidden state, (positions, hidden), and otherwise None.
    """
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    gradients = torch.empty_like(hidden) if with_gradients else None
    for chunk in chunk_slices(head, hidden):
        states = hidden[chunk].detach().requires_grad_(with_gradients)
        with torch.set_grad_enabled(with_gradients):
            logits = head(states)
            if temperature != 1:
                logits = logits.float() / temperature  # in fp32, as the sampler divides them
        grad_logits = _write_cross_entropies(logits.detach(), targets[chunk], losses[chunk], with_gradients)
        if gradients is not None:
            gradients[chunk] = -torch.autograd.grad(logits, states, grad_logits)[0]
        del logits, grad_logits  # before the next chunk's are computed
    return -losses, gradients


def _write_cross_entropies(logits: Tensor, targets: Tensor, losses: Tensor, with_gradient: bool) -> Tensor | None:
    """Write each token's cross-entropy into `losses`, and return the logits' gradient if it is asked for.

    `logits` and the gradient are (tokens, vocabulary), and `targets` and `losses` are (tokens,).
    A GPU's kernel returns the gradient in any case.
    """
    if logits.is_cuda:
        token_losses, gpu_grad = _GPU_CROSS_ENTROPY(logits, targets[:, None])
        losses.copy_(token_losses[:, 0])
        return gpu_grad

    block_size = _block_size(logits)
    grad_logits = torch.empty_like(logits) if with_gradient else None
    buffer = torch.empty_like(logits[:block_size], dtype=torch.float32)
    for start in range(0, len(logits), block_size):
        block = slice(start, start + block_size)
        block_fp32 = buffer[: len(logits) - start].copy_(logits[block])
        block_targets = targets[block, None]
        log_probs, normalizer = _exponentiate_in_place(block_fp32, block_targets)
        losses[block] = -log_probs[:, 0]
        if grad_logits is not None:
            grad_logits[block] = _finish_gradient_in_place(block_fp32, normalizer, block_targets, log_probs)
    return grad_logits


def _block_size(logits: Tensor) -> int:
    """Return how many tokens' logits a block has."""
    return max(1, logits_per_block(logits.device.type) // logits.shape[-1])


def _sum_chunk(
    logits: Tensor, terms: Sequence[LogitSum], weights: list[float], chunk: slice, sums: Tensor
) -> Tensor | None:
    """Add each term's sum over one chunk to `sums`, and return their weighted total's gradient for the logits.

    Args:
        logits: The chunk's logits, (tokens, vocabulary).
        terms: The sums to compute.
        weights: Each term's factor in the gradient, used in place of its own `weight`, from which the caller has
            divided out `_weight_unit`. If all are zero, the result is None.
        chunk: The chunk's place among all positions, by which the terms find their targets.
        sums: The running sum of each term, (terms,).
    """
    if logits.is_cuda and weights == [1.0] and terms[0].function is cross_entropy:
        losses, gpu_grad = _GPU_CROSS_ENTROPY(logits, terms[0].targets(chunk)[:, None])
        sums += losses.sum()
        return gpu_grad

    block_size = _block_size(logits)
    grad_logits = torch.empty_like(logits) if any(weights) else None
    targets = [term.targets(chunk) for term in terms]
    # The buffers are made once, because glibc seldom reuses a freed block for an aligned one of the same size.
    buffers = [torch.empty_like(logits[:block_size], dtype=torch.float32) for _ in terms]

    for start in range(0, len(logits), block_size):
        block = slice(start, start + block_size)
        block_grad = None
        for index, (term, weight) in enumerate(zip(terms, weights, strict=True)):
            block_fp32 = buffers[index][: len(logits) - start].copy_(logits[block])
            if not weight:
                sums[index] += term.function(block_fp32, targets[index][block]).sum()
                continue

            value, term_grad = _value_and_gradient(term.function, block_fp32, targets[index][block])
            sums[index] += value
            if block_grad is None:
                block_grad = term_grad if weight == 1 else term_grad * weight
            else:
                block_grad.add_(term_grad, alpha=weight)

        if grad_logits is not None and block_grad is not None:
            grad_logits[block] = block_grad
    return grad_logits


def _value_and_gradient(loss: TokenLoss, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return a loss's sum and its gradient with respect to the fp32 logits, in closed form or else by autograd."""
    if isinstance(loss, ClosedForm):
        return loss.with_gradient(logits, targets)
    leaf = logits.detach().requires_grad_()
    value = loss(leaf, targets).sum()
    return value.detach(), torch.autograd.grad(value, leaf)[0].contiguous()


class _GradientsContext(AutogradContext, Protocol):
    """What `_WithGradients` keeps for its backward pass."""

    gradients: list[Tensor]


class _WithGradients(torch.autograd.Function):
    """An autograd node for a scalar whose gradients with respect to `inputs` have been computed already."""

    @staticmethod
    def forward(ctx: _GradientsContext, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        """Return `value`, connected to `inputs`. `gradients` has one tensor for each input."""
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: _GradientsContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Scale the known gradients in place and hand them over, keeping no reference to them."""
        gradients = ctx.gradients
        del ctx.gradients
        # Autograd adds a tied embedding matrix's other gradient in place only if this one is not a view.
        return None, None, *(gradient.mul_(grad_output).detach() for gradient in gradients)
