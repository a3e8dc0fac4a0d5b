"""The settings and steps of Lightning's strategies that have no public name."""

from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy
from torch import nn


def forks(strategy: Strategy) -> bool:
    """Whether each call of the trainer runs in processes that end with it."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def ddp_options(strategy: Strategy) -> dict[str, Any]:
    return getattr(strategy, "_ddp_kwargs", {})


def set_timeout(strategy: Any, timeout: timedelta) -> None:
    strategy._timeout = timeout


def tensor_parallel_size(strategy: ModelParallelStrategy) -> int | str:
    return strategy._tensor_parallel_size


def allow_fsdp_on_cpu() -> None:
    """A `Trainer` refuses the name `fsdp` without a GPU, before it knows that the model would make it FSDP2."""
    FSDPStrategy._registered_strategies = [name for name in FSDPStrategy._registered_strategies if name != "fsdp"]


def strategy_name(trainer: Trainer) -> str | None:
    """The name that the trainer was given, unless it was given an object."""
    given = trainer._accelerator_connector._strategy_flag
    return given if isinstance(given, str) else None


def replace_strategy(trainer: Trainer, strategy: Strategy) -> None:
    """Swap the strategy after the processes have been launched, and before their group is set up."""
    connector, old, module = trainer._accelerator_connector, trainer.strategy, trainer.lightning_module
    connector.strategy = strategy
    connector.precision_plugin = connector._check_and_init_precision()
    connector._lazy_init_strategy()
    strategy._launcher = old.launcher
    strategy.connect(module)


class DataParallelOnly(ModelParallelStrategy):
    """A mesh whose data-parallel dimension has all ranks."""

    offload = False

    def setup_environment(self) -> None:
        self._data_parallel_size = self.world_size
        super().setup_environment()

    def _get_process_group_backend(self) -> str:
        backend = super()._get_process_group_backend()
        return "cpu:gloo,cuda:nccl" if self.offload and backend == "nccl" else backend


class OpenDeepSpeed(DeepSpeedStrategy):
    """The private steps of Lightning's strategy, under names that a subclass may rely on."""

    @property
    def is_config_final(self) -> bool:
        return self._config_initialized

    def finalize_config(self) -> None:
        self._init_config_if_needed()

    def format_config(self) -> None:
        super()._format_config()

    def export_ranks(self) -> None:
        """Set the environment variables from which DeepSpeed learns this process's rank."""
        self._set_node_environment_variables()

    def _format_config(self) -> None:
        self.format_config()

    def _initialize_deepspeed_inference(self, model: nn.Module) -> None:
        import deepspeed

        # Lightning's version removes every hook of the model, transformers' own too.
        self.model = deepspeed.initialize(config=self.config, model=model, dist_init_required=False)[0]
