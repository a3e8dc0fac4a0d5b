"""When checkpoints are written, and which are kept."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_ft._compat.lightning.trainer import dump_checkpoint
from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.overrides import overriding

if TYPE_CHECKING:
    from lit_ft.training.run import Run


class Checkpoints(Checkpoint):
    """Saves at each validation, at each epoch's end and every few minutes. Every run has one with these defaults.

    Args:
        every_minutes: The longest time between two checkpoints.
        every_steps: Also save at every multiple of this many optimizer steps.
        keep: How many of the newest are kept. The best is kept besides, and any that a restart may need.
        monitor: The score that says which is best. The default is `EarlyStopWithRestart`'s, or else `val/loss`.
        mode: Whether that score is best at its `min` or its `max`.
    """

    def __init__(
        self,
        every_minutes: float = 5.0,
        every_steps: int | None = None,
        keep: int = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        check_choice("Checkpoints.mode", mode, ("min", "max"))
        if keep < 1 or every_minutes < 0 or (every_steps is not None and every_steps < 1):
            raise UsageError("Checkpoints: keep and every_steps must be at least 1, and every_minutes at least 0.")
        self.every_minutes, self.every_steps, self.keep = every_minutes, every_steps, keep
        self.monitor, self.mode = monitor, mode
        self.best_step: int | None = None
        self._best = math.inf
        self._folder = Path()
        self.needed: set[int] = set()
        """Steps for which the newest checkpoint at or before them must stay."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.best_step, self._best, self._folder = None, math.inf, Path(trainer.default_root_dir)
            self._saved_step, self._saved_at = -1, time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        return {"best_step": self.best_step, "best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_step, self._best = state_dict["best_step"], state_dict["best"]

    @property
    def best_model_path(self) -> str:
        """The best checkpoint's file, as on Lightning's `ModelCheckpoint`."""
        return "" if self.best_step is None else str(checkpoint_file.path_for(self._folder, self.best_step))

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.every_minutes

    def after_step(self, run: "Run", scores: dict[str, float], urgent: bool) -> None:
        step = run.trainer.global_step
        if scores and self.monitor is not None and self.monitor not in scores:
            check_choice("The monitored score", self.monitor, scores)
        value = scores.get(self.monitor or "val/loss", math.nan) * (1 if self.mode == "min" else -1)
        before = self.state_dict()
        if value < self._best and math.isfinite(value):
            self.best_step, self._best = step, value
        periods = (run.loop.steps_per_epoch, self.every_steps)
        periodic = any(period and step % period == 0 for period in periods) and step > 0
        if (urgent or scores or periodic or step in self.needed) and not self.save_if_new(run):
            self.load_state_dict(before)  # the best checkpoint is one that exists

    def save_if_new(self, run: "Run") -> bool:
        return run.trainer.global_step == self._saved_step or self.save(run)

    def moved_to(self, step: int) -> None:
        self._saved_step = step

    def save(self, run: "Run", rotate: bool = True) -> bool:
        step, checkpointer = run.trainer.global_step, run.checkpointer
        with overriding([(run, "keeps_shards", True)]):
            saved = checkpointer.save(step, dump_checkpoint(run.trainer))
        if saved and rotate:
            steps = checkpointer.steps()
            earlier = [one for one in steps if one <= step]  # later ones belong to a course that the run has left
            needed = (max((one for one in earlier if one <= wanted), default=None) for wanted in self.needed)
            checkpointer.remove(set(steps) - {*earlier[-self.keep :], self.best_step, *needed})
        self._saved_step, self._saved_at = step, time.monotonic()
        return saved
