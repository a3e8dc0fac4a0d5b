"""FSDP2, under which each rank keeps a range of every parameter's first dimension, as a DTensor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from lit_ft._compat.lightning.strategies import DataParallelOnly
from lit_ft._compat.torch import muting_forward_hooks, set_timeout, timeout_of
from lit_ft.parallel.backend import Backend, Shard, StoredTensor, broadcast_from_rank_zero
from lit_ft.parallel.one_file import SavesOneFile
from lit_ft.parallel.sharding import Sharding


class FSDP2Strategy(SavesOneFile, DataParallelOnly):
    """Lightning's strategy for FSDP2, which leaves sharding, placing and saving the model to lit-ft.

    Args:
        offload: Whether the shards stay in the host's memory.
        within_nodes: Whether each node has a whole copy of the model, sharded over its own ranks (HSDP).
        **options: The arguments of `ModelParallelStrategy`.
    """

    within_nodes = False  # for a user's `ModelParallelStrategy`, which is given this class without `__init__`

    def __init__(self, offload: bool = False, within_nodes: bool = False, **options: Any) -> None:
        super().__init__(tensor_parallel_size=1, **options)
        self.offload = offload
        self.within_nodes = within_nodes

    def model_to_device(self) -> None:
        """Do nothing, because `FSDPBackend.shard_model` has placed everything."""


class FSDPBackend(Backend):
    """The backend for FSDP2.

    Under ZeRO 3 it also shards a frozen model, such as a teacher. Its `strategy` is then DeepSpeed's, and has neither
    a mesh nor the options of `FSDP2Strategy`.
    """

    strategy: FSDP2Strategy
    shards_weights = True

    @property
    def _within_nodes(self) -> bool:
        return getattr(self.strategy, "within_nodes", False)

    @property
    def name(self) -> str:
        """The strategy's name in messages."""
        return "hsdp" if self._within_nodes else "fsdp"

    @property
    def shard_count(self) -> int:
        """The number of ranks among which one copy of the model is divided."""
        return self.local_ranks if self._within_nodes else self.world_size

    @property
    def sharding(self) -> Sharding:
        """How FSDP divides the weights, gradients and optimizer state among the ranks."""
        return Sharding.fsdp(self.shard_count, offload=getattr(self.strategy, "offload", False))

    def future_shard_of(self, whole: Tensor) -> Tensor:
        """Return the range of a parameter's first dimension that this rank will keep once `shard_model` has run.

        Loading uses it to read only that part of a weight from the model's files.
        """
        return _chunk(whole, self.rank % self.shard_count, self.shard_count)

    def shard_model(
        self, network: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype, has_local_values: bool
    ) -> None:
        """Apply `fully_shard` to each block, and then to the rest of the network.

        With `has_local_values`, each rank has loaded the values of its own shards. Otherwise rank 0's are broadcast
        first, a block at a time. `dtype` is the compute dtype, in which weights are gathered.
        """
        mesh = self._make_mesh()
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu") if self.sharding.offload else OffloadPolicy()

        broadcast_from_rank_zero(network.buffers(), self.device)
        for unit in (*blocks, network):
            if not has_local_values:
                unsharded = (parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor))
                broadcast_from_rank_zero(unsharded, self.device)
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload)

    def _make_mesh(self) -> DeviceMesh:
        """Return the mesh to shard over, with the run's timeout: (ranks,), or (nodes, local ranks) for HSDP."""
        if isinstance(self.strategy, FSDP2Strategy):
            mesh = self.strategy.device_mesh["data_parallel"]
        else:
            mesh = init_device_mesh(self.device.type, (self.world_size,))
        if self.shard_count < self.world_size:
            shape = (self.world_size // self.shard_count, self.shard_count)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))

        for group in mesh.get_all_groups():
            set_timeout(group, timeout_of(torch.distributed.group.WORLD))
        return mesh

    @contextmanager
    def inference(self, network: nn.Module) -> Iterator[None]:
        """Surround forward passes that no backward pass follows, and free the gathered weights afterwards."""
        yield
        for module in network.modules():  # without a backward pass, the root keeps its gathered weights
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextmanager
    def gathered(self, network: nn.Module) -> Iterator[None]:
        """Gather every unit of the network, and keep FSDP's hooks from freeing one after its forward pass."""
        units = [module for module in network.modules() if isinstance(module, FSDPModule)]
        try:
            for unit in units:
                unit.unshard()
            with muting_forward_hooks(network, "torch.distributed.fsdp"):
                yield
        finally:
            for unit in units:
                unit.reshard()

    def _local_values(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local()

    def _shard_view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return _local_chunk(parameter, whole)

    def all_gather(self, parameter: nn.Parameter, shard: Tensor) -> Tensor:
        """Join the ranks' shards into a tensor with the parameter's shape. All ranks call this together."""
        return _as_dtensor_like(parameter, shard.to(self.device)).full_tensor()

    def _global_norm(self, norm: Tensor) -> Tensor:
        return full_tensor(norm)

    def _state_to_save(self, parameter: nn.Parameter, value: object) -> object:
        """Return one entry of a parameter's optimizer state, as a `Shard` if it is sharded."""
        return Shard(parameter, value.to_local()) if isinstance(value, DTensor) else value

    def _local_state(self, parameter: nn.Parameter, value: object) -> object:
        """Return a copy of one entry of a checkpoint's optimizer state, sharded if it has the parameter's shape."""
        if isinstance(value, Tensor | StoredTensor) and value.shape == parameter.shape:
            return _as_dtensor_like(parameter, self.shard_of(parameter, value).to(parameter.device, copy=True))
        return super()._local_state(parameter, value)


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather a DTensor from all ranks, which call this together. A plain tensor is returned as it is.

    This is for optimizers that need whole matrices.
    """
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Tensor, values: Tensor) -> Tensor:
    """Shard whole `values` as the parameter is sharded, which undoes `full_tensor`."""
    if isinstance(parameter, DTensor):
        return _as_dtensor_like(parameter, _local_chunk(parameter, values))
    return values


def _local_chunk(parameter: Tensor, values: Tensor) -> Tensor:
    """Return the range of the first dimension of whole `values` that this rank has of a sharded parameter."""
    assert isinstance(parameter, DTensor)
    mesh = parameter.device_mesh
    shard_dim = mesh.ndim - 1  # under HSDP, the mesh's first dimension replicates
    return _chunk(values, mesh.get_local_rank(shard_dim), mesh.size(shard_dim))


def _chunk(values: Tensor, index: int, count: int) -> Tensor:
    """Return one of `count` chunks along the first dimension, as FSDP cuts them. The last may be short or empty."""
    size = -(-len(values) // count)  # rounded up
    return values[index * size : (index + 1) * size]


def _as_dtensor_like(parameter: Tensor, shard: Tensor) -> DTensor:
    """Wrap this rank's shard in a DTensor with the parameter's mesh, placements and whole shape."""
    assert isinstance(parameter, DTensor)
    dtensor = DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    return cast(DTensor, dtensor.to(shard.device))  # `from_local` moves an offloaded shard to the mesh's device
