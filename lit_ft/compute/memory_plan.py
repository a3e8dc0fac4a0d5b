"""The memory plan of a run: the size of a pass and the checkpointed blocks, for its devices' free memory.

A pass is one forward and backward computation over some or all of a micro-batch. `budget.py` makes the choice for a
given number of bytes. Here the bytes are measured, and the choice is applied to the loaded model and logged.
"""

from dataclasses import dataclass, replace

from torch import nn

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.compute.budget import Budget, MemoryOptions, describe_checkpointing, free_memory, memory_advice
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.structure import blocks_of
from lit_ft.parallel import Backend


@dataclass(frozen=True)
class MemoryPlan:
    """How a run keeps within its device's memory. It is the same on all ranks."""

    estimator: MemoryEstimator
    pass_tokens: int
    """The most tokens that are computed in one forward and backward pass."""
    checkpointed_blocks: list[nn.Module]
    """The blocks whose activations are recomputed in the backward pass."""
    advice: str
    """The options that would take less memory, as a sentence for an out-of-memory error."""
    free_bytes: float
    """The memory that the run was planned for."""

    @property
    def splits_batches(self) -> bool:
        """Whether a micro-batch may take more than one backward pass."""
        return self.estimator.config.splits_batches


def plan_memory(loaded: LoadedModel, options: MemoryOptions, config: MemoryConfig, backend: Backend) -> MemoryPlan:
    """Plan a run for the rank that has the least free memory. All ranks call this together."""
    estimator = MemoryEstimator(loaded, config)
    options = options_for_model(options, loaded.model, has_blocks=bool(estimator.blocks))
    free_bytes = min(backend.all_gather_object(free_memory(backend.device, backend.local_ranks)))
    budget = options.budget(estimator, free_bytes)

    checkpointed_blocks = estimator.blocks[: budget.checkpointed_count]
    if budget.checkpointed_count and budget.checkpointed_count == len(estimator.blocks):
        checkpointed_blocks = blocks_of(loaded.model)  # those of an image encoder too
    advice = memory_advice(estimator, options, loaded.spec.has_adapter, bool(loaded.spec.quantize), budget)
    if config.optim is not None:
        _log_budget(budget, estimator, free_bytes)
        if not budget.fits:
            log.warning(f"The run may not fit. {advice}")
    return MemoryPlan(estimator, budget.pass_tokens, checkpointed_blocks, advice, free_bytes)


def options_for_model(options: MemoryOptions, model: nn.Module, has_blocks: bool) -> MemoryOptions:
    """Settle `activation_checkpointing: auto` where the model decides it, and refuse what the model can't do."""
    if getattr(model, "is_activation_checkpointing", False) and options.activation_checkpointing == "auto":
        options = replace(options, activation_checkpointing=True)
    if has_blocks and getattr(model, "supports_gradient_checkpointing", True):
        return options
    if options.activation_checkpointing not in ("auto", False) or options.activation_offload:
        raise UsageError(f"{type(model).__name__} does not support model.activation_checkpointing. Turn it off.")
    return replace(options, activation_checkpointing=False)


def _log_budget(budget: Budget, estimator: MemoryEstimator, free_bytes: float) -> None:
    passes = f"Passes of up to {max(budget.pass_tokens, estimator.config.longest_tokens):,} tokens"
    passes += describe_checkpointing(budget, estimator)
    log.info(f"{passes}: about {budget.estimate.total / 1e9:.1f} of {free_bytes / 1e9:.1f} GB.")
