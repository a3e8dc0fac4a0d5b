"""The settings and steps of Lightning's strategies that have no public name, and the patches of those strategies."""

from datetime import timedelta

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    Strategy,
    StrategyRegistry,
)
from torch import nn


def forks(strategy: Strategy) -> bool:
    """Return whether each call of the trainer runs in processes that end with it, as under `ddp_spawn`."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def ddp_options(strategy: Strategy) -> dict[str, object]:
    """Return the strategy's arguments for `DistributedDataParallel`, to read or change in place, or else `{}`."""
    return getattr(strategy, "_ddp_kwargs", {})


def set_timeout(strategy: Strategy, timeout: timedelta) -> None:
    """Set the timeout of the process group that the strategy is yet to set up."""
    vars(strategy)["_timeout"] = timeout


def tensor_parallel_size(strategy: ModelParallelStrategy) -> int | str:
    """Return the `tensor_parallel_size` that the strategy was given, which may be "auto"."""
    return strategy._tensor_parallel_size


def strategy_name(trainer: Trainer) -> str | None:
    """Return the name of the trainer's strategy, or None if the trainer was given an object."""
    strategy = trainer._accelerator_connector._strategy_flag
    return strategy if isinstance(strategy, str) else None


def register_strategy(name: str, strategy_class: type[Strategy], description: str, **arguments: object) -> None:
    """Make `Trainer(strategy=name)` build `strategy_class` with these arguments."""
    StrategyRegistry.register(name, strategy_class, description, override=True, **arguments)


def allow_fsdp_on_cpu() -> None:
    """Keep a `Trainer` from refusing the name `fsdp` without a GPU.

    It refuses before it sees a lit-ft model, which would replace that strategy with FSDP2. That runs on a CPU too.
    """
    FSDPStrategy._registered_strategies = [name for name in FSDPStrategy._registered_strategies if name != "fsdp"]


def convert_to_subclass(strategy: Strategy, subclass: type[Strategy]) -> None:
    """Give a strategy the methods of a subclass. It keeps its settings, and the subclass's `__init__` is not run."""
    strategy.__class__ = subclass


def replace_strategy(trainer: Trainer, strategy: Strategy) -> None:
    """Swap the trainer's strategy after the processes have been launched, and before their group is set up."""
    connector = trainer._accelerator_connector
    launcher = trainer.strategy.launcher
    module = trainer.lightning_module

    connector.strategy = strategy
    connector.precision_plugin = connector._check_and_init_precision()
    connector._lazy_init_strategy()
    strategy._launcher = launcher
    strategy.connect(module)


class DataParallelOnly(ModelParallelStrategy):
    """A `ModelParallelStrategy` whose mesh has all ranks in its data-parallel dimension."""

    offload = False
    """Whether the shards are kept in the host's memory, so that collectives must take CPU tensors too."""

    def setup_environment(self) -> None:
        """Set up the process group and the mesh."""
        self._data_parallel_size = self.world_size
        super().setup_environment()

    def _get_process_group_backend(self) -> str:
        backend = super()._get_process_group_backend()
        return "cpu:gloo,cuda:nccl" if self.offload and backend == "nccl" else backend


class OpenDeepSpeed(DeepSpeedStrategy):
    """Lightning's `DeepSpeedStrategy`, with its private steps under names that a subclass may rely on."""

    @property
    def is_config_final(self) -> bool:
        """Whether the trainer's options have been written into the DeepSpeed config."""
        return self._config_initialized

    def finalize_config(self) -> None:
        """Call `format_config`, unless the config is final already."""
        self._init_config_if_needed()

    def format_config(self) -> None:
        """Write the trainer's batch size, accumulation, clipping and precision into the DeepSpeed config."""
        super()._format_config()

    def export_ranks(self) -> None:
        """Set the environment variables from which DeepSpeed learns this process's rank."""
        self._set_node_environment_variables()

    def _format_config(self) -> None:
        """Pass Lightning's call on to `format_config`, which a subclass may override."""
        self.format_config()

    def _initialize_deepspeed_inference(self, model: nn.Module) -> None:
        """Wrap the model in a DeepSpeed engine without an optimizer.

        Lightning's version also removes every hook of the model, transformers' own too.
        """
        import deepspeed

        self.model = deepspeed.initialize(config=self.config, model=model, dist_init_required=False)[0]
