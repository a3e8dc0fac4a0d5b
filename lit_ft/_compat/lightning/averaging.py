"""The private parts of Lightning's `WeightAveraging` callback, by which a run keeps the average in its place."""

from collections.abc import Iterator
from typing import Protocol

from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel

_REPLACED_METHODS = ("_swap_models", "_copy_average_to_current", "on_save_checkpoint", "on_load_checkpoint")


class Average(Protocol):
    """What the callback asks of its average, once it neither swaps nor saves that."""

    def update_parameters(self, model: nn.Module) -> None:
        """Add the present weights to the average."""


def scheduling_only(callback: WeightAveraging, average: Average) -> Iterator[tuple[object, str, object]]:
    """Yield the overrides with which the callback only decides when `average` is updated, and copies no model."""
    yield callback, "_average_model", average
    for name in ("setup", *_REPLACED_METHODS):
        yield callback, name, lambda *_, **__: None


def build_average(callback: WeightAveraging, weights: nn.Module) -> AveragedModel:
    """Return an average of a module's parameters, on the callback's device and by its formula."""
    return AveragedModel(weights, device=callback._device, **callback._kwargs)


def seek(callback: WeightAveraging, step: int) -> None:
    """Have the callback go on with its updates after `step`, although it may have seen later steps."""
    callback._latest_update_step = step
    callback._latest_update_epoch = -1
