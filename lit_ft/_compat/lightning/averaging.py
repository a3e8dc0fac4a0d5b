"""The private parts of Lightning's callbacks that average weights, by which a run keeps the average in their place."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel

_REPLACED_METHODS = ("_swap_models", "_copy_average_to_current", "on_save_checkpoint", "on_load_checkpoint")
_SWA_HOOKS = ("setup", "on_fit_start", "on_train_epoch_start", "on_train_end", "state_dict", "load_state_dict")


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


class SWASettings(NamedTuple):
    """The arguments of a `StochasticWeightAveraging` callback that decide its schedule."""

    swa_epoch_start: int | float
    swa_lrs: float | list[float]
    annealing_epochs: int
    annealing_strategy: str


def swa_settings(callback: StochasticWeightAveraging) -> SWASettings:
    """Return the schedule that the callback was given."""
    return SWASettings(*(getattr(callback, f"_{name}") for name in SWASettings._fields))


def settings_only(callback: StochasticWeightAveraging) -> Iterator[tuple[object, str, object]]:
    """Yield the overrides with which the callback does nothing, and has no state."""
    for name in _SWA_HOOKS:
        yield callback, name, lambda *_, **__: None


def build_swa_average(callback: StochasticWeightAveraging, weights: nn.Module) -> AveragedModel:
    """Return an average of a module's parameters, on the callback's device and by its formula."""
    return AveragedModel(weights, device=callback._device, avg_fn=callback._avg_fn)  # type: ignore[arg-type]
