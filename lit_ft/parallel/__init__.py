"""The one package that knows which strategy runs. The other packages ask a `Backend`."""

import os
from datetime import timedelta

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from lit_ft._compat.lightning import strategies as lightning
from lit_ft.common.errors import UsageError, require_extra
from lit_ft.parallel.backend import Backend, Shard, StoredTensor
from lit_ft.parallel.ddp import DDPBackend
from lit_ft.parallel.fsdp import FSDP2Strategy, FSDPBackend, full_tensor, shard_like
from lit_ft.parallel.planned import PlannedBackend, PlannedStrategy
from lit_ft.parallel.sequence import SequenceGroup
from lit_ft.parallel.sharding import NO_FSDP1, NO_TENSOR_PARALLELISM, Sharding
from lit_ft.parallel.zero import ZeROBackend
from lit_ft.parallel.zero_strategy import ZeROStrategy

__all__ = [
    "Backend",
    "PlannedBackend",
    "PlannedStrategy",
    "SequenceGroup",
    "Shard",
    "Sharding",
    "StoredTensor",
    "adopt_strategy",
    "backend_for",
    "full_tensor",
    "require_installed",
    "shard_like",
    "single_device",
]


def require_installed(strategy: object) -> None:
    """Refuse a strategy's name or config if it needs DeepSpeed and that is missing.

    Call this before Lightning builds the strategy, which would fail without naming lit-ft's extra.
    """
    if "deepspeed" in str(strategy).lower():
        require_extra("deepspeed", "This trainer.strategy")


def adopt_strategy(trainer: Trainer) -> None:
    """Make the trainer's strategy one that gives the same result as one process, or refuse it.

    Call this as a run starts, before the strategy is set up. It changes or replaces the trainer's strategy object.
    """
    if lightning.strategy_name(trainer) == "fsdp" and isinstance(trainer.strategy, FSDPStrategy):
        lightning.replace_strategy(trainer, FSDP2Strategy())
    strategy = trainer.strategy

    if lightning.strategy_name(trainer) and isinstance(strategy, DDPStrategy):
        # Without this, DDP keeps the gradients twice. A user's own strategy object is left as it is.
        lightning.ddp_options(strategy).setdefault("gradient_as_bucket_view", True)
    _set_timeout_from_environment(strategy)
    _convert_to_our_subclass(strategy)

    if isinstance(strategy, ZeROStrategy):
        strategy.check_config(trainer)
    else:
        _refuse_if_unsupported(strategy)


def _set_timeout_from_environment(strategy: Strategy) -> None:
    """Have the strategy's collectives wait for `LIT_FT_TIMEOUT` seconds, if that variable is set."""
    seconds = os.environ.get("LIT_FT_TIMEOUT")
    if seconds is None:
        return
    if not (seconds.isdigit() and int(seconds)):
        raise UsageError(f"LIT_FT_TIMEOUT must be a whole number of seconds, not {seconds!r}.")
    lightning.set_timeout(strategy, timedelta(seconds=int(seconds)))


def _convert_to_our_subclass(strategy: Strategy) -> None:
    """Turn Lightning's DeepSpeed or FSDP2 strategy into lit-ft's subclass in place, keeping the user's settings."""
    if type(strategy) is DeepSpeedStrategy:
        lightning.convert_to_subclass(strategy, ZeROStrategy)
    elif type(strategy) is ModelParallelStrategy:
        if lightning.tensor_parallel_size(strategy) != 1:
            raise UsageError(NO_TENSOR_PARALLELISM)
        lightning.convert_to_subclass(strategy, FSDP2Strategy)


def _refuse_if_unsupported(strategy: Strategy) -> None:
    """Refuse a strategy unless it is a single device, DDP or FSDP2, on a device other than XLA."""
    if isinstance(strategy, FSDPStrategy):
        raise UsageError(NO_FSDP1)
    if (
        isinstance(strategy, DeepSpeedStrategy)  # a user's subclass, which would pass as a DDPStrategy
        or not isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy)
        or strategy.root_device.type == "xla"
    ):
        raise UsageError(
            f"{type(strategy).__name__} is not known to give the one-process result. "
            "Use ddp, fsdp, deepspeed_stage_1 to _3, or an object of Lightning's own class for one of them."
        )


class _OneRankBackend(Backend):
    """The backend for one rank's device by itself, which still shares the host's memory with the node's other ranks."""

    def __init__(self, strategy: SingleDeviceStrategy, local_ranks: int) -> None:
        super().__init__(strategy)
        self._local_ranks = local_ranks

    @property
    def local_ranks(self) -> int:
        """The number of ranks on this node that run a model at the same time."""
        return self._local_ranks


def single_device(backend: Backend, local_ranks: int = 1) -> Backend:
    """Return a backend for this rank's device by itself, in the precision of the run that `backend` serves.

    It serves an unsharded copy of the model that one rank runs without the others, as for generating data.
    `local_ranks` says how many ranks of the node do so at the same time.
    """
    plugin: Precision | None = backend.strategy.precision_plugin
    is_unsharded = isinstance(backend.strategy, SingleDeviceStrategy | DDPStrategy) and not backend.flattens_parameters
    if not is_unsharded:  # a sharding strategy's plugin may work only with that strategy
        precision = backend.strategy.precision_plugin.precision
        plugin = MixedPrecision(precision, backend.device.type) if precision in ("16-mixed", "bf16-mixed") else None
    return _OneRankBackend(SingleDeviceStrategy(backend.device, precision_plugin=plugin), local_ranks)


def backend_for(trainer: Trainer | None) -> Backend:
    """Return the backend of a trainer that `adopt_strategy` has accepted, or of one CPU if there is no trainer."""
    if trainer is None:
        return Backend(SingleDeviceStrategy())
    if isinstance(trainer.strategy, ZeROStrategy):
        return ZeROBackend(trainer.strategy)
    if isinstance(trainer.strategy, FSDP2Strategy):
        return FSDPBackend(trainer.strategy)
    if isinstance(trainer.strategy, DDPStrategy):
        return DDPBackend(trainer.strategy)
    if isinstance(trainer.strategy, PlannedStrategy):
        return PlannedBackend(trainer.strategy)
    return Backend(trainer.strategy)


lightning.register_strategy("fsdp_offload", FSDP2Strategy, "FSDP2 with offload", offload=True)
lightning.register_strategy("hsdp", FSDP2Strategy, "FSDP2 within each node", within_nodes=True)
lightning.register_strategy(
    "deepspeed_stage_1_offload", DeepSpeedStrategy, "ZeRO 1 with offload", stage=1, offload_optimizer=True
)
lightning.allow_fsdp_on_cpu()
