"""How a sharding strategy saves for `trainer.save_checkpoint`, so that the file opens under any other strategy."""

from typing import Any

from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.optim import Optimizer


class SavesOneFile(Strategy):
    """A mixin that replaces a strategy's own distributed checkpoint. It goes before the strategy among the bases."""

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        """Return no weights. The LightningModule adds them to a checkpoint, in one form for all strategies."""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Return no state. The LightningModule adds it to a checkpoint, in one form for all strategies."""
        return {}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Save one ordinary file from rank 0."""
        Strategy.save_checkpoint(self, *args, **kwargs)
