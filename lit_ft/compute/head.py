"""Hidden states to loss, a chunk at a time, so that a tokens × vocabulary matrix never exists whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from lit_ft._compat.torch import without_hooks
from lit_ft.compute.cuda import elementwise as on_gpu
from lit_ft.compute.cuda.elementwise import Fused
from lit_ft.models.structure import backbone_of

_CHUNK_LOGITS = {"cpu": 2**23}
_CHUNK_LOGITS_ELSEWHERE = 2**27
_CPU_CACHE_LOGITS = 2**20


TokenLoss = Callable[[Tensor, Tensor], Tensor]
"""From fp32 logits and their targets to each token's value, or to the sum. It may be a `ClosedForm`."""


@dataclass
class LogitSum:
    """A function of the logits, summed over the trained positions. It is computed later, with all others at once."""

    function: TokenLoss
    targets: Callable[[slice], Tensor]
    """The targets of some of the positions."""
    weight: float = 1.0

    def __mul__(self, factor: float) -> "LogitSum":
        return replace(self, weight=self.weight * factor)

    __rmul__ = __mul__


class ClosedForm:
    """A loss that knows its gradient, which takes half the passes over the logits that autograd does."""

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.with_gradient(logits.to(torch.float32, copy=True), targets)[0]

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The sum and its gradient, from fp32 logits that it may overwrite."""
        raise NotImplementedError


class CrossEntropy(ClosedForm):
    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    def with_gradient(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        own = logits.sub_(logits.amax(-1, keepdim=True)).gather(1, targets[:, None])
        total = logits.exp_().sum(-1, keepdim=True)
        own -= total.log()
        return -own.sum(), logits.mul_(total.reciprocal_()).scatter_(1, targets[:, None], own.expm1())


cross_entropy = CrossEntropy()
_CROSS_ENTROPY = Fused(on_gpu.cross_entropy, on_gpu.cross_entropy)


class Head:
    """Whatever a model does after its backbone: projection, bias, scaling, soft-capping, the router's loss.

    It runs the model's own `forward` on a copy whose backbone only hands back given hidden states. The copy shares the
    weights but not the hooks, so ranks may call it different numbers of times under any sharding.
    """

    share = (0, 1)
    """If several ranks have the same hidden states: this one's number, and how many divide the positions."""

    def __init__(self, model: PreTrainedModel, output: ModelOutput, loss_scale: float | None = None) -> None:
        self.loss_scale = loss_scale
        backbone, self.vocabulary = backbone_of(model), model.config.get_text_config().vocab_size
        self._replay = _Replay(backbone, output)
        self._model = without_hooks(model, {backbone: self._replay})
        outside = [p for child in model.children() if child is not backbone for p in child.parameters()]
        # In a fixed order, because ranks must finish their gradients in the same one.
        self.parameters = [p for p in dict.fromkeys([*outside, *model.parameters(recurse=False)]) if p.requires_grad]
        self._routes = hasattr(output, "router_logits")

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.run(hidden).logits.squeeze(0)  # indexing would fill and copy all logits in backward

    def run(self, hidden: Tensor, router_logits: tuple[Tensor, ...] | None = None) -> ModelOutput:
        self._replay.replace(last_hidden_state=hidden[None], router_logits=router_logits)
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        options = {"output_router_logits": router_logits is not None} if self._routes else {}
        return self._model(input_ids=ids, **options)


class NoHead:
    """For a model whose backbone can't be told from its head: the hidden states are the logits."""

    parameters: Sequence[Tensor] = ()
    loss_scale, share = None, (0, 1)

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden.clone()


class _Replay:
    """Stands in for a backbone, and returns the output that it is given."""

    def __init__(self, backbone: nn.Module, output: ModelOutput) -> None:
        self._backbone, self._original = backbone, output

    def replace(self, **fields: Any) -> None:
        known = {name: value for name, value in fields.items() if hasattr(self._original, name)}
        self._output = type(self._original)(**{**self._original, **known})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._output

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._backbone, name)
        is_decoder = isinstance(value, nn.Module) and value is self._backbone.get_decoder()  # type: ignore[operator]
        return self if is_decoder else value  # some heads call the decoder inside their backbone

    def __bool__(self) -> bool:
        return True


def chunk_logits(device: str) -> int:
    return _CHUNK_LOGITS.get(device, _CHUNK_LOGITS_ELSEWHERE)


