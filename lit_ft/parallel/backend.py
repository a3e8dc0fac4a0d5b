"""What the other packages may ask of a strategy, and the answers where every rank has everything.

A rank holds a *shard* of each parameter: all of it here, some matrix rows under FSDP, and a flat range under ZeRO.
Checkpoints, exports and EWC are written once, in terms of `master`, `shard_of` and `all_gather`.

A step is one update of the weights, and a micro-batch is one call of `training_step`. A micro-batch is computed in one
or more *passes*, each a forward and a backward computation that fits in memory. Lightning runs the last one's backward.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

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
NamedParameters = Mapping[str, nn.Parameter]
GradientTerm = Callable[[str, nn.Parameter], Tensor]
"""A function from a parameter's name and the parameter to this rank's shard of a term that is added to its gradient."""
OptimizerState = dict[str, dict[str, object]]
"""The optimizer's state by parameter name and then by key, such as "exp_avg". It is the same under every strategy."""


@dataclass
class Shard:
    """This rank's shard of a tensor that has a parameter's shape, such as its weights or an optimizer moment."""

    parameter: nn.Parameter
    values: Tensor


class StoredTensor:
    """A tensor on disk, of which a rank reads only its own range."""

    shape: torch.Size
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    def read(self, start: int, count: int) -> Tensor:
        """Read `count` values of the flattened tensor, from index `start` on."""
        raise NotImplementedError


