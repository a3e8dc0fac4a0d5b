"""What a run's module, data and callbacks say about its memory, and what the run took in the end."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from lightning.fabric.utilities.throughput import get_available_flops

from lit_ft.compute.budget import peak_memory
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator

if TYPE_CHECKING:
    from lit_ft.data.base import PlannedData
    from lit_ft.modules.causal import CausalLM


def memory_setting(module: "CausalLM", data: "PlannedData", callbacks: Iterable[object], trains: bool) -> MemoryConfig:
    """Return the `MemoryConfig` of a run on one CPU in fp32. The caller fills in the real devices and dtype."""
    longest = _longest_group(data, trains)
    batch_size = data.batch_size if trains else (data.eval_batch_size or data.batch_size)
    groups_per_batch = batch_size + sum(stream.per_step for stream in data.streams.values())
    if not trains:
        return MemoryConfig("cpu", torch.float32, longest=longest, batch_tokens=groups_per_batch * longest)

    return MemoryConfig(
        "cpu",
        torch.float32,
        module.optim,
        weight_copies=sum(getattr(plugin, "weight_copies", 0) for plugin in (*callbacks, module.objective)),
        longest=longest,
        batch_tokens=groups_per_batch * longest * module.sequence_parallel,  # the ranks of a group pool their batches
        sequence_parallel=module.sequence_parallel,
    )


def _longest_group(data: "PlannedData", trains: bool) -> int:
    """Return the number of tokens in the run's largest group of sequences, or 0 if nothing says it."""
    stages = ("train", "replay") if trains else ("val", "test")
    datasets = [dataset for stage in stages for dataset in data.sets.get(stage, [])]
    datasets += [dataset for stream in data.streams.values() for dataset in stream.sets]
    longest = int(np.concatenate([[0], *(dataset.lengths for dataset in datasets)]).max())

    has_unread_rows = (data.streaming and trains) or not datasets
    return max(longest, data.max_length or 0) if has_unread_rows else longest


def with_other_models(setting: MemoryConfig, module: "CausalLM") -> MemoryConfig:
    """Return a copy of `setting` that counts the models that the objective runs beside the trained one."""
    forward_only = replace(setting, optim=None, weight_copies=0)
    builders = module.objective.other_models(module.builder)
    estimators = [MemoryEstimator(builder.skeleton(setting.dtype), builder, forward_only) for builder in builders]
    return replace(setting, other_models=estimators)


def cost(module: "CausalLM") -> dict[str, float]:
    """Return a fit's peak memory, its speed, and its model FLOPs utilization. All ranks call this together."""
    network = module.network
    peaks = module.engine.backend.all_gather_object(peak_memory(network.device))
    figures = {"peak_bytes": float(max(peaks))}

    totals = module.step.totals
    if not totals["seconds"]:
        return figures
    figures["tokens_per_second"] = totals["tokens"] / totals["seconds"]

    if network.device.type == "cuda":
        with warnings.catch_warnings(action="ignore"):  # about a device that Lightning has no figure for
            peak_flops = get_available_flops(network.device, network.compute_dtype)
        if peak_flops:
            figures["mfu"] = totals["flops"] / totals["seconds"] / peak_flops
    return figures
