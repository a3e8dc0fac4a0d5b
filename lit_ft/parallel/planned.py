"""The strategy and backend of a run that is only planned, so that `lit-ft plan` refuses what `fit` would."""

from typing import Any, TypeVar

from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_ft.parallel.backend import Backend
from lit_ft.parallel.sharding import Sharding

T = TypeVar("T")


class PlannedStrategy(SingleDeviceStrategy):
    """Stands on this CPU for rank 0 of a strategy, whose devices this machine need not have. It can't train."""

    def __init__(self, sharding: Sharding, world_size: int, precision: Any = "32-true") -> None:
        # Lightning would replace a precision that the CPU lacks, so the plugin only carries its name.
        plugin = Precision()
        plugin.precision = precision
        super().__init__(precision_plugin=plugin)
        self.sharding = sharding
        self.world_size = world_size
        self.written_tokens: dict[str, int] = {}
        """The most tokens of each set that the model would write before the first step, which a dry run leaves out."""


class PlannedBackend(Backend):
    """Says what the strategy is that a `PlannedStrategy` stands for."""

    def __init__(self, strategy: PlannedStrategy) -> None:
        super().__init__(strategy)
        self._sharding = strategy.sharding
        self.shards_weights = strategy.sharding.shards_weights
        self.flattens_parameters = strategy.sharding.flat_masters

    @property
    def name(self) -> str:
        """The strategy's name in messages."""
        if self.flattens_parameters:
            return f"deepspeed_stage_{self._sharding.stage}"
        if self.shards_weights:
            return "fsdp" if self._sharding.shards == self.world_size else "hsdp"
        return super().name

    @property
    def sharding(self) -> Sharding:
        """How the strategy would divide the weights, gradients and optimizer state among the ranks."""
        return self._sharding

    def for_another_model(self) -> Backend:
        """Return the backend for a frozen model, which FSDP shards if the trained model's weights are sharded."""
        sharding = Sharding.fsdp(self._sharding.shards) if self.shards_weights else Sharding()
        return PlannedBackend(PlannedStrategy(sharding, self.world_size))

    def all_gather_object(self, value: T, channel: str = "") -> list[T]:
        """Return this rank's value for every rank."""
        return [value] * self.world_size
