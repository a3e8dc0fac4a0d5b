"""When checkpoints are written, and which are kept.

A restart is `EarlyStopWithRestart`'s rollback of a diverged run to an earlier checkpoint, from which it trains on.
"""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lit_ft._compat.lightning.trainer import dump_checkpoint, uploads_checkpoints
from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.training.extension import Extension
from lit_ft.training.run import Run, callbacks_of

_DEFAULT_MINUTES = 5.0
_TRAINING_TIME_PER_SAVE_TIME = 20


class Checkpoints(Extension, Checkpoint):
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
        every_minutes: float = _DEFAULT_MINUTES,
        every_steps: int | None = None,
        keep: int = 2,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        check_choice("Checkpoints.mode", mode, ("min", "max"))
        if keep < 1 or every_minutes < 0 or (every_steps is not None and every_steps < 1):
            raise UsageError("Checkpoints: keep and every_steps must be at least 1, and every_minutes at least 0.")
        self.every_minutes = every_minutes
        self.every_steps = every_steps
        self.keep = keep
        self.monitor = monitor
        self.mode = mode

        self.best_step: int | None = None
        self.needed: set[int] = set()
        """Steps that a diverged run may be rolled back to, which the early stopping callback sets at each validation.

        Each is saved when the run reaches it, and the newest checkpoint at or before it is never deleted.
        """
        self._best_value = math.inf
        """The best monitored score so far, negated if higher is better."""
        self._state_before_save = self.state_dict()
        """The best step and score to go back to, if the latest save turns out to have failed."""
        self._latest_score = math.nan
        """The monitored score after the latest step, or NaN if that step wasn't validated."""
        self._folder = Path()
        self._last_save_seconds = 0.0
        self._has_warned_of_folder = False
        self._unannounced: tuple[int, float] | None = None
        """The step and the score of a checkpoint that the loggers are to hear of, once it is written."""

        # Loggers read these to find what to upload, as they do on Lightning's `ModelCheckpoint`.
        self.last_model_path = ""
        self.current_score: float | None = None
        self.save_top_k = keep

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Forget any earlier fit."""
        if stage == "fit":
            self.best_step = None
            self._best_value = math.inf
            self._folder = Path(trainer.default_root_dir)
            self._saved_step: int | None = None
            self._unannounced = None
            self._saved_at = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        """Return the best step so far and its score."""
        return {"best_step": self.best_step, "best": self._best_value}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the best step and its score."""
        self.best_step = state_dict["best_step"]
        self._best_value = state_dict["best"]

    @property
    def best_model_path(self) -> str:
        """The best checkpoint's file, as on Lightning's `ModelCheckpoint`."""
        return "" if self.best_step is None else str(checkpoint_file.path_for(self._folder, self.best_step))

    @property
    def best_model_score(self) -> float | None:
        """The best checkpoint's monitored score, as on Lightning's `ModelCheckpoint`."""
        if self.best_step is None:
            return None
        return self._best_value if self.mode == "min" else -self._best_value

    @property
    def is_overdue(self) -> bool:
        """Whether, by this rank's clock, it is time for the next checkpoint."""
        interval = 60 * self.every_minutes
        if self.every_minutes == _DEFAULT_MINUTES:
            interval = max(interval, _TRAINING_TIME_PER_SAVE_TIME * self._last_save_seconds)
        return time.monotonic() - self._saved_at >= interval

    def after_step(self, run: Run, scores: dict[str, float], urgent: bool) -> None:
        """Save a checkpoint if one is due after this step, and note whether it is the best so far.

        Args:
            run: The fit.
            scores: The scores of the validation that followed this step, if one did.
            urgent: Whether the ranks have agreed to save, because the time is up or a signal such as SIGTERM has come.
        """
        step = run.trainer.global_step
        if scores and self.monitor is not None:
            check_choice("The monitored score", self.monitor, scores)
        self._latest_score = scores.get(self.monitor or "val/loss", math.nan)
        periods = filter(None, (run.loop.steps_per_epoch, self.every_steps))
        ends_a_period = step > 0 and any(step % period == 0 for period in periods)
        if urgent or scores or ends_a_period or step in self.needed:
            self._save_and_note_best(run)

    def save_last(self, run: Run) -> None:
        """Save a fit's last step, unless an earlier save of it succeeded, and wait until it is written."""
        self._save_and_note_best(run)
        self.wait_for_save(run)

    def _save_and_note_best(self, run: Run) -> None:
        """Save the present step unless it is saved already, and note whether its score is the best so far."""
        self.wait_for_save(run)
        self._state_before_save = self.state_dict()
        value = self._latest_score if self.mode == "min" else -self._latest_score
        if math.isfinite(value) and value < self._best_value:
            self.best_step = run.trainer.global_step
            self._best_value = value
        if not self.save_if_new(run):
            self.load_state_dict(self._state_before_save)  # the best checkpoint must be one that exists

    def wait_for_save(self, run: Run) -> None:
        """Wait for any save in the background. If it has failed, its step is unsaved, and can't be the best."""
        if run.checkpointer.wait():
            self._tell_loggers(run)
        else:
            self._saved_step = None
            self._unannounced = None
            self.load_state_dict(self._state_before_save)

    def moved_to(self, step: int) -> None:
        """Note that the run was restored from the checkpoint of this step, which need not be saved again."""
        self._saved_step = step
        self._latest_score = math.nan

    def save_if_new(self, run: Run) -> bool:
        """Save the present step unless it is saved already, and return False if this save fails."""
        return run.trainer.global_step == self._saved_step or self.save(run)

    def save(self, run: Run, rotate: bool = True) -> bool:
        """Save the present step, and return whether that worked. With `rotate`, old checkpoints are then deleted."""
        step = run.trainer.global_step
        started = time.monotonic()
        # The values are bound now, because they may change before a save in the background finishes.
        steps_to_keep = partial(_steps_to_keep, step, self.keep, self.best_step, set(self.needed))
        with run.saving_shards():
            state = dump_checkpoint(run.trainer)
        keep = steps_to_keep if rotate else list
        is_saved = run.checkpointer.save(step, state, keep, prefers_one_file=_is_handed_on(run))
        self._unannounced = (step, self._latest_score) if is_saved else None
        if not run.checkpointer.has_pending_save:
            self._tell_loggers(run)

        self._saved_step = step if is_saved else None
        self._saved_at = time.monotonic()
        self._last_save_seconds = self._saved_at - started
        return is_saved

    def _tell_loggers(self, run: Run) -> None:
        """Tell the loggers of the newly written checkpoint, if it is one file. They can upload no folder."""
        if self._unannounced is None or not run.trainer.is_global_zero:
            return
        step, score = self._unannounced
        self._unannounced = None

        path = checkpoint_file.path_for(self._folder, step)
        if path.is_file():
            self.last_model_path = str(path)
            self.current_score = score if math.isfinite(score) else None
            for logger in run.trainer.loggers:
                logger.after_save_checkpoint(cast(ModelCheckpoint, self))
        elif _is_handed_on(run) and not self._has_warned_of_folder:
            self._has_warned_of_folder = True
            log.warning(
                "This run's checkpoints are folders of shards, which reach neither a logger's log_model nor a "
                "CheckpointIO plugin. Add Lightning's ModelCheckpoint to also gather them into single files."
            )


def checkpoints_of(run: Run) -> Checkpoints | None:
    """Return the run's `Checkpoints` callback, or None if checkpointing is turned off."""
    return next((callback for callback in callbacks_of(run.trainer) if isinstance(callback, Checkpoints)), None)


def _is_handed_on(run: Run) -> bool:
    """Return whether a plugin or a logger takes the run's checkpoints, which must then be single files."""
    return run.checkpointer.plugin is not None or any(map(uploads_checkpoints, run.trainer.loggers))


def _steps_to_keep(
    present_step: int, newest_count: int, best_step: int | None, needed: set[int], saved_steps: list[int]
) -> list[int | None]:
    """Return which of the saved steps stay: the newest few, the best, and those that a restart may go back to."""
    # Checkpoints after the present step were written before a rollback, so the steps that they hold have been undone.
    steps = [step for step in saved_steps if step <= present_step]
    for_restarts = [max((step for step in steps if step <= target), default=None) for target in needed]
    return [*steps[-newest_count:], best_step, *for_restarts]
