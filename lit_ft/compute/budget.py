"""The choice of a pass's size and of the checkpointed blocks, for the memory that a device has.

A pass is one forward and backward computation, and a micro-batch that is too large is split into several. A
checkpointed block is a transformer block whose activations are recomputed in backward instead of being kept.
"""

import bisect
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.compute.block_memory import FP32_BYTES
from lit_ft.compute.hybrid.mixers import mixers_in
from lit_ft.compute.memory import Estimate, MemoryEstimator

USABLE_SHARE = 0.94  # the rest goes to the allocator's gaps
_CUDA_CONTEXT_BYTES = 0.6e9  # what CUDA takes of a device for itself
_MIN_PASS_TOKENS = 512  # smaller passes would cost more time than recomputing blocks does
_PASS_TOKENS_STEP = 256
_MAX_GPU_PASS_TOKENS = 16384
_MAX_CPU_FP32_PASS_TOKENS = 1024  # the fixed cost of a pass is small beside this, and more would only take memory


class Budget(NamedTuple):
    """The size of pass and the number of checkpointed blocks that were chosen for a run.

    Attributes:
        pass_tokens: The most tokens that one forward and backward pass takes.
        checkpointed_count: How many blocks, from the first on, are recomputed in backward.
        estimate: The memory that the run then takes.
        fits: Whether that estimate is within the device's memory, less a margin for the allocator.
    """

    pass_tokens: int
    checkpointed_count: int
    estimate: Estimate
    fits: bool


@dataclass
class MemoryOptions:
    """The user's choices about memory. `budget` decides whatever they leave open."""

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

    def budget(self, estimator: MemoryEstimator, memory: float) -> Budget:
        """Choose the fewest checkpointed blocks with which the smallest useful pass fits, then the largest pass.

        Args:
            estimator: The estimator of the run's model.
            memory: The bytes that the run may take on each device.
        """
        longest = estimator.config.longest_tokens
        batch_tokens = estimator.batch_tokens

        def estimate(pass_tokens: int, checkpointed: int) -> Estimate:
            tokens = max(longest, min(pass_tokens, batch_tokens))
            return estimator.estimate(tokens, checkpointed, self.activation_offload)

        def fits(pass_tokens: int, checkpointed: int) -> bool:
            return estimate(pass_tokens, checkpointed).total <= USABLE_SHARE * memory

        if not estimator.config.splits_batches:
            pass_sizes = [batch_tokens]
        elif self.pass_tokens:
            pass_sizes = [self.pass_tokens]
        else:
            pass_sizes = _useful_pass_sizes(estimator)

        checkpointed = self._fixed_checkpointed_blocks(estimator)
        if checkpointed is None:
            counts = range(len(estimator.blocks))
            checkpointed = bisect.bisect_left(counts, True, key=lambda count: fits(pass_sizes[0], count))

        first_too_large = bisect.bisect(pass_sizes, False, key=lambda size: not fits(size, checkpointed))
        pass_tokens = pass_sizes[max(0, first_too_large - 1)]
        return Budget(pass_tokens, checkpointed, estimate(pass_tokens, checkpointed), fits(pass_tokens, checkpointed))

    def _fixed_checkpointed_blocks(self, estimator: MemoryEstimator) -> int | None:
        """Return the number of checkpointed blocks that the options demand, or None if the memory decides it."""
        block_count = len(estimator.blocks)
        if estimator.config.optim is None:
            return 0
        if self.activation_checkpointing is True:
            return block_count
        if self.activation_checkpointing == "auto":
            return block_count if self.activation_offload else None
        return min(int(self.activation_checkpointing), block_count)


def _useful_pass_sizes(estimator: MemoryEstimator) -> list[int]:
    """Return the sizes of pass, in tokens, that are worth trying, from the smallest to the largest."""
    config = estimator.config
    smallest = max(config.longest_tokens, _MIN_PASS_TOKENS)

    if config.device == "cpu":
        is_recurrent = any(mixers_in(block) for block in estimator.blocks)
        value_bytes = FP32_BYTES if is_recurrent else config.dtype.itemsize  # a recurrence runs in fp32
        largest = _MAX_CPU_FP32_PASS_TOKENS * FP32_BYTES // value_bytes
    else:
        largest = _MAX_GPU_PASS_TOKENS
    # Long sequences may share a prefix that a pass computes only once, so leave room for more than the longest.
    largest = max(largest, config.longest_tokens + min(config.longest_tokens, largest))

    return [smallest, *reversed(range(largest, smallest, -_PASS_TOKENS_STEP))]


def usable_memory(device: str, capacity: float) -> float:
    """Return how many of a device's `capacity` bytes a run can take, for planning without the device at hand."""
    return capacity if device == "cpu" else capacity - _CUDA_CONTEXT_BYTES


def free_memory(device: torch.device, local_ranks: int = 1) -> float:
    """Return the bytes that this process may take in all, including those that it has already.

    The `local_ranks` processes of a machine share the host's memory equally.
    """
    if device.type == "cuda":
        unreserved, _ = torch.cuda.mem_get_info(device)
        return unreserved + torch.cuda.memory_reserved(device)

    resident = _resident_bytes()
    free = psutil.virtual_memory().available / local_ranks + resident
    with suppress(OSError, ValueError):  # a container may have less than its machine
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, container_limit / local_ranks)
    return free


def spare_memory(device: torch.device, local_ranks: int = 1) -> float:
    """Return how many more bytes this process may take, such as for a KV cache."""
    taken = torch.cuda.memory_allocated(device) if device.type == "cuda" else _resident_bytes()
    return free_memory(device, local_ranks) - taken


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that this process has held on the device, or its present size where that is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)

    with suppress(OSError):  # only Linux has this file
        status = Path("/proc/self/status").read_text()
        peak_kib = status.partition("VmHWM:")[2].split()[0]
        return 1024 * int(peak_kib)
    return _resident_bytes()


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def describe_checkpointing(budget: Budget, estimator: MemoryEstimator) -> str:
    """Return the clause that a sentence on the size of a pass ends with, or "" if no block is checkpointed."""
    if not budget.checkpointed_count:
        return ""
    return f", with activation checkpointing in {budget.checkpointed_count} of {len(estimator.blocks)} blocks"


def memory_advice(
    estimator: MemoryEstimator, options: MemoryOptions, has_adapter: bool, quantized: bool, budget: Budget
) -> str:
    """Return a sentence that lists the options with which the run would take less memory, the least drastic first."""
    config = estimator.config
    would_help = {
        f"a model.pass_tokens below {budget.pass_tokens:,}": budget.pass_tokens > config.longest_tokens,
        "model.activation_checkpointing=true": budget.checkpointed_count < len(estimator.blocks),
        "model.activation_offload=true": not options.activation_offload and config.device != "cpu",
        "more devices with trainer.strategy=fsdp": True,
        "model.lora": not has_adapter,
        "model.quantize=nf4": not quantized,
        f"a data.max_length below {config.longest_tokens:,}": True,
    }
    changes = [change for change, helps in would_help.items() if helps]
    return f"These take less, the cheapest first: {'; '.join(changes)}."
