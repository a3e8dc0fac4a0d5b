"""What a run's module, data and callbacks say about its memory, and what it took in the end."""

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
    """For one CPU in fp32. The caller fills in the devices."""
    stages = ("train", "replay") if trains else ("val", "test")
    sets = [one for stage in stages for one in data.sets.get(stage, [])]
    sets += [one for stream in data.streams.values() for one in stream.sets]
    lengths = np.sort(np.concatenate([[0], *(one.lengths for one in sets)]))
    count = (data.batch_size if trains else data.eval_batch_size or data.batch_size) + sum(
        s.per_step for s in data.streams.values()
    )
    setting = MemoryConfig("cpu", torch.float32, module.optim if trains else None, longest=int(lengths[-1]))
    setting.longest = max(setting.longest, (data.max_length or 0) * ((data.streaming and trains) or not sets))
    setting.sequence_parallel = module.sequence_parallel if trains else 1
    setting.batch = count * setting.longest * setting.sequence_parallel
    setting.weight_copies = sum(getattr(one, "weight_copies", 0) for one in (*callbacks, module.objective)) * trains
    return setting


def with_other_models(setting: MemoryConfig, module: "CausalLM") -> MemoryConfig:
    forward = replace(setting, optim=None, weight_copies=0)
    builders = module.objective.other_models(module.builder)
    return replace(setting, others=[MemoryEstimator(one.skeleton(setting.dtype), one, forward) for one in builders])


def cost(module: "CausalLM") -> dict[str, float]:
    """A fit's peak memory, its speed, and that as a share of the device's. All ranks call this together."""
    totals, network = module.step.totals, module.network
    found = {"peak_bytes": float(max(module.engine.backend.all_gather_object(peak_memory(network.device))))}
    if totals["seconds"]:
        found["tokens_per_second"] = totals["tokens"] / totals["seconds"]
        with warnings.catch_warnings(action="ignore"):  # about a device that Lightning has no figure for
            if network.device.type == "cuda" and (peak := get_available_flops(network.device, network.compute_dtype)):
                found["mfu"] = totals["flops"] / totals["seconds"] / peak
    return found
