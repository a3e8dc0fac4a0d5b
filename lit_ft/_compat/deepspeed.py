"""Where DeepSpeed keeps the partitions of ZeRO, for which it has no public interface."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class FlatShard(NamedTuple):
    """Where this rank's shard of a parameter lies."""

    flat: Tensor | None
    in_flat: int
    in_parameter: int
    size: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.in_flat :][: self.size]


def is_partitioned(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: nn.Parameter) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def working_shard(parameter: Any) -> Tensor:
    """At stage 3, this rank's shard in the dtype that is computed in."""
    return parameter.ds_tensor


def flat_masters(optimizer: Any, stage_3: bool) -> list[Tensor]:
    """This rank's fp32 weights, which are the inner optimizer's parameters."""
    return optimizer.fp32_partitioned_groups_flat if stage_3 else optimizer.single_partition_of_fp32_groups


def flat_shard(parameter: Any, optimizer: Any, rank: int) -> FlatShard:
    """A parameter's shard among the master weights, or at stage 3 in its working shard if it isn't trained."""
    if is_partitioned(parameter):
        size = parameter.ds_tensor.ds_numel
        start = min(rank * size, parameter.ds_numel)
        size = min(size, parameter.ds_numel - start)
        if optimizer is None or not parameter.requires_grad:
            return FlatShard(parameter.ds_tensor, 0, start, size)
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        return FlatShard(flat_masters(optimizer, True)[group], offset, start, size)
    mapping = parameter._hp_mapping
    if mapping is None:
        return FlatShard(None, 0, 0, 0)
    flat, own = flat_masters(optimizer, False)[mapping.param_group_index], mapping.lp_fragment_address
    return FlatShard(flat, mapping.hp_fragment_address.start, own.start, own.numel)
