"""The learning rate as a function of the step, so that a resume or a roll-back needs no stored state."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.optim.lookup import import_class, typed_arguments
from lit_ft.optim.options import Optim

_SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 * (1.0 + math.cos(math.pi * done)),
}


class Schedule(LRScheduler):
    """Multiplies every group's rate by one factor, so the groups keep their ratios."""

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float]) -> None:
        self.factor = factor
        self.scale = 1.0
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self.factor(self.last_epoch) * self.scale
        return [rate * factor for rate in self.base_lrs]

    def seek(self, step: int, scale: float) -> None:
        self.last_epoch, self.scale = step - 1, scale
        self.step()

    def state_dict(self) -> dict[str, Any]:
        return {}


def factor_by_step(optim: Optim, lr: float, total_steps: float) -> Callable[[int], float]:
    if "." not in optim.schedule:
        check_choice("model.optim.schedule", optim.schedule, _SHAPES)
        if optim.schedule_args:
            raise UsageError(f"model.optim.schedule_args is for a scheduler given by class path, not {optim.schedule}.")
    needs_end = optim.schedule in ("linear", "cosine") or 0 < optim.warmup < 1
    if needs_end and not 0 <= total_steps < math.inf:
        raise UsageError("The schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps.")
    warmup = math.ceil(optim.warmup * total_steps) if 0 < optim.warmup < 1 else int(optim.warmup)
    foreign = _Foreign(optim, lr) if "." in optim.schedule else None

    def factor(step: int) -> float:
        if step < warmup:
            return step / warmup
        if foreign is not None:
            return foreign(step - warmup)
        return _SHAPES[optim.schedule](min(1.0, (step - warmup) / max(1, total_steps - warmup)))

    return factor


class _Foreign:
    """Any scheduler, driving a stand-in optimizer of one group. Its rate there gives the factor for all groups."""

    def __init__(self, optim: Optim, lr: float) -> None:
        kind = import_class("model.optim.schedule", optim.schedule, LRScheduler)
        if issubclass(kind, ReduceLROnPlateau):
            raise UsageError("ReduceLROnPlateau is not a function of the step. EarlyStopWithRestart lowers the rate.")
        arguments = typed_arguments("model.optim.schedule_args", kind, optim.schedule_args, ("optimizer",))
        self._optimizer = _StandIn([torch.zeros(())], {"lr": lr})
        try:
            self._scheduler = kind(self._optimizer, **arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"model.optim.schedule_args: {first_line(error)}.") from None
        self._lr = lr
        self._factors = [self._optimizer.param_groups[0]["lr"] / lr]

    def __call__(self, step: int) -> float:
        while len(self._factors) <= step:
            self._optimizer.step()
            self._scheduler.step()
            self._factors.append(self._optimizer.param_groups[0]["lr"] / self._lr)
        return self._factors[step]


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> Any:
        """It has no weights to update."""
