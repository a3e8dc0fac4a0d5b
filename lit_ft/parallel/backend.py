"""What the other packages may ask of a strategy, and the answers for one device and for DDP.

A rank holds a *part* of each parameter: all of it here, some rows under FSDP, a flat stretch under ZeRO. Checkpoints,
exports and EWC are written once, in terms of `master`, `part_of` and `whole_of`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_ft.common.errors import UsageError
from lit_ft.parallel.host_memory import keep_freed_memory

T = TypeVar("T")
Named = Mapping[str, nn.Parameter]
Addition = Callable[[str, nn.Parameter], Tensor]
"""From a parameter and its name to this rank's part of something that is added to its gradient."""
OptimizerState = dict[str, dict[str, Any]]
"""For each parameter's name, its state with whole tensors: the same under every strategy."""


class Verbs:
    shards_weights = False
    """No rank has the whole model, so all ranks must run every forward pass together."""
    flattens_parameters = False
    """The optimizer sees flat stretches of many parameters, not matrices."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.rank: int = getattr(strategy, "global_rank", 0)
        self.ranks: int = getattr(strategy, "world_size", 1)
        self.device = strategy.root_device
        self._addition: Addition | None = None

    @property
    def name(self) -> str:
        return "ddp" if self.ranks > 1 else "one device"

    @property
    def config_name(self) -> str:
        """What `trainer.strategy` calls it."""
        return self.name if self.is_parallel else "auto"

    @property
    def forks(self) -> bool:
        """Whether each call of the trainer runs in processes that end with it."""
        return getattr(self.strategy, "_start_method", "popen") != "popen"

    @property
    def is_parallel(self) -> bool:
        return self.ranks > 1 or not self.parts_are_whole

    @property
    def parts_are_whole(self) -> bool:
        return not (self.shards_weights or self.flattens_parameters)

    @property
    def allows_extra_backward(self) -> bool:
        return not getattr(self.strategy, "_ddp_kwargs", {}).get("static_graph")

    def passes_for_all(self, own: int) -> int:
        """How many passes this rank must make of a micro-batch that needs `own`."""
        return own if self.parts_are_whole else max(self.from_all_ranks(own))

    def extra_backward(self, loss: Tensor) -> None:
        """Add to the gradients, before the backward pass that Lightning makes."""
        scaler = getattr(self.strategy.precision_plugin, "scaler", None)
        (loss if scaler is None else scaler.scale(loss)).backward()

    def shard(self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype) -> None:
        """Spread a newly built network over the ranks. If `shards_weights`, only rank 0 has its values so far."""
        if self.device.type == "cpu":
            keep_freed_memory()

    @contextmanager
    def outside_training(self, network: nn.Module) -> Iterator[None]:
        """Surrounds forward passes that no optimizer step follows."""
        yield

    @contextmanager
    def without_reduction(self, network: nn.Module) -> Iterator[None]:
        """Surrounds a forward pass and its `torch.autograd.grad`, whose results stay this rank's own."""
        with self.outside_training(network):
            yield

    def master(self, parameter: nn.Parameter) -> Tensor:
        """This rank's part of the weights that the optimizer updates, as a view."""
        return self._local(parameter)

    def part_of(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return whole

    def whole_of(self, parameter: nn.Parameter, part: Tensor) -> Tensor:
        """The inverse of `part_of`. All ranks call it together."""
        return part

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        return parameter.shape

    def masters_changed(self) -> None:
        """Call after writing to `master` views."""

    def gather(self, parameters: Named, parts: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Whole weights, or whole tensors of these `parts`, on the CPU of rank 0. They pass one at a time."""
        gathered = {}
        for name, parameter in parameters.items():
            whole = self.whole_of(parameter, self.master(parameter) if parts is None else parts[name])
            if self.rank == 0:
                gathered[name] = whole.cpu()
        return gathered

    def load_weights(self, parameters: Named, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            self.master(parameter).copy_(self.part_of(parameter, weights[name]))
        self.masters_changed()

    def is_step_boundary(self) -> bool:
        """In `on_before_optimizer_step`: whether the optimizer really steps now."""
        return True

    def add_to_gradients(self, parameters: Named, addition: Addition) -> None:
        """Call just before the step's last backward pass. It is added once, before the norm is measured."""
        self._addition = addition

    def guard_step(self, parameters: Named) -> None:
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
        """Follows `guard_step`."""
        gradients = [self._local(parameter.grad) for parameter in parameters.values() if parameter.grad is not None]
        if gradients and by_value:
            torch._foreach_clamp_min_(gradients, -limit)
            torch._foreach_clamp_max_(gradients, limit)
        elif gradients:
            torch._foreach_mul_(gradients, (limit / (self._norm + 1e-6)).clamp(max=1.0).to(gradients[0].device))

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def _total(self, norm: Tensor) -> Tensor:
        return norm

    def gradient_norm(self) -> float:
        """Of the step just taken, before clipping. If it is not finite, the step was skipped."""
        return float(self._norm)

    def gather_optimizer_state(self, optimizer: Optimizer, parameters: Named) -> OptimizerState:
        state = {}
        for name, parameter in parameters.items():
            whole = {
                key: self._whole_state(parameter, value) for key, value in optimizer.state.get(parameter, {}).items()
            }
            if whole and self.rank == 0:
                state[name] = whole
        return state

    def _whole_state(self, parameter: nn.Parameter, value: Any) -> Any:
        return value.cpu() if isinstance(value, Tensor) else value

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
        return value.clone() if isinstance(value, Tensor) else value  # not a view of the checkpoint's file

    def sum(self, tensor: Tensor) -> Tensor:
        if self.ranks > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor

    def from_rank_zero(self, value: T) -> T:
        return self.strategy.broadcast(value) if self.ranks > 1 else value

    def on_rank_zero(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run something on rank 0 alone, and give every rank its result or its `UsageError`."""
        result: Any = None
        if self.rank == 0:
            try:
                result = action(*arguments)
            except UsageError as error:
                result = error
        result = self.from_rank_zero(result)
        if isinstance(result, UsageError):
            raise result
        return result

    def from_all_ranks(self, value: T) -> list[T]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value)
        return values


def receive(tensors: Iterator[Tensor], device: torch.device) -> None:
    """Move tensors to the device and give them rank 0's values."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device).contiguous()
        dist.broadcast(tensor.data, src=0)