def chunks(head: Head | NoHead, hidden: Tensor, share: tuple[int, int] = (0, 1)) -> list[slice]:
    rows = max(1, chunk_logits(hidden.device.type) // head.vocabulary)
    first, last = (len(hidden) * part // share[1] for part in (share[0], share[0] + 1))
    return [slice(start, min(start + rows, last)) for start in range(first, last, rows)]


def sum_over_logits(head: Head | NoHead, hidden: Tensor, terms: Sequence[LogitSum]) -> tuple[Tensor, Tensor]:
    """The weighted total of the terms, and each one's own sum without its weight.

    The total's gradient is taken a chunk at a time, here and now, so that no logits are kept.
    """
    unit = next((term.weight for term in terms if term.weight), 1.0)  # the usual single term then needs no scaling
    unit = 1 / head.loss_scale if head.loss_scale else unit  # in fp16, small gradients survive only at that scale
    weights = [term.weight / unit if torch.is_grad_enabled() else 0.0 for term in terms]
    sums = hidden.new_zeros(len(terms), dtype=torch.float32)
    grad_hidden = torch.zeros_like(hidden)
    totals: dict[Tensor, Tensor] = {}  # made when first needed: a head's gradient is large
    for chunk in chunks(head, hidden, head.share) if terms else ():
        states = hidden[chunk].detach().requires_grad_(any(weights))
        logits = head(states)
        grad = _sum_chunk(logits.detach(), terms, weights, chunk, sums)
        if grad is not None:
            grad_hidden[chunk], *parts = torch.autograd.grad(
                logits, [states, *head.parameters], grad, allow_unused=True
            )
            for parameter, part in zip(head.parameters, parts, strict=True):
                if part is not None:
                    totals[parameter] = totals[parameter].float().add_(part) if parameter in totals else part
    total = sum((weight * part for weight, part in zip(weights, sums, strict=True) if weight), sums.new_zeros(()))
    if torch.is_grad_enabled():
        gradients = [totals[p] if p in totals else torch.zeros_like(p) for p in head.parameters]
        total = _WithGradients.apply(total, [grad_hidden, *gradients], hidden, *head.parameters)
    return total * unit, sums


def token_log_probs(
    head: Head | NoHead, hidden: Tensor, targets: Tensor, with_gradients: bool
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability, without a graph, and perhaps each one's gradient with respect to its own row."""
    values, gradients = (
        hidden.new_empty(len(hidden), dtype=torch.float32),
        torch.empty_like(hidden) if with_gradients else None,
    )
    for chunk in chunks(head, hidden):
        states = hidden[chunk].detach().requires_grad_(with_gradients)
        with torch.set_grad_enabled(with_gradients):
            logits = head(states)
        grad = _losses(logits.detach(), targets[chunk], values[chunk], with_gradients)
        if gradients is not None:
            gradients[chunk] = -torch.autograd.grad(logits, states, grad)[0]
    return -values, gradients


def _losses(logits: Tensor, targets: Tensor, losses: Tensor, with_gradient: bool) -> Tensor | None:
    if logits.is_cuda:
        values, gradient = _CROSS_ENTROPY(logits, targets[:, None])
        losses.copy_(values[:, 0])
        return gradient
    rows, grad = max(1, _CPU_CACHE_LOGITS // logits.shape[-1]), torch.empty_like(logits) if with_gradient else None
    buffer = torch.empty_like(logits[:rows], dtype=torch.float32)
    for start in range(0, len(logits), rows):
        block = slice(start, start + rows)
        precise, own = buffer[: len(logits) - start].copy_(logits[block]), targets[block, None]
        value = precise.sub_(precise.amax(-1, keepdim=True)).gather(1, own)
        total = precise.exp_().sum(-1, keepdim=True)
        losses[block] = -value.sub_(total.log())[:, 0]
        if grad is not None:
            grad[block] = precise.mul_(total.reciprocal_()).scatter_(1, own, value.expm1())
    return grad


def _sum_chunk(
    logits: Tensor, terms: Sequence[LogitSum], weights: list[float], chunk: slice, sums: Tensor
) -> Tensor | None:
    """Add to `sums`, and return the gradient of the logits. A CPU works through rows that fit its cache."""
    if logits.is_cuda and weights == [1.0] and terms[0].function is cross_entropy:
        losses, gradient = _CROSS_ENTROPY(logits, terms[0].targets(chunk)[:, None])
        sums += losses.sum()
        return gradient
    rows = max(1, _CPU_CACHE_LOGITS // logits.shape[-1]) if logits.device.type == "cpu" else len(logits)
    grad, targets = torch.empty_like(logits) if any(weights) else None, [term.targets(chunk) for term in terms]
    # Made once, because glibc seldom reuses a freed block for an aligned one of the same size.
    buffers = [torch.empty_like(logits[:rows], dtype=torch.float32) for _ in terms]
    for start in range(0, len(logits), rows):
        block, total = slice(start, start + rows), None
        for index, (term, weight, target, buffer) in enumerate(zip(terms, weights, targets, buffers, strict=True)):
            precise = buffer[: len(logits) - start].copy_(logits[block])
            if not weight:
                sums[index] += term.function(precise, target[block]).sum()
                continue
            value, part = _with_gradient(term.function, precise, target[block])
            sums[index] += value
            total = (part if weight == 1 else part * weight) if total is None else total.add_(part, alpha=weight)
        if grad is not None and total is not None:
            grad[block] = total
    return grad


def _with_gradient(loss: TokenLoss, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    if isinstance(loss, ClosedForm):
        return loss.with_gradient(logits, targets)
    precise = logits.detach().requires_grad_()
    value = loss(precise, targets).sum()
    return value.detach(), torch.autograd.grad(value, precise)[0].contiguous()


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to `inputs` are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        # Autograd adds a tied table's other gradient in place only if this one is not a view.
        return None, None, *(gradient.mul_(outer).detach() for gradient in gradients)
