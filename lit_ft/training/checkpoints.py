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
        every_minutes: The longest time between two checkpoints. At the default it grows, if need be, so that training
            waits for saves for at most a twentieth of its time.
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
        self._before, self._took = self.state_dict(), 0.0
        self._spacing = 20 if every_minutes == 5 else 0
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
        return time.monotonic() - self._saved_at >= max(60 * self.every_minutes, self._spacing * self._took)

    def after_step(self, run: "Run", scores: dict[str, float], urgent: bool) -> None:
        step = run.trainer.global_step
        if scores and self.monitor is not None and self.monitor not in scores:
            check_choice("The monitored score", self.monitor, scores)
        value = scores.get(self.monitor or "val/loss", math.nan) * (1 if self.mode == "min" else -1)
        periods = (run.loop.steps_per_epoch, self.every_steps)
        periodic = any(period and step % period == 0 for period in periods) and step > 0
        if not (urgent or scores or periodic or step in self.needed):
            return
        self.finish(run)
        self._before = self.state_dict()
        if value < self._best and math.isfinite(value):
            self.best_step, self._best = step, value
        if not self.save_if_new(run):
            self.load_state_dict(self._before)  # the best checkpoint is one that exists

    def finish(self, run: "Run") -> None:
        """Wait for a save that is going on in the background."""
        if not run.checkpointer.wait():
            self.load_state_dict(self._before)

    def save_if_new(self, run: "Run") -> bool:
        return run.trainer.global_step == self._saved_step or self.save(run)

    def moved_to(self, step: int) -> None:
        self._saved_step = step

    def save(self, run: "Run", rotate: bool = True) -> bool:
        step, started = run.trainer.global_step, time.monotonic()
        best, needed = self.best_step, set(self.needed)

        def keep(steps: list[int]) -> list[int | None]:
            earlier = [one for one in steps if one <= step]  # later ones belong to a course that the run has left
            wanted = (max((one for one in earlier if one <= last), default=None) for last in needed)
            return [*earlier[-self.keep :], best, *wanted] if rotate else [*steps]

        with overriding([(run, "keeps_shards", True)]):
            saved = run.checkpointer.save(step, dump_checkpoint(run.trainer), keep)
        self._saved_step, self._saved_at = step, time.monotonic()
        self._took = self._saved_at - started
        return saved
