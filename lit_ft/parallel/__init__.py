"""The one package that knows which strategy runs. The others use the verbs of `Verbs`."""

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    StrategyRegistry,
)

from lit_ft.common.errors import UsageError, require_extra
from lit_ft.parallel.backend import Verbs
from lit_ft.parallel.fsdp import FSDP2Strategy, FSDPVerbs, placed_like, whole
from lit_ft.parallel.zero import ZeROStrategy, ZeROVerbs

__all__ = ["Verbs", "adopt", "placed_like", "require_installed", "verbs_for", "whole"]


def require_installed(strategy: object) -> None:
    """For a name or a config, before Lightning builds it and fails in its own words."""
    if "deepspeed" in str(strategy).lower():
        require_extra("deepspeed", "This trainer.strategy")


def adopt(trainer: Trainer) -> None:
    """Make the trainer's strategy one that gives the one-process result, or refuse it."""
    strategy = trainer.strategy
    # The user's object keeps its settings and gains our corrections.
    if type(strategy) is DeepSpeedStrategy:
        strategy.__class__ = ZeROStrategy
    elif type(strategy) is ModelParallelStrategy:
        if strategy._tensor_parallel_size != 1:
            raise UsageError("Tensor parallelism is not supported. Set tensor_parallel_size=1, or use strategy='fsdp'.")
        strategy.__class__ = FSDP2Strategy
    if isinstance(strategy, ZeROStrategy):
        strategy.check(trainer)
    elif isinstance(strategy, FSDPStrategy):
        raise UsageError(
            "Lightning's FSDPStrategy is FSDP1, which flattens matrices and can't clip by norm. "
            "Import lit_ft's model before building the Trainer and use strategy='fsdp', which is FSDP2."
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


def verbs_for(trainer: Trainer | None) -> Verbs:
    if trainer is None:
        return Verbs(SingleDeviceStrategy())
    if isinstance(trainer.strategy, ZeROStrategy):
        return ZeROVerbs(trainer.strategy)
    return FSDPVerbs(trainer.strategy) if isinstance(trainer.strategy, FSDP2Strategy) else Verbs(trainer.strategy)


def _register() -> None:
    for name, offload in (("fsdp", False), ("fsdp_offload", True)):
        StrategyRegistry.register(name, FSDP2Strategy, "FSDP2", override=True, offload=offload)
    if "fsdp" in FSDPStrategy._registered_strategies:  # else Lightning takes the name for FSDP1 and demands a GPU
        FSDPStrategy._registered_strategies.remove("fsdp")
    name = "deepspeed_stage_1_offload"
    StrategyRegistry.register(name, DeepSpeedStrategy, "ZeRO 1 with offload", True, stage=1, offload_optimizer=True)


_register()
