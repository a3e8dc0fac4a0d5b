"""The one package that knows which strategy runs. The others ask a `Backend`."""

import os
from datetime import timedelta

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    StrategyRegistry,
)

from lit_ft._compat.lightning import strategies as lightning
from lit_ft.common.errors import UsageError, require_extra
from lit_ft.parallel.backend import Backend, Shard, StoredTensor
from lit_ft.parallel.fsdp import FSDP2Strategy, FSDPBackend, placed_like, whole
from lit_ft.parallel.sequence import SequenceGroup
from lit_ft.parallel.sharding import Sharding
from lit_ft.parallel.zero import ZeROBackend, ZeROStrategy

__all__ = [
    "Backend",
    "SequenceGroup",
    "Shard",
    "Sharding",
    "StoredTensor",
    "adopt",
    "backend_for",
    "placed_like",
    "require_installed",
    "single_device",
    "whole",
]


def require_installed(strategy: object) -> None:
    """For a name or a config, before Lightning builds it and fails in its own words."""
    if "deepspeed" in str(strategy).lower():
        require_extra("deepspeed", "This trainer.strategy")


def adopt(trainer: Trainer) -> None:
    """Make the trainer's strategy one that gives the one-process result, or refuse it."""
    if lightning.strategy_name(trainer) == "fsdp" and isinstance(trainer.strategy, FSDPStrategy):
        lightning.replace_strategy(trainer, FSDP2Strategy())
    strategy = trainer.strategy
    if lightning.strategy_name(trainer) and isinstance(strategy, DDPStrategy):  # else the gradients exist twice
        lightning.ddp_options(strategy).setdefault("gradient_as_bucket_view", True)
    if (seconds := os.environ.get("LIT_FT_TIMEOUT")) is not None:
        if not (seconds.isdigit() and int(seconds)):
            raise UsageError(f"LIT_FT_TIMEOUT must be a whole number of seconds, not {seconds!r}.")
        lightning.set_timeout(strategy, timedelta(seconds=int(seconds)))
    # The user's object keeps its settings and gains our corrections.
    if type(strategy) is DeepSpeedStrategy:
        strategy.__class__ = ZeROStrategy
    elif type(strategy) is ModelParallelStrategy:
        if lightning.tensor_parallel_size(strategy) != 1:
            raise UsageError("Tensor parallelism is not supported. Set tensor_parallel_size=1, or use strategy='fsdp'.")
        strategy.__class__ = FSDP2Strategy
    if isinstance(strategy, ZeROStrategy):
        strategy.check(trainer)
    elif isinstance(strategy, FSDPStrategy):
        raise UsageError(
            "Lightning's FSDPStrategy is FSDP1, which flattens matrices and can't clip by norm. "
            "Use strategy='fsdp', which lit-ft's models run as FSDP2."
        )
    elif (
        isinstance(strategy, DeepSpeedStrategy)
        or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy)
        or trainer.strategy.root_device.type == "xla"
    ):
        raise UsageError(
            f"{type(strategy).__name__} is not known to give the one-process result. "
            "Use ddp, fsdp, deepspeed_stage_1 to _3, or an object of Lightning's own class for one of them."
        )


def single_device(backend: Backend) -> Backend:
    """This rank's device by itself, in the run's precision."""
    plugin = backend.strategy.precision_plugin
    is_own = isinstance(backend.strategy, SingleDeviceStrategy | DDPStrategy) and not backend.flattens_parameters
    mixed = None if plugin.precision == "32-true" else MixedPrecision("bf16-mixed", backend.device.type)
    return Backend(SingleDeviceStrategy(backend.device, precision_plugin=plugin if is_own else mixed))


def backend_for(trainer: Trainer | None) -> Backend:
    if trainer is None:
        return Backend(SingleDeviceStrategy())
    if isinstance(trainer.strategy, ZeROStrategy):
        return ZeROBackend(trainer.strategy)
    return FSDPBackend(trainer.strategy) if isinstance(trainer.strategy, FSDP2Strategy) else Backend(trainer.strategy)


StrategyRegistry.register("fsdp_offload", FSDP2Strategy, "FSDP2 with offload", override=True, offload=True)
StrategyRegistry.register("hsdp", FSDP2Strategy, "FSDP2 within each node", override=True, within_nodes=True)
StrategyRegistry.register(
    "deepspeed_stage_1_offload", DeepSpeedStrategy, "ZeRO 1 with offload", True, stage=1, offload_optimizer=True
)
lightning.allow_fsdp_on_cpu()
