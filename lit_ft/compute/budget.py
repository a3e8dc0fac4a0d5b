"""How large a pass is, and how many blocks are repeated in backward, for the memory that there is."""

import bisect
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.hybrid.mixers import mixers_in
from lit_ft.compute.memory import Estimate, MemoryEstimator

_USABLE = 0.94  # the rest goes to the allocator's gaps
_CONTEXT_BYTES = 0.6e9  # what CUDA takes of a device for itself
_FEWEST_TOKENS = 512  # smaller passes would cost more time than repeating blocks does


class Budget(NamedTuple):
    pass_tokens: int
    checkpointed: int
    estimate: Estimate
    fits: bool


@dataclass
class MemoryOptions:
    """What the user has decided. The rest is worked out."""

    pass_tokens: int | None = None
    activation_checkpointing: Literal["auto"] | bool | int = "auto"
    activation_offload: bool = False

    def __post_init__(self) -> None:
        if self.pass_tokens is not None and self.pass_tokens < 1:
            raise UsageError(f"model.pass_tokens must be at least 1, not {self.pass_tokens}.")
        if not isinstance(self.activation_checkpointing, int) or self.activation_checkpointing < 0:
            check_choice("model.activation_checkpointing", self.activation_checkpointing, ["auto"])
        if self.activation_offload and not self.activation_checkpointing:
            raise UsageError("model.activation_offload moves what activation checkpointing keeps. Turn that on.")

    def budget(self, footprint: MemoryEstimator, memory: float, splits: bool = True) -> Budget:
        """The fewest repeated blocks with which the smallest useful pass fits, and then the largest pass."""
        setting, blocks, given = footprint.setting, len(footprint.blocks), self.activation_checkpointing
        longest, batch = setting.longest, max(setting.batch, setting.longest)

        def estimate(tokens: int, checkpointed: int) -> Estimate:
            return footprint.estimate(max(longest, min(tokens, batch)), checkpointed, self.activation_offload)

        def fits(tokens: int, checkpointed: int) -> bool:
            return estimate(tokens, checkpointed).total <= _USABLE * memory

        least = (self.pass_tokens or max(longest, _FEWEST_TOKENS)) if splits else batch
        if given is True or (given == "auto" and self.activation_offload):
            checkpointed = blocks
        elif given == "auto":
            checkpointed = bisect.bisect_left(range(blocks), True, key=lambda count: fits(least, count))
        else:
            checkpointed = min(int(given), blocks)
        checkpointed *= setting.optim is not None
        # On a CPU, the fixed cost of a pass is small beside this many tokens, and more would only take memory.
        width = 4 if any(map(mixers_in, footprint.blocks)) else setting.dtype.itemsize  # a recurrence is in fp32
        most = 4096 // width if setting.device == "cpu" else 16384
        most = max(most, longest + min(longest, most))  # long examples may have most of their tokens in common
        sizes = [least, *range(most, least, -256)[::-1]] if splits and not self.pass_tokens else [least]
        tokens = sizes[max(0, bisect.bisect(sizes, False, key=lambda size: not fits(size, checkpointed)) - 1)]
        return Budget(tokens, checkpointed, estimate(tokens, checkpointed), fits(tokens, checkpointed))


def usable(device: str, capacity: float) -> float:
    return capacity if device == "cpu" else capacity - _CONTEXT_BYTES


def free_memory(device: torch.device, local_ranks: int = 1) -> float:
    """What this process may take, with all that it has now."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    own = psutil.Process().memory_info().rss
    free = psutil.virtual_memory().available / local_ranks + own
    with suppress(OSError, ValueError):  # a container may have less than its machine
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) / local_ranks)
    return free


def spare_memory(device: torch.device, local_ranks: int = 1) -> float:
    """What this process may take besides."""
    taken = torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return free_memory(device, local_ranks) - taken


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return psutil.Process().memory_info().rss


def memory_advice(
    footprint: MemoryEstimator, options: MemoryOptions, has_adapter: bool, quantized: bool, budget: Budget
) -> str:
    """What would take less memory, the cheapest first."""
    setting = footprint.setting
    ways = {
        f"a model.pass_tokens below {budget.pass_tokens:,}": budget.pass_tokens > setting.longest,
        "model.activation_checkpointing=true": budget.checkpointed < len(footprint.blocks),
        "model.activation_offload=true": not options.activation_offload and setting.device != "cpu",
        "more devices with trainer.strategy=fsdp": True,
        "model.lora": not has_adapter,
        "model.quantize=nf4": not quantized,
        f"a data.max_length below {setting.longest:,}": True,
    }
    return f"These take less, the cheapest first: {'; '.join(way for way, helps in ways.items() if helps)}."
