"""The private names of torch that lit-ft uses, each behind a function."""

import importlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lit_ft._compat.patching import Override
from lit_ft._compat.transformers import HOOKS_INSTALLED

_TOKENS_HINT = 512  # oneDNN chooses a layout for this many tokens, which then serves any number
_IS_CAUSAL = True
_RETURN_DEBUG_MASK = False


def has_hooks(module: nn.Module) -> bool:
    """Return whether the module itself has a forward hook, a forward pre-hook or a backward hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def copy_without_hooks(module: nn.Module | None, replacements: Mapping[nn.Module, object] = {}) -> Any:
    """Return a copy of a module tree that shares its weights and has no forward hooks.

    Distributed strategies communicate in those hooks, so ranks may call the copy different numbers of times.

    Args:
        module: The root of the tree. A child of a module may be None.
        replacements: What to put in the place of certain submodules, which are then not copied.
    """
    if module is None:
        return None
    if module in replacements:
        return replacements[module]

    copy = object.__new__(type(module))
    attributes = vars(copy)
    attributes.update(vars(module), _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    attributes["_modules"] = {name: copy_without_hooks(child, replacements) for name, child in module._modules.items()}
    attributes.pop(HOOKS_INSTALLED, None)

    forward = vars(module).get("forward")
    if isinstance(forward, MethodType):  # the instance's own, which is still bound to the original
        copy.forward = MethodType(forward.__func__, copy)
    return copy


@contextmanager
def without_backward_hooks(model: nn.Module) -> Iterator[None]:
    """Take the backward hooks off all the model's modules inside a `with` block."""
    hooks_by_module = {module: module._backward_hooks for module in model.modules() if module._backward_hooks}
    for module in hooks_by_module:
        module._backward_hooks = OrderedDict()
    try:
        yield
    finally:
        for module, hooks in hooks_by_module.items():
            module._backward_hooks = hooks


@contextmanager
def muting_forward_hooks(model: nn.Module, package: str) -> Iterator[None]:
    """Have the forward hooks and pre-hooks that a package has put on the model's modules do nothing inside a block.

    They keep their places among the other hooks, which still run, and may be added or removed meanwhile.
    """
    muted = [
        (hooks, key, hook)
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if getattr(hook, "__module__", "").startswith(f"{package}.")
    ]
    for hooks, key, _ in muted:
        hooks[key] = lambda *_: None
    try:
        yield
    finally:
        for hooks, key, hook in muted:
            hooks[key] = hook


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that `state_dict()` has, without gathering or serializing the parameters as that would."""
    return {
        f"{prefix}.{name}".removeprefix("."): buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def write_count(tensor: Tensor) -> int:
    """Return how often the tensor has been changed in place. An inference tensor keeps no count, and gives 0.

    A cached copy of a weight is out of date once this has changed.
    """
    return 0 if tensor.is_inference() else tensor._version


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, whose dtype may differ.

    A GPU does that in one launch if all the tensors are contiguous, and each of the two lists has a single dtype.
    """
    torch._foreach_copy_(list(targets), list(sources))


def prepack(weight: Tensor) -> Tensor:
    """Return a linear layer's (out, in) weight in the layout of oneDNN's matmul.

    `onednn_linear` then need not reorder it at each call.
    """
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TOKENS_HINT)


def onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute `inputs @ weight.T` with oneDNN, from (tokens, in) and an (out, in) weight that may be prepacked.

    On AMD's CPUs it is much faster in fp32 than torch's own matmul.
    """
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")  # no bias or activation


def default_store() -> Any:
    """Return the `dist.Store` through which the default process group was set up.

    Ranks tell each other of a failure through it. It is typed `Any` because torch's stub lacks `clone`.
    """
    return dist.distributed_c10d._get_default_store()


def timeout_of(group: Any) -> timedelta:
    """Return how long the collectives of a process group wait. The fake backend of simulations gives 0."""
    if dist.get_backend(group) == "fake":
        return timedelta()
    return group._get_backend(group._device_types[0]).options._timeout


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Set how long the collectives of an existing process group wait."""
    if dist.get_backend(group) != "fake":
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def unscale_before_step(optimizer: Optimizer) -> None:
    """Have a `GradScaler` take the loss scale out of the gradients before the optimizer's step.

    A fused optimizer would do that inside its step, too late for clipping.
    """
    vars(optimizer)["_step_supports_amp_scaling"] = False


