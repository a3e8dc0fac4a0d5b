"""The backend of a run that is only planned, so that `lit-ft plan` refuses what `fit` would."""

from lightning.pytorch.strategies import SingleDeviceStrategy

from lit_ft.parallel.backend import Backend
from lit_ft.parallel.sharding import Sharding


class PlannedBackend(Backend):
    """Says what a strategy would be on `world_size` ranks, which this machine need not have. It can run nothing."""

    def __init__(self, sharding: Sharding, world_size: int) -> None:
        super().__init__(SingleDeviceStrategy())
        self._sharding = sharding
        self.world_size = world_size
        self.shards_weights = sharding.shards_weights
        self.flattens_parameters = sharding.flat_masters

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
        return PlannedBackend(sharding, self.world_size)
