"""When checkpoints are written, and which are kept."""

import math
import shutil
import time
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.common.files import atomic
from lit_ft.parallel import verbs_for
from lit_ft.training.loop import connector_of, loop_of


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
        """As on Lightning's `ModelCheckpoint`."""
        return "" if self.best_step is None else str(checkpoint_file.path_for(self._folder, self.best_step))

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._saved_at >= 60 * self.every_minutes

    def after_step(self, trainer: Trainer, scores: dict[str, float], urgent: bool) -> None:
        step = trainer.global_step
        if scores and self.monitor is not None and self.monitor not in scores:
            check_choice("The monitored score", self.monitor, scores)
        value = scores.get(self.monitor or "val/loss", math.nan) * (1 if self.mode == "min" else -1)
        before = self.state_dict()
        if value < self._best and math.isfinite(value):
            self.best_step, self._best = step, value
        periods = (loop_of(trainer).steps_per_epoch, self.every_steps)
        periodic = any(period and step % period == 0 for period in periods) and step > 0
        if (urgent or scores or periodic or step in self.needed) and not self.save_if_new(trainer):
            self.load_state_dict(before)  # the best checkpoint is one that exists

    def save_if_new(self, trainer: Trainer) -> bool:
        return trainer.global_step == self._saved_step or self.save(trainer)

    def prepare_resume(self, trainer: Trainer, start: Path, step: int) -> None:
        """Make sure of what the run may go back to. The model still has its starting weights."""
        if not verbs_for(trainer).on_rank_zero(self._take_over, start.parent.parent, step) and 0 in self.needed:
            self.save(trainer, rotate=False)

    def _take_over(self, other: Path, step: int) -> bool:
        """Link the checkpoints of another run's folder up to `step`. Says whether the starting weights are here."""
        for saved in checkpoint_file.saved_steps(other):
            source, target = (checkpoint_file.path_for(folder, saved) for folder in (other, self._folder))
            if saved <= step and not target.exists():
                with atomic(target) as draft:
                    try:
                        draft.hardlink_to(source)
                    except OSError:
                        shutil.copyfile(source, draft)
        return 0 in checkpoint_file.saved_steps(self._folder)

    def moved_to(self, step: int) -> None:
        self._saved_step = step

    def save(self, trainer: Trainer, rotate: bool = True) -> bool:
        """All ranks call this together. A save that fails costs the run nothing but its checkpoint."""
        folder, step = Path(trainer.default_root_dir), trainer.global_step
        checkpoint, path = (
            connector_of(trainer).dump_checkpoint(weights_only=False),
            checkpoint_file.path_for(folder, step),
        )
        saved = True
        if trainer.is_global_zero:
            try:
                checkpoint_file.write(path, checkpoint)
                if rotate:
                    self._rotate(folder, step)
            except (OSError, RuntimeError) as error:  # torch reports a full disk as either
                cause = error.__context__ if isinstance(error.__context__, OSError) else error
                log.warning(f"Could not write {path}: {first_line(cause)}. Earlier checkpoints are untouched.")
                saved = False
        self._saved_step, self._saved_at = step, time.monotonic()
        return verbs_for(trainer).from_rank_zero(saved)

    def _rotate(self, folder: Path, step: int) -> None:
        """Checkpoints after `step` belong to a course that the run has left."""
        steps = checkpoint_file.saved_steps(folder)
        earlier = [saved for saved in steps if saved <= step]
        needed = (max((saved for saved in earlier if saved <= wanted), default=None) for wanted in self.needed)
        for stale in set(steps) - {*earlier[-self.keep :], self.best_step, *needed}:
            checkpoint_file.path_for(folder, stale).unlink()