class Backend:
    """The operations that depend on the strategy: on shards, gradients, optimizer state and between ranks.

    This class serves one device. DDP and the sharding strategies have subclasses.
    """

    shards_weights = False
    """Whether no rank has the whole model, so that all ranks must run every forward pass together."""
    flattens_parameters = False
    """Whether the optimizer sees flat ranges of many parameters, and not matrices."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self.rank: int = getattr(strategy, "global_rank", 0)
        self.world_size: int = getattr(strategy, "world_size", 1)
        self.device = strategy.root_device
        self._gradient_term: GradientTerm | None = None

    # What the strategy is

    @property
    def name(self) -> str:
        """The strategy's name in messages."""
        return "ddp" if self.world_size > 1 else "one device"

    @property
    def config_name(self) -> str:
        """The value of `trainer.strategy` that selects this strategy."""
        if not self.is_parallel:
            return "auto"
        return f"{self.name}_offload" if self.sharding.offload else self.name

    @property
    def sharding(self) -> Sharding:
        """How the strategy divides the weights, gradients and optimizer state among the ranks."""
        return Sharding()

    @property
    def shard_count(self) -> int:
        """The number of ranks among which one copy of the sharded state is divided."""
        return 1 if self.is_replicated else self.world_size

    @property
    def load_device(self) -> torch.device:
        """The device that weights are loaded onto."""
        return torch.device("cpu") if self.sharding.offload or self.device.type == "cpu" else self.device

    @property
    def local_ranks(self) -> int:
        """The number of ranks on this node."""
        return len(getattr(self.strategy, "parallel_devices", None) or [self.device])

    @property
    def forks(self) -> bool:
        """Whether each call of the trainer runs in processes that end with it, as under `ddp_spawn`."""
        return lightning.forks(self.strategy)

    @property
    def is_parallel(self) -> bool:
        """Whether there are several ranks, or a sharding strategy on one."""
        return self.world_size > 1 or not self.is_replicated

    @property
    def is_replicated(self) -> bool:
        """Whether every rank has all the weights, gradients and optimizer state."""
        return not (self.shards_weights or self.flattens_parameters)

    # Forward and backward passes

    @property
    def allows_extra_backward(self) -> bool:
        """Whether a micro-batch may take more than one backward pass, which DDP's `static_graph` forbids."""
        return not lightning.ddp_options(self.strategy).get("static_graph")

    def agree_on_pass_count(self, needed: int) -> int:
        """Return how many passes this rank must split a micro-batch into, if its own data takes `needed`.

        Under sharding every pass has collectives, so all ranks make as many as the rank that needs the most.
        """
        return needed if self.is_replicated else max(self.all_gather_object(needed))

    def before_passes(self, count: int) -> None:
        """Get ready for a micro-batch's passes. Only DDP has something to do."""

    def extra_backward(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to those of the step, before the backward pass that Lightning makes."""
        scaler = self._grad_scaler
        scaled_loss = loss if scaler is None else scaler.scale(loss)
        scaled_loss.backward()

    def loss_scale(self) -> float | None:
        """Return the factor by which fp16 training multiplies the loss, or None if there is none."""
        scaler = self._grad_scaler
        return None if scaler is None else scaler.get_scale()

    def set_loss_scale(self, scale: float) -> None:
        """Change the factor by which fp16 training multiplies the loss, before the optimizer steps."""
        assert self._grad_scaler is not None
        self._grad_scaler.update(scale)

    @property
    def _grad_scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.strategy.precision_plugin, "scaler", None)

    @contextmanager
    def inference(self, network: nn.Module) -> Iterator[None]:
        """Surround forward passes that no optimizer step follows.

        There is nothing to do here. FSDP frees the weights that it has gathered for `network`.
        """
        yield

    @contextmanager
    def gathered(self, network: nn.Module) -> Iterator[None]:
        """Give every rank all the network's weights, for forward passes without gradients that it makes by itself.

        All ranks enter this together, outside any forward pass. There is nothing to do unless the weights are sharded.
        """
        yield

    @contextmanager
    def without_reduction(self, network: nn.Module) -> Iterator[None]:
        """Surround a forward pass and its `torch.autograd.grad`, whose results are not reduced over the ranks.

        It is for gradients that are measured and not trained on, such as those of EWC's Fisher information.
        """
        with self.inference(network):
            yield

    # Sharding a model

    def for_another_model(self) -> "Backend":
        """Return the backend for a frozen model beside the trained one. It shards the weights if this one does."""
        return self

    def future_shard_of(self, whole: Tensor) -> Tensor:
        """Return the view of a parameter's values that this rank will keep once `shard_model` has run.

        Loading uses it to read only that part of a weight from the model's files.
        """
        return whole

    def shard_model(
        self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_local_values: bool
    ) -> None:
        """Divide a newly built network's weights among the ranks, if the strategy shards weights.

        Args:
            network: The network, which is changed in place.
            blocks: Its blocks, each of which is gathered as a unit.
            dtype: The compute dtype.
            has_local_values: Whether each rank has loaded the values of its future shards. Otherwise rank 0 has all.
        """

    # Shards of parameters

    def master(self, parameter: nn.Parameter) -> Tensor:
        """Return a view of this rank's shard of the master weights, which are those that the optimizer updates."""
        return self._local_values(parameter)

    def sync_from_masters(self) -> None:
        """Bring the weights that forward passes read up to date. Call this after writing to `master` views."""

    def shape(self, parameter: nn.Parameter) -> torch.Size:
        """Return the shape of the whole parameter, however it is sharded."""
        return parameter.shape

    def shard_of(self, parameter: nn.Parameter, whole: Tensor | StoredTensor) -> Tensor:
        """Return this rank's shard of a tensor with the parameter's shape: a view, or the values read from disk."""
        if isinstance(whole, Tensor):
            return self._shard_view(parameter, whole)
        start, shape = self.shard_span(parameter)
        return whole.read(start, shape.numel()).view(shape)

    def shard_span(self, parameter: nn.Parameter) -> tuple[int, torch.Size]:
        """Return where this rank's shard starts in the flattened parameter, and the shard's shape.

        Under every strategy, a shard is one such contiguous range.
        """
        view = self._shard_view(parameter, torch.empty(self.shape(parameter), device="meta"))
        return int(view.storage_offset()), view.shape

    def _shard_view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        """Return the view of `whole` that matches this rank's shard of the parameter."""
        return whole

    def _local_values(self, tensor: Tensor) -> Tensor:
        """Return this rank's values of a parameter or a gradient, as a plain detached view."""
        return tensor.detach()

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        """Join the ranks' shards into a tensor with the parameter's shape. All ranks call this together."""
        return shard

    def shards(self, parameters: NamedParameters, values: Mapping[str, Tensor] | None = None) -> dict[str, Shard]:
        """Return the master weights, or other `values` that are sharded like them, as the `Shard`s that are saved."""
        return {
            name: Shard(parameter, self.master(parameter) if values is None else values[name])
            for name, parameter in parameters.items()
        }

    def gather(self, state: object) -> Any:
        """Return a copy of nested dicts and lists with each `Shard` whole, and all tensors on the CPU.

        All ranks call this together, and those other than rank 0 get None for a `Shard`. Only one whole tensor is on
        a device at a time.
        """
        if isinstance(state, Shard):
            whole = self.all_gather(state.parameter, state.values)
            return whole.cpu() if self.rank == 0 else None
        if isinstance(state, dict):
            return {key: self.gather(value) for key, value in state.items()}
        if isinstance(state, list):
            return [self.gather(value) for value in state]
        if isinstance(state, Tensor):
            return state.cpu()
        return state

    def load_weights(self, parameters: NamedParameters, weights: Mapping[str, Tensor]) -> None:
        """Copy this rank's shard of each of the whole `weights` into the parameter of the same name."""
        for name, parameter in parameters.items():
            self.master(parameter).copy_(self.shard_of(parameter, weights[name]))
        self.sync_from_masters()

    # Gradients

    def is_step_boundary(self) -> bool:
        """Return whether the optimizer really steps after this call of `on_before_optimizer_step`.

        It always does, except under DeepSpeed, where Lightning calls that hook after every micro-batch.
        """
        return True

    def free_gradients(self, parameters: NamedParameters) -> None:
        """Drop the gradients, so that a step can start. All ranks call this together."""
        for parameter in parameters.values():
            parameter.grad = None

    def add_to_gradients(self, parameters: NamedParameters, term: GradientTerm) -> None:
        """Have a term added to each parameter's gradient, once, before the norm is measured.

        This is how EWC applies its penalty. Call it just before the step's last backward pass.
        """
        self._gradient_term = term

    def check_gradients(self, parameters: NamedParameters) -> None:
        """Measure the step's gradient norm and, if it is not finite, drop the gradients, on all ranks alike."""
        self._add_gradient_term(parameters)

        self._norm = self.measure_gradients(parameters)
        if not self._norm.isfinite():
            for parameter in parameters.values():
                parameter.grad = None  # optimizers skip such a parameter, its state and weight decay included

    def measure_gradients(self, parameters: NamedParameters) -> Tensor:
        """Return the norm of the parameters' gradients as they are now. All ranks call this together."""
        gradients = [parameter.grad for parameter in parameters.values() if parameter.grad is not None]
        return self._global_norm(torch.nn.utils.get_total_norm(gradients))

    def _add_gradient_term(self, parameters: NamedParameters) -> None:
        """Add the term that `add_to_gradients` has left, if there is one, and forget it."""
        term = self._gradient_term
        if term is None:
            return
        self._gradient_term = None

        for name, parameter in parameters.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            self._local_values(parameter.grad).add_(term(name, parameter))

    def _global_norm(self, norm: Tensor) -> Tensor:
        """Return the norm over all ranks' shards as a plain tensor, given the result of `get_total_norm`."""
        return norm

    def clip(self, parameters: NamedParameters, limit: float, by_value: bool) -> None:
        """Clip the gradients that `check_gradients` has measured, by their total norm or else value by value."""
        if by_value:
            for parameter in parameters.values():
                if parameter.grad is not None:
                    self._local_values(parameter.grad).clamp_(-limit, limit)
        elif self._norm > limit:
            with_gradients = [parameter for parameter in parameters.values() if parameter.grad is not None]
            torch.nn.utils.clip_grads_with_norm_(with_gradients, limit, self._norm)

    def gradient_norm(self) -> float:
        """Return the last step's gradient norm before clipping. If it is not finite, the step was skipped."""
        return float(self._norm)

    # Optimizer state

    def optimizer_state(self, optimizer: Optimizer, parameters: NamedParameters) -> OptimizerState:
        """Return the optimizer's state by parameter name, with a `Shard` for each tensor of a parameter's shape."""
        return {
            name: {key: self._state_to_save(parameter, value) for key, value in optimizer.state[parameter].items()}
            for name, parameter in parameters.items()
            if optimizer.state.get(parameter)
        }

    def _state_to_save(self, parameter: nn.Parameter, value: object) -> object:
        """Return one entry of a parameter's optimizer state, as a `Shard` if it has a value for each weight."""
        if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
            return Shard(parameter, value)
        return value

    def load_optimizer_state(self, optimizer: Optimizer, parameters: NamedParameters, state: OptimizerState) -> None:
        """Give the optimizer this rank's shards of a checkpoint's state.

        The parameter groups keep their configured settings, so a learning rate that is given for the resumed run wins.
        """
        # torch's state dict knows a parameter by its index, counted through all the groups.
        ordered: list[nn.Parameter] = []
        groups = []
        for group in optimizer.param_groups:
            start = len(ordered)
            ordered += group["params"]
            groups.append({**group, "params": list(range(start, len(ordered)))})

        names = {parameter: name for name, parameter in parameters.items()}
        state_by_index = {}
        for index, parameter in enumerate(ordered):
            if (saved := state.get(names[parameter])) is not None:
                state_by_index[index] = {key: self._local_state(parameter, value) for key, value in saved.items()}
        optimizer.load_state_dict({"state": state_by_index, "param_groups": groups})

    def _local_state(self, parameter: nn.Parameter, value: object) -> object:
        """Return this rank's own copy of one entry of a parameter's optimizer state."""
        if isinstance(value, StoredTensor):
            return self.shard_of(parameter, value).to(parameter.device)
        return value.clone() if isinstance(value, Tensor) else value  # not a view of the checkpoint's file

    # Between ranks. All ranks call each of these together.

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of a tensor over all ranks, without changing the tensor itself."""
        if self.world_size > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        return self.strategy.broadcast(value) if self.world_size > 1 else value

    def on_rank_zero(self, action: Callable[..., T], *arguments: object) -> T:
        """Call `action` on rank 0 alone, and give every rank its result or its `UsageError`."""
        outcome: T | UsageError | None = None
        if self.rank == 0:
            try:
                outcome = action(*arguments)
            except UsageError as error:
                outcome = error

        outcome = self.broadcast(outcome)
        if isinstance(outcome, UsageError):
            raise outcome
        return cast(T, outcome)

    def on_all_ranks(self, action: Callable[[], T], error_type: type[UsageError] = UsageError) -> list[T]:
        """Call `action` on every rank, and return all their results in the order of the ranks.

        If it raises a `UsageError` on any rank, all raise an `error_type` with the first such rank's message. So no
        rank is left waiting for one that has failed.
        """
        result = message = cause = None
        try:
            result = action()
        except UsageError as error:
            message = str(error)
            cause = error.__cause__  # it stays on this rank, because a user's exception may not pickle

        outcomes = self.all_gather_object((result, message))
        for _, rank_message in outcomes:
            if rank_message is not None:
                raise error_type(rank_message) from cause
        return [cast(T, rank_result) for rank_result, _ in outcomes]

    def feed_rank_zero(self, action: Callable[[Iterator[T]], object], values: Iterator[T]) -> None:
        """Pass an iterator to `action` on rank 0, while the other ranks run through theirs.

        This is for values that all ranks must make together, one at a time, such as gathered tensors.
        """

        def act() -> None:
            try:
                action(values)
            finally:
                _exhaust(values)  # the others would wait for this rank

        if self.rank != 0:
            _exhaust(values)
        self.on_rank_zero(act)

    def all_gather_object(self, value: T, channel: str = "") -> list[T]:
        """Return every rank's value, in the order of the ranks.

        A `channel` names a separate process group, so that two threads' exchanges don't mix. A background thread needs
        one of its own, which the main thread must have used first.
        """
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, _host_group(dist.group.WORLD, channel))
        return values

    def sequence_group(self, size: int) -> SequenceGroup | None:
        """Return this rank's group of `size` ranks for sequence parallelism, or None if `size` is 1."""
        return sequence_group(dist.group.WORLD, size) if size > 1 else None


def _exhaust(values: Iterator[object]) -> None:
    """Run an iterator to its end, and keep none of its values, not even the last while the next is made."""
    deque(values, maxlen=0)


@cache
def _host_group(world: dist.ProcessGroup, channel: str) -> dist.ProcessGroup:
    """Return a gloo group of all ranks, one for each `channel` of `all_gather_object`.

    Through NCCL, an exchange of objects would wait for the device to finish its work. `world` is the default process
    group, so the cache gives new groups once that has been replaced.
    """
    if "gloo" in dist.get_backend(world) and not channel:
        return world
    return dist.new_group(backend="gloo", timeout=timeout_of(world))


def broadcast_from_rank_zero(tensors: Iterator[Tensor], device: torch.device) -> None:
    """Move tensors to the device and give them rank 0's values, in place."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device).contiguous()
        dist.broadcast(tensor.data, src=0)