def flash_forward(
    inputs: Sequence[Tensor], layout: Sequence[Tensor | int], dropout: float, **options: object
) -> list[Tensor]:
    """Run causal FlashAttention over sequences of any lengths, laid end to end without padding.

    `varlen_attn` calls the same kernel, but hides its backward pass and can't differentiate the log-sum-exp.

    Args:
        inputs: The query, key and value, each (tokens, heads, head size).
        layout: The cumulative lengths of the queries and of the keys, then the longest of each.
        dropout: The probability of attention dropout.
        **options: The kernel's keyword arguments, such as `scale` and `window_size_left`.

    Returns:
        The output (tokens, heads, head size), its log-sum-exp (heads, tokens), and two tensors of dropout state.
    """
    results = torch.ops.aten._flash_attention_forward(
        *inputs, *layout, dropout, _IS_CAUSAL, _RETURN_DEBUG_MASK, **options
    )
    return results[:4]


def flash_backward(
    tensors: Sequence[Tensor],
    layout: Sequence[Tensor | int],
    dropout: float,
    state: Sequence[Tensor],
    **options: object,
) -> list[Tensor]:
    """Compute the gradients of the query, key and value of a call of `flash_forward`.

    Args:
        tensors: The output's gradient, the query, the key, the value, the output and its log-sum-exp.
        layout: As in the forward call.
        dropout: As in the forward call.
        state: The two tensors of dropout state that the forward call returned.
        **options: As in the forward call.
    """
    return torch.ops.aten._flash_attention_backward(*tensors, *layout, dropout, _IS_CAUSAL, *state, **options)


def mark_dynamic(tensor: Tensor, dimension: int = 0) -> Tensor:
    """Return a detached alias for which `torch.compile` makes code that serves every size of this dimension."""
    tensor = tensor.detach()
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def newton_schulz_override(function: Callable[..., Tensor]) -> Override:
    """Return the override with which `torch.optim.Muon` orthogonalizes its updates by `function`."""
    return importlib.import_module("torch.optim._muon"), "_zeropower_via_newtonschulz", function


def recompile_limit(limit: int) -> AbstractContextManager[None]:
    """Return a context in which `torch.compile` compiles a function up to `limit` times before it gives up."""
    return torch._dynamo.config.patch(recompile_limit=limit)


def rebuild_buckets(
    ddp: DistributedDataParallel, parameters: Sequence[nn.Parameter]
) -> tuple[dict[nn.Parameter, Tensor], bool]:
    """Have DDP make new buckets, and return each parameter's view of them and whether they are the final ones.

    They are final if a backward pass has shown DDP the order of the gradients. All ranks call this together, while the
    parameters have no gradients. DDP needs `gradient_as_bucket_view`, and gives its views only in place of gradients,
    so each parameter has one for the moment that takes no memory.
    """
    for parameter in parameters:
        parameter.grad = parameter.new_zeros(()).expand_as(parameter)
    placeholders = [parameter.grad for parameter in parameters]

    is_final = ddp.reducer._rebuild_buckets()
    if not is_final:
        ddp.reducer._push_all_rebuilt_params()
        ddp.reducer._rebuild_buckets()
        ddp.reducer._reset_state()  # so that it rebuilds them once more

    views = {}
    for parameter, placeholder in zip(parameters, placeholders, strict=True):
        if parameter.grad is not None and parameter.grad is not placeholder:  # a sparse gradient has no view
            views[parameter] = parameter.grad
        parameter.grad = None
    return views, is_final
