"""FSDP2: each rank keeps some rows of every parameter, as a DTensor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from lit_ft._compat.lightning.strategies import DataParallelOnly
from lit_ft._compat.torch import set_timeout, timeout_of
from lit_ft.parallel.backend import Backend, Shard, StoredTensor, receive
from lit_ft.parallel.sharding import Sharding


class FSDP2Strategy(DataParallelOnly):
    """Shards over all ranks, or `within_nodes`. With `offload`, the shards stay in the host's memory."""

    within_nodes = False

    def __init__(self, offload: bool = False, within_nodes: bool = False, **options: Any) -> None:
        super().__init__(tensor_parallel_size=1, **options)
        self.offload, self.within_nodes = offload, within_nodes

    def model_to_device(self) -> None:
        """`shard_model` has placed everything."""

    # The module fills these in, in the form that every strategy shares.
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        Strategy.save_checkpoint(self, *args, **kwargs)


class FSDPBackend(Backend):
    strategy: FSDP2Strategy
    shards_weights = True

    @property
    def name(self) -> str:
        return "hsdp" if getattr(self.strategy, "within_nodes", False) else "fsdp"

    @property
    def offloads(self) -> bool:  # type: ignore[override]
        return getattr(self.strategy, "offload", False)

    @property
    def shard_count(self) -> int:
        return self.local_ranks if getattr(self.strategy, "within_nodes", False) else self.world_size

    @property
    def sharding(self) -> Sharding:
        return Sharding.fsdp(self.shard_count, self.offloads)

    def own_part(self, whole: Tensor) -> Tensor:
        return _rows(whole, self.rank % self.shard_count, self.shard_count)

    def shard_model(self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_own: bool) -> None:
        has_mesh = isinstance(self.strategy, FSDP2Strategy)
        mesh = (
            self.strategy.device_mesh["data_parallel"]
            if has_mesh
            else init_device_mesh(self.device.type, (self.world_size,))
        )
        if self.shard_count < self.world_size:
            shape, names = (self.world_size // self.shard_count, self.shard_count), ("replicate", "shard")
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        for group in mesh.get_all_groups():
            set_timeout(group, timeout_of(torch.distributed.group.WORLD))
        options: dict[str, Any] = {
            "mesh": mesh,
            "mp_policy": MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(self.device.type != "cpu") if self.offloads else OffloadPolicy(),
        }
        receive(network.buffers(), self.device)
        for unit in (*blocks, network):
            receive((p for p in unit.parameters() if not (has_own or isinstance(p, DTensor))), self.device)
            fully_shard(unit, **options)

    @contextmanager
    def inference(self, network: nn.Module) -> Iterator[None]:
        yield
        for module in network.modules():  # without a backward pass, the root keeps its gathered weights
            if isinstance(module, FSDPModule):
                module.reshard()

    def _local(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local()

    def _view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return rows_of(parameter, whole)

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        return _like(parameter, shard.to(self.device)).full_tensor()

    def _total(self, norm: Tensor) -> Tensor:
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _saved_state(self, parameter: nn.Parameter, value: object) -> object:
        return Shard(parameter, value.to_local()) if isinstance(value, DTensor) else value

    def _own_state(self, parameter: nn.Parameter, value: Any) -> Any:
        if isinstance(value, Tensor | StoredTensor) and value.shape == parameter.shape:
            return _like(parameter, self.shard_of(parameter, value).to(parameter.device, copy=True))
        return super()._own_state(parameter, value)


def whole(tensor: Tensor) -> Tensor:
    """For optimizers that need whole matrices. All ranks call it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(parameter: Tensor, values: Tensor) -> Tensor:
    """The inverse of `whole`."""
    return _like(parameter, rows_of(parameter, values)) if isinstance(parameter, DTensor) else values


def rows_of(parameter: Tensor, values: Tensor) -> Tensor:
    assert isinstance(parameter, DTensor)
    mesh = parameter.device_mesh
    return _rows(values, mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1))


def _rows(values: Tensor, shard: int, shards: int) -> Tensor:
    rows = -(-len(values) // shards)
    return values[shard * rows : (shard + 1) * rows]


def _like(parameter: Tensor, shard: Tensor) -> DTensor:
    assert isinstance(parameter, DTensor)
    device = shard.device
    placed = DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    return placed.to(device)  # type: ignore[return-value]
