"""The learning rate schedule, as a function of the step, so that a resume or a roll-back needs no stored state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.optim.lookup import import_class, typed_arguments
from lit_ft.optim.options import Optim

_DECAY_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (1.0 + math.cos(math.pi * progress)),
}
"""The built-in schedules, as the learning rate's factor for the progress after the warm-up, from 0 to 1."""


class Schedule(LRScheduler):
    """A scheduler that multiplies every group's learning rate by `factor(step)`, so the groups keep their ratios."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        self.factor = factor
        self.scale = 1.0
        """A further factor, by which `EarlyStopWithRestart` has lowered the learning rates when it rolled back."""
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """Return each group's learning rate at the current step, which torch calls `last_epoch`."""
        factor = self.factor(self.last_epoch) * self.scale
        return [base_lr * factor for base_lr in self.base_lrs]

    def seek(self, step: int, scale: float) -> None:
        """Jump to a step after a resume or a roll-back, and multiply the learning rates by `scale` from there on."""
        self.scale = scale
        self.last_epoch = step - 1
        self.step()

    def state_dict(self) -> dict[str, object]:
        """Return no state, since `seek` restores the schedule from the step."""
        return {}


def build_lr_factor(optim: Optim, lr: float, total_steps: float) -> Callable[[int], float]:
    """Return the function from a step to the learning rate's factor: a linear warm-up, and then `optim.schedule`.

    Args:
        optim: The user's options.
        lr: The base learning rate, which a scheduler that is given by class path starts from.
        total_steps: The length of the run. It is negative or infinite if the run has no known end.
    """
    is_class_path = "." in optim.schedule
    if not is_class_path:
        check_choice("model.optim.schedule", optim.schedule, _DECAY_CURVES)
        if optim.schedule_args:
            raise UsageError(f"model.optim.schedule_args is for a scheduler given by class path, not {optim.schedule}.")

    warmup_is_share = 0 < optim.warmup < 1
    needs_length = optim.schedule in ("linear", "cosine") or warmup_is_share
    if needs_length and not 0 <= total_steps < math.inf:
        raise UsageError("The schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps.")

    warmup_steps = math.ceil(optim.warmup * total_steps) if warmup_is_share else int(optim.warmup)
    custom_schedule = _CustomSchedule(optim, lr) if is_class_path else None

    def factor(step: int) -> float:
        if step < warmup_steps:
            return step / warmup_steps
        if custom_schedule is not None:
            return custom_schedule.factor_at(step - warmup_steps)
        progress = (step - warmup_steps) / max(1, total_steps - warmup_steps)
        return _DECAY_CURVES[optim.schedule](min(1.0, progress))

    return factor


class _CustomSchedule:
    """A user's scheduler class, turned into a function of the step.

    The scheduler drives a dummy optimizer of one group, whose learning rate gives the factor for all real groups.
    """

    def __init__(self, optim: Optim, lr: float) -> None:
        scheduler_class = import_class("model.optim.schedule", optim.schedule, LRScheduler)
        if issubclass(scheduler_class, ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau is not a function of the step. EarlyStopWithRestart lowers the learning rate."
            )
        if not lr:
            raise UsageError(f"{optim.schedule} scales model.optim.lr, which is 0. Set it to the peak learning rate.")
        arguments = typed_arguments("model.optim.schedule_args", scheduler_class, optim.schedule_args, ("optimizer",))

        self._base_lr = lr
        self._optimizer = _DummyOptimizer([torch.zeros(())], {"lr": lr})
        make_scheduler: Callable[..., LRScheduler] = scheduler_class
        try:
            self._scheduler = make_scheduler(self._optimizer, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"model.optim.schedule_args: {first_line(error)}.") from None
        self._factors = [self._current_factor()]

    def factor_at(self, step: int) -> float:
        """Return the factor at a step. A scheduler only moves forward, so the factors of earlier steps are kept."""
        while len(self._factors) <= step:
            self._optimizer.step()
            self._scheduler.step()
            self._factors.append(self._current_factor())
        return self._factors[step]

    def _current_factor(self) -> float:
        return self._optimizer.param_groups[0]["lr"] / self._base_lr


class _DummyOptimizer(Optimizer):
    """An optimizer that exists only for a scheduler to set its learning rate."""

    def step(self, closure: object = None) -> Any:
        """Do nothing, as there are no weights to update."""
