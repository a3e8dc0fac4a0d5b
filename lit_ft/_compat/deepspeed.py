"""Where DeepSpeed keeps the partitions of ZeRO, for which it has no public interface.

ZeRO flattens each parameter group into one fp32 buffer of master weights, and gives each rank a range of it. At stage 3
it also partitions each parameter, and a rank's *working shard* is its partition in the compute dtype.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class FlatShard(NamedTuple):
    """Where this rank's shard of a parameter lies in a flat buffer.

    Attributes:
        buffer: The flat buffer, or None if this rank has nothing of the parameter.
        start_in_buffer: The shard's first index in the buffer.
        start_in_parameter: The shard's first index in the flattened parameter.
        size: The number of values in the shard.
    """

    buffer: Tensor | None
    start_in_buffer: int
    start_in_parameter: int
    size: int

    def view_in(self, flat: Tensor) -> Tensor:
        """Return the shard's range of `flat`, which is the buffer or has its layout, as an Adam moment does."""
        return flat.detach()[self.start_in_buffer :][: self.size]


def is_partitioned(parameter: nn.Parameter) -> bool:
    """Return whether ZeRO 3 has partitioned the parameter."""
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    """Return the parameter's shape before any partitioning, which leaves the parameter itself empty."""
    return getattr(parameter, "ds_shape", parameter.shape)


def working_shard(parameter: Any) -> Tensor:
    """Return this rank's partition of a parameter at stage 3, in the compute dtype."""
    return parameter.ds_tensor


def flat_masters(optimizer: Any, stage_3: bool) -> list[Tensor]:
    """Return this rank's fp32 master weights, one buffer for each group. They are the inner optimizer's parameters."""
    return optimizer.fp32_partitioned_groups_flat if stage_3 else optimizer.single_partition_of_fp32_groups


def flat_shard(parameter: Any, optimizer: Any, rank: int) -> FlatShard:
    """Locate this rank's shard of a parameter among the master weights of DeepSpeed's optimizer.

    At stage 3, a parameter that isn't trained has no master weights, and is located in its working shard.
    """
    if is_partitioned(parameter):
        partition_size = parameter.ds_tensor.ds_numel
        start = min(rank * partition_size, parameter.ds_numel)
        size = min(partition_size, parameter.ds_numel - start)  # the last partitions are padded
        if optimizer is None or not parameter.requires_grad:
            return FlatShard(parameter.ds_tensor, 0, start, size)
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        return FlatShard(flat_masters(optimizer, stage_3=True)[group], offset, start, size)

    mapping = parameter._hp_mapping  # "hp" is the high-precision buffer, and "lp" the low-precision parameter
    if mapping is None:
        return FlatShard(None, 0, 0, 0)
    buffer = flat_masters(optimizer, stage_3=False)[mapping.param_group_index]
    in_parameter = mapping.lp_fragment_address
    return FlatShard(buffer, mapping.hp_fragment_address.start, in_parameter.start, in_parameter.numel)
