"""How a strategy divides a model's state among the ranks, as a value that needs no running strategy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from jsonargparse import Namespace
from lightning.pytorch.strategies import StrategyRegistry

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.hardware import precisions_without_fp16

NO_FSDP1 = (
    "Lightning's FSDPStrategy is FSDP1, which flattens matrices and can't clip by norm. "
    "Use strategy='fsdp', which lit-ft's models run as FSDP2."
)
NO_TENSOR_PARALLELISM = "Tensor parallelism is not supported. Set tensor_parallel_size=1, or use strategy='fsdp'."
_OPTIMIZER_STAGE = 1
_GRADIENTS_STAGE = 2
_WEIGHTS_STAGE = 3
_DEFAULT_DEEPSPEED_STAGE = 2


@dataclass(frozen=True)
class Sharding:
    """Which of the optimizer state, gradients and weights are sharded, and how. The default is no sharding.

    Attributes:
        stage: As ZeRO counts. From 1 the optimizer state is sharded, from 2 the gradients too, and at 3 the weights
            as well. FSDP is stage 3, and DDP and a single device are stage 0.
        shards: The number of ranks among which one copy of the sharded state is divided.
        offload: Whether the sharded state is kept in the host's memory.
        flat_masters: Whether the fp32 master weights are a flat copy beside the optimizer state, as under ZeRO.
            Otherwise the model's own parameters are the master weights.
        buckets: Whether the flat buffers in which DDP reduces the gradients share their memory, or are a separate copy.
            It is None under any other strategy.
    """

    stage: int = 0
    shards: int = 1
    offload: bool = False
    flat_masters: bool = False
    buckets: Literal["shared", "separate"] | None = None

    @classmethod
    def ddp(cls, options: Mapping[str, object] | None = None) -> "Sharding":
        """Return the sharding of DDP with these arguments for `DistributedDataParallel`, or else with lit-ft's.

        Where a weight may get no gradient, the optimizer must find None. So a step can't start from zeros in a bucket.
        """
        if options is None:
            return cls(buckets="shared")
        allows_unused = options.get("find_unused_parameters") or options.get("static_graph")
        return cls(buckets="shared" if options.get("gradient_as_bucket_view") and not allows_unused else "separate")

    @classmethod
    def fsdp(cls, shards: int, offload: bool = False) -> "Sharding":
        """Return the sharding of FSDP over `shards` ranks."""
        return cls(_WEIGHTS_STAGE, shards, offload)

    @classmethod
    def zero(cls, stage: int, shards: int, offload: bool = False) -> "Sharding":
        """Return the sharding of DeepSpeed's ZeRO at `stage` over `shards` ranks."""
        return cls(stage, shards, offload, flat_masters=True)

    @classmethod
    def from_strategy(cls, strategy: str | Namespace, ranks: int, local_ranks: int) -> "Sharding":
        """Return the sharding that a value of `trainer.strategy` would give, without building the strategy.

        The `plan` command uses it to estimate a run's memory without starting the ranks.

        Args:
            strategy: A registered name, or a parsed config with a `class_path` and `init_args`.
            ranks: The number of ranks in all.
            local_ranks: The number of ranks on each node.
        """
        if isinstance(strategy, str):
            return cls._from_name(strategy.lower(), ranks, local_ranks)
        return cls._from_class_config(strategy, ranks, local_ranks)

    @classmethod
    def _from_name(cls, name: str, ranks: int, local_ranks: int) -> "Sharding":
        check_choice("trainer.strategy", name, ["auto", *StrategyRegistry.available_strategies()])
        if name == "fsdp_cpu_offload":
            raise UsageError(NO_FSDP1)

        offload = "offload" in name
        if name == "hsdp":
            return cls.fsdp(local_ranks)
        if "sdp" in name:
            return cls.fsdp(ranks, offload)
        if name == "deepspeed":
            return cls.zero(_DEFAULT_DEEPSPEED_STAGE, ranks)
        for stage in (_OPTIMIZER_STAGE, _GRADIENTS_STAGE, _WEIGHTS_STAGE):
            if f"stage_{stage}" in name:
                return cls.zero(stage, ranks, offload)
        if name.endswith("find_unused_parameters_true"):
            return cls.ddp({"find_unused_parameters": True})
        if name.startswith("ddp") or (name == "auto" and ranks > 1):
            return cls.ddp()
        return cls()

    @classmethod
    def _from_class_config(cls, strategy: Namespace, ranks: int, local_ranks: int) -> "Sharding":
        if "DeepSpeed" in strategy.class_path:
            if strategy.init_args.config:
                raise UsageError(
                    "`plan` doesn't read a DeepSpeed config. Name its stage, as in deepspeed_stage_3_offload."
                )
            return cls.zero(strategy.init_args.stage, ranks, strategy.init_args.offload_optimizer)
        if "DDP" in strategy.class_path:
            return cls.ddp({**(strategy.get("init_args") or {}), **(strategy.get("dict_kwargs") or {})})
        if "SingleDevice" in strategy.class_path:
            return cls()
        if strategy.class_path.endswith(".FSDPStrategy"):
            raise UsageError(NO_FSDP1)

        arguments = strategy.get("init_args") or {}
        if strategy.class_path.endswith(".ModelParallelStrategy") and arguments.get("tensor_parallel_size", 1) != 1:
            raise UsageError(NO_TENSOR_PARALLELISM)
        return cls.fsdp(local_ranks if arguments.get("within_nodes") else ranks, bool(arguments.get("offload")))

    def check_trainer(self, precision: str, gradient_clip_algorithm: str | None) -> None:
        """Refuse a precision or a kind of gradient clipping that DeepSpeed can't give, if this sharding is its."""
        if self.flat_masters and precision == "16-mixed":
            raise UsageError(f"Under DeepSpeed, use trainer.precision {precisions_without_fp16()}.")
        if self.flat_masters and gradient_clip_algorithm == "value":
            raise UsageError("DeepSpeed can't clip by value. Set trainer.gradient_clip_algorithm=norm.")

    @property
    def shards_optimizer(self) -> bool:
        """Whether a rank keeps only its shard of the optimizer state, as it does under any sharding."""
        return self.stage >= _OPTIMIZER_STAGE

    @property
    def shards_gradients(self) -> bool:
        """Whether a rank keeps only its shard of the gradients."""
        return self.stage >= _GRADIENTS_STAGE

    @property
    def shards_weights(self) -> bool:
        """Whether a rank keeps only its shard of the weights."""
        return self.stage >= _WEIGHTS_STAGE
