"""Makes Lightning's `StochasticWeightAveraging` (SWA) callback work in a run.

From a given epoch on, SWA anneals the learning rate to a constant, and averages the weights that each epoch starts
with. By itself, the callback would copy the module before it has any weights, and swap in a scheduler that a resume or
a rollback can't move. Here it only holds the settings, and both effects are functions of the step.
"""

import math
from collections.abc import Iterator
from functools import partial

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lit_ft._compat.lightning import averaging
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.overrides import Override, overriding
from lit_ft.optim.schedule import Schedule
from lit_ft.training.run import Run
from lit_ft.training.weight_average import WeightAverage, weight_average_of


class StochasticAverage(WeightAverage):
    """The average and the learning rates of a `StochasticWeightAveraging` callback."""

    def __init__(self, run: Run, callback: StochasticWeightAveraging) -> None:
        super().__init__(run)
        self._callback = callback
        self._settings = averaging.swa_settings(callback)

    def overrides(self) -> Iterator[Override]:
        """Yield the changes to Lightning's callback that leave its work to this one."""
        return averaging.settings_only(self._callback)

    def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        """Find the epoch at which SWA begins, and refuse a share of a number of epochs that is not known."""
        strategy = self._settings.annealing_strategy
        check_choice("StochasticWeightAveraging.annealing_strategy", strategy, ("cos", "linear"))
        start = self._settings.swa_epoch_start
        if isinstance(start, float):
            if trainer.max_epochs in (None, -1):
                raise UsageError("StochasticWeightAveraging needs trainer.max_epochs, or a whole swa_epoch_start.")
            start = int((trainer.max_epochs or 0) * start)
        self._first_epoch = max(start - 1, 0)  # the callback counts epochs from 1

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        """Take over the learning rates, and warn if no average will be kept."""
        schedule = self.run.module.step.schedule
        swa_lrs = self._settings.swa_lrs
        group_count = len(schedule.base_lrs)
        final_lrs = swa_lrs if isinstance(swa_lrs, list) else [swa_lrs] * group_count
        if len(final_lrs) != group_count:
            raise UsageError(f"StochasticWeightAveraging.swa_lrs must be one number, or a list of {group_count}.")
        self.run.cleanup.enter_context(overriding([(schedule, "get_lr", partial(self._lrs, schedule, final_lrs))]))
        schedule.seek(trainer.global_step, schedule.scale)

        self._obstacle = self._obstacle_to_average()
        if self._obstacle:
            log.warning(f"StochasticWeightAveraging keeps no average, because {self._obstacle}.")

    def _obstacle_to_average(self) -> str | None:
        """Return why this callback's average can't be the run's result, or None if it can."""
        if weight_average_of(self.run) is not self:
            return "another callback keeps the run's"
        if self.run.trainer.estimated_stepping_batches <= self.run.loop.steps_per_epoch:
            return "that of a single epoch would be the untrained model"
        return None

    def _lrs(self, schedule: Schedule, final_lrs: list[float]) -> list[float | Tensor]:
        """Return each group's learning rate at the schedule's step, which is `SWALR`'s once SWA has begun."""
        steps_per_epoch = self.run.loop.steps_per_epoch
        epochs_done = schedule.last_epoch // steps_per_epoch - self._first_epoch  # torch calls the step `last_epoch`
        if epochs_done < 0:
            return Schedule.get_lr(schedule)

        annealing_epochs = self._settings.annealing_epochs
        progress = 1.0 if epochs_done >= annealing_epochs else epochs_done / annealing_epochs
        if self._settings.annealing_strategy == "cos":
            progress = (1 - math.cos(math.pi * progress)) / 2
        first_factor = schedule.factor(self._first_epoch * steps_per_epoch)
        return [
            schedule.scale * ((1 - progress) * base_lr * first_factor + progress * final_lr)
            for base_lr, final_lr in zip(schedule.base_lrs, final_lrs, strict=True)
        ]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: object, batch_idx: int) -> None:
        """Add the weights that an epoch starts with to the average. After a rollback, no epoch's hook would do so."""
        if batch_idx == 0 and trainer.current_epoch >= self._first_epoch and not self._obstacle:
            self.update_parameters(module)

    def _build_average(self, weights: nn.Module) -> AveragedModel:
        return averaging.build_swa_average(self._callback, weights)
