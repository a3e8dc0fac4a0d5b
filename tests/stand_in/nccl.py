"""Provide the backend "nccl", as gloo that is registered for CUDA alone. So torch itself refuses CPU tensors.

A collective is finished when its call returns.
"""

import functools
import warnings

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from tests.stand_in import counts, operators, runtime

_AS_GLOO = {"nccl": "cuda:gloo", "cpu:gloo,cuda:nccl": "cpu:gloo,cuda:gloo"}
_new_group = c10d._new_process_group_helper


def _new_gloo_group(size, rank, ranks, backend, *args, **kwargs):
    """Make a group with gloo in NCCL's place, which still gives the name that was asked for as its backend's."""
    gloo = dist.Backend(_AS_GLOO.get(str(backend), backend))
    group, store = _new_group(size, rank, ranks, gloo, *args, **{**kwargs, "device_id": None})
    if group in c10d._world.pg_map:
        c10d._world.pg_map[group] = backend, store
    return group, store


def _for_cpu_tensors(boxed_group: torch.ScriptObject) -> torch.ScriptObject:
    """Return a group that sends CPU tensors over the connections that this group has for CUDA tensors."""
    group = dist.ProcessGroup.unbox(boxed_group)
    gloo = dist.ProcessGroup.BackendType.GLOO
    cpu_group = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    cpu_group._set_default_backend(gloo)
    cpu_group._register_backend(torch.device("cpu"), gloo, group._get_backend(torch.device("cuda")))
    return cpu_group.boxed()


def _to_host(name: str, value):
    """Return a collective's argument with CPU aliases for its tensors, or raise if NCCL would not take them."""
    if isinstance(value, list):
        return [_to_host(name, item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:
        raise ValueError(f"{name}: Tensors must be CUDA and dense")
    if name != "barrier" and value.get_device() != runtime.index_of():
        raise ValueError(f"{name}: rank {dist.get_rank()} gave a tensor on {value.device}, which is another rank's")
    if not name.startswith("allgather_") and not torch.ops.aten.is_non_overlapping_and_dense(value):
        raise ValueError(f"{name}: Tensors must be contiguous")
    return operators.as_cpu(value)


def _collective(op: torch._ops.OpOverload, *args, **kwargs):
    name = op.overloadpacket.__name__
    group_position = [parameter.name for parameter in op._schema.arguments].index("process_group")
    with operators.inside_kernel(), counts.launch(f"nccl {name}"):
        host_args = _to_host(name, list(args))
        host_args[group_position] = _for_cpu_tensors(args[group_position])
        result = op(*host_args, **kwargs)
        returns_tensors = isinstance(result, tuple)
        dist.Work.unbox(result[1] if returns_tensors else result).wait()

    # Gloo's own work would give the CPU aliases as its result. The first argument holds the outputs.
    future = torch.futures.Future()
    future.set_result(args[0])
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if returns_tensors else work


def install() -> None:
    """Make torch believe that it has NCCL, and register the collectives' CUDA kernels."""
    c10d._new_process_group_helper = _new_gloo_group
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    c10d.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {})
    torch.cuda.nccl.version = lambda: (2, 27, 0)  # torch adds it to a collective's error
    c10d.default_pg_nccl_timeout = c10d.default_pg_timeout
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer needs CUDA's own events

    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for name in operators.names_in("c10d"):
            if operators.has_kernel(name, "CUDA") and name != "c10d::check_for_nan":
                operators.register(name, functools.partial(_collective, operators.find(name)))
