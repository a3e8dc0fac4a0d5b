"""What the other packages may ask of a strategy, and the answers for one device and for DDP.

A rank holds a *shard* of each parameter: all of it here, some rows under FSDP, a flat range under ZeRO. Checkpoints,
exports and EWC are written once, in terms of `master`, `shard_of` and `all_gather`.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_ft._compat.lightning import strategies as lightning
from lit_ft._compat.torch import timeout_of
from lit_ft.common.errors import UsageError
from lit_ft.parallel.sequence import SequenceGroup, sequence_group
from lit_ft.parallel.sharding import Sharding

T = TypeVar("T")
Named = Mapping[str, nn.Parameter]
Addition = Callable[[str, nn.Parameter], Tensor]
"""From a parameter and its name to this rank's shard of something that is added to its gradient."""
OptimizerState = dict[str, dict[str, Any]]
"""For each parameter's name, its state: the same under every strategy."""


@dataclass
class Shard:
    """This rank's shard of a tensor that has a parameter's shape, such as its weights or a moment."""

    parameter: nn.Parameter
    values: Tensor


class StoredTensor:
    """A tensor on disk, of which a rank reads only its own range."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def read(self, start: int, count: int) -> Tensor:
        raise NotImplementedError


class Backend:
    shards_weights = False
    """No rank has the whole model, so all ranks must run every forward pass together."""
    flattens_parameters = False
    """The optimizer sees flat ranges of many parameters, not matrices."""

    offloads = False
    """The shards are kept in the host's memory."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.rank: int = getattr(strategy, "global_rank", 0)
        self.world_size: int = getattr(strategy, "world_size", 1)
        self.device = strategy.root_device
        self._addition: Addition | None = None

    @property
    def name(self) -> str:
        return "ddp" if self.world_size > 1 else "one device"

    @property
    def config_name(self) -> str:
        """What `trainer.strategy` calls it."""
        return self.name + "_offload" * self.offloads if self.is_parallel else "auto"

    @property
    def load_device(self) -> torch.device:
        return torch.device("cpu") if self.offloads or self.device.type == "cpu" else self.device

    @property
    def local_ranks(self) -> int:
        return len(getattr(self.strategy, "parallel_devices", None) or [self.device])

    @property
    def shard_count(self) -> int:
        return 1 if self.is_replicated else self.world_size

    @property
    def sharding(self) -> Sharding:
        return Sharding()

    @property
    def forks(self) -> bool:
        return lightning.forks(self.strategy)

    @property
    def is_parallel(self) -> bool:
        return self.world_size > 1 or not self.is_replicated

    @property
    def is_replicated(self) -> bool:
        return not (self.shards_weights or self.flattens_parameters)

    @property
    def allows_extra_backward(self) -> bool:
        return not lightning.ddp_options(self.strategy).get("static_graph")

    def passes_for_all(self, own: int) -> int:
        """How many passes this rank must make of a micro-batch that needs `own`."""
        return own if self.is_replicated else max(self.all_gather_object(own))

    def extra_backward(self, loss: Tensor) -> None:
        """Add to the gradients, before the backward pass that Lightning makes."""
        scaler = getattr(self.strategy.precision_plugin, "scaler", None)
        (loss if scaler is None else scaler.scale(loss)).backward()

    def loss_scale(self) -> float | None:
        scaler = getattr(self.strategy.precision_plugin, "scaler", None)
        return scaler and scaler.get_scale()

    def for_another_model(self) -> "Backend":
        """For a frozen model beside the trained one, which is sharded if that is."""
        return self

    def own_part(self, whole: Tensor) -> Tensor:
        """The view of a parameter that `shard_model` will leave this rank with."""
        return whole

    def shard_model(self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_own: bool) -> None:
        """Spread a newly built network over the ranks. Each `has_own` part of the values, or else rank 0 has all."""

    @contextmanager
    def inference(self, network: nn.Module) -> Iterator[None]:
        """Surrounds forward passes that no optimizer step follows."""
        yield

    @contextmanager
    def without_reduction(self, network: nn.Module) -> Iterator[None]:
        """Surrounds a forward pass and its `torch.autograd.grad`, whose results stay this rank's own."""
        with self.inference(network):
            yield

    def master(self, parameter: nn.Parameter) -> Tensor:
        """This rank's shard of the weights that the optimizer updates, as a view."""
        return self._local(parameter)

    def shard_of(self, parameter: nn.Parameter, whole: "Tensor | StoredTensor") -> Tensor:
        """A view of a tensor, or the values that are read for this rank."""
        if isinstance(whole, Tensor):
            return self._view(parameter, whole)
        start, shape = self.span(parameter)
        return whole.read(start, shape.numel()).view(shape)

    def span(self, parameter: nn.Parameter) -> tuple[int, torch.Size]:
        """Where this rank's shard starts in the flattened parameter, and its shape. Every shard is one such range."""
        view = self._view(parameter, torch.empty(self.shape(parameter), device="meta"))
        return int(view.storage_offset()), view.shape

    def _view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return whole

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        """The inverse of `shard_of`. All ranks call it together."""
        return shard

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return parameter.shape

    def masters_changed(self) -> None:
        """Call after writing to `master` views."""

    def shards(self, parameters: Named, values: Mapping[str, Tensor] | None = None) -> dict[str, Shard]:
        """The master weights, or other `values` of their shape, in the form that a checkpointer takes."""
        return {name: Shard(p, self.master(p) if values is None else values[name]) for name, p in parameters.items()}

    def gather(self, state: object) -> Any:
        """Nested dicts and lists with each `Shard` whole, on the CPU of rank 0. The tensors pass one at a time."""
        gathered = state
        if isinstance(state, Shard):
            whole = self.all_gather(state.parameter, state.values)
            gathered = whole.cpu() if self.rank == 0 else None
        elif isinstance(state, dict):
            gathered = {key: self.gather(value) for key, value in state.items()}
        elif isinstance(state, list):
            gathered = [self.gather(value) for value in state]
        elif isinstance(state, Tensor):
            gathered = state.cpu()
        return gathered

    def load_weights(self, parameters: Named, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            self.master(parameter).copy_(self.shard_of(parameter, weights[name]))
        self.masters_changed()

    def is_step_boundary(self) -> bool:
        """In `on_before_optimizer_step`: whether the optimizer really steps now."""
        return True

    def add_to_gradients(self, parameters: Named, addition: Addition) -> None:
        """Call just before the step's last backward pass. It is added once, before the norm is measured."""
        self._addition = addition

    def check_gradients(self, parameters: Named) -> None:
        """Measure the step's gradient and, if it is not finite, keep it from the weights, on all ranks alike."""
        addition, self._addition = self._addition, None
        for name, parameter in parameters.items() if addition else ():
            assert addition is not None
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._local(parameter.grad).add_(addition(name, parameter))
        gradients = [parameter.grad for parameter in parameters.values() if parameter.grad is not None]
        self._norm = self._total(torch.nn.utils.get_total_norm(gradients))
        if not self._norm.isfinite():
            for parameter in parameters.values():
                parameter.grad = None  # optimizers pass over these, state and decay included

    def clip(self, parameters: Named, limit: float, by_value: bool) -> None:
        """Clip the gradient that `check_gradients` has measured."""
        with_gradients = [parameter for parameter in parameters.values() if parameter.grad is not None]
        for parameter in with_gradients if by_value else ():
            self._local(parameter.grad).clamp_(-limit, limit)  # type: ignore[arg-type]
        if not by_value and self._norm > limit:
            torch.nn.utils.clip_grads_with_norm_(with_gradients, limit, self._norm)

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _total(self, norm: Tensor) -> Tensor:
        return norm

    def gradient_norm(self) -> float:
        """The last step's gradient norm, before clipping. If it is not finite, the step was skipped."""
        return float(self._norm)

    def optimizer_state(self, optimizer: Optimizer, parameters: Named) -> OptimizerState:
        return {
            name: {key: self._saved_state(parameter, value) for key, value in optimizer.state[parameter].items()}
            for name, parameter in parameters.items()
            if optimizer.state.get(parameter)
        }

    def _saved_state(self, parameter: nn.Parameter, value: object) -> object:
        is_per_weight = isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape
        return Shard(parameter, value) if is_per_weight else value  # type: ignore[arg-type]

    def load_optimizer_state(self, optimizer: Optimizer, parameters: Named, state: OptimizerState) -> None:
        """The groups' own settings stay as configured, so a rate given for the resumed run wins."""
        names = {parameter: name for name, parameter in parameters.items()}
        ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        groups, start = [], 0
        for group in optimizer.param_groups:
            groups.append({**group, "params": list(range(start, start := start + len(group["params"])))})
        by_index = {
            index: {key: self._own_state(parameter, value) for key, value in state[names[parameter]].items()}
            for index, parameter in enumerate(ordered)
            if names[parameter] in state
        }
        optimizer.load_state_dict({"state": by_index, "param_groups": groups})

    def _own_state(self, parameter: nn.Parameter, value: Any) -> Any:
        if isinstance(value, StoredTensor):
            return self.shard_of(parameter, value).to(parameter.device)
        return value.clone() if isinstance(value, Tensor) else value  # not a view of the checkpoint's file

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, value: T) -> T:
        return self.strategy.broadcast(value) if self.world_size > 1 else value

    def on_rank_zero(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run something on rank 0 alone, and give every rank its result or its `UsageError`."""
        result: Any = None
        if self.rank == 0:
            try:
                result = action(*arguments)
            except UsageError as error:
                result = error
        result = self.broadcast(result)
        if isinstance(result, UsageError):
            raise result
        return result

    def feed_rank_zero(self, action: Callable[[Iterator[T]], object], items: Iterator[T]) -> None:
        """All ranks make the items together, one at a time, and rank 0's `action` takes them."""

        def act() -> None:
            try:
                action(items)
            finally:
                deque(items, 0)

        deque(items if self.rank else (), 0)
        self.on_rank_zero(act)

    def all_gather_object(self, value: T, channel: str = "") -> list[T]:
        """A thread needs a `channel` of its own, which the main thread must have used first."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, _host_group(dist.group.WORLD, channel))
        return values

    def sequence_group(self, size: int) -> SequenceGroup | None:
        return sequence_group(dist.group.WORLD, size) if size > 1 else None


@cache
def _host_group(world: dist.ProcessGroup, channel: str) -> dist.ProcessGroup:
    """Through NCCL, an exchange of objects would wait for the device to finish its work."""
    is_fit = "gloo" in dist.get_backend(world) and not channel
    return world if is_fit else dist.new_group(backend="gloo", timeout=timeout_of(world))


def receive(tensors: Iterator[Tensor], device: torch.device) -> None:
    """Move tensors to the device and give them rank 0's values."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device).contiguous()
        dist.broadcast(tensor.data, src=0)
