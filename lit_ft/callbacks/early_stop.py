"""Early stopping that rolls a diverged run back and goes on more carefully."""

import math
from contextlib import suppress
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.training.results import write_run
from lit_ft.training.resume import move_to
from lit_ft.training.run import Run, run_of


class EarlyStopWithRestart(Callback):
    """After `patience` bad validations in a row, go back to the last good one with a lower rate and a new data order.

    Args:
        monitor: A validation score, such as `val/loss` (all sets together) or `val/<set>/loss`.
        mode: Whether that score is best at its `min` or its `max`.
        patience: How many strikes in a row end an attempt.
        factor: A score is a strike if it is not finite, or is worse than the best by more than `factor − 1` of the
            best's size.
        lr_factor: What each restart multiplies the learning rates by.
        max_restarts: When these are used up, the run stops and exports its best weights. With 0 this is plain early
            stopping.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        mode: Literal["min", "max"] = "min",
        patience: int = 10,
        factor: float = 1.005,
        lr_factor: float = 0.5,
        max_restarts: int = 3,
    ) -> None:
        check_choice("EarlyStopWithRestart.mode", mode, ("min", "max"))
        if patience < 1 or factor < 1 or not 0 < lr_factor <= 1 or max_restarts < 0:
            raise UsageError(
                "EarlyStopWithRestart needs patience and factor of at least 1, lr_factor above 0 and at most 1, "
                "and max_restarts of at least 0."
            )
        self.monitor, self.mode, self.patience, self.factor = monitor, mode, patience, factor
        self.lr_factor, self.max_restarts = lr_factor, max_restarts
        self._good: list[tuple[int, float]] = []
        """The step and score of each validation that was no strike, signed so that lower is better."""
        self._strikes = 0

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": (self.monitor, self.mode), "good": self._good, "strikes": self._strikes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["monitor"] == (self.monitor, self.mode):
            self._good, self._strikes = list(state_dict["good"]), state_dict["strikes"]

    @property
    def _best(self) -> tuple[int, float]:
        return min(self._good, key=lambda good: good[1], default=(0, math.inf))

    @property
    def _last_good_step(self) -> int:
        return self._good[-1][0] if self._good else 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        run = run_of(trainer)
        if run.checkpoints is None:
            raise UsageError("EarlyStopWithRestart goes back to checkpoints. Set trainer.enable_checkpointing=true.")
        sets = [data.name for data in run.data.sets["val"]]
        if not sets or not trainer.enable_validation:
            raise UsageError("EarlyStopWithRestart needs validation. Set data.val or data.val_split.")
        if self.monitor != "val/loss":
            check_choice(
                "EarlyStopWithRestart.monitor", self.monitor.rpartition("/")[0], [f"val/{name}" for name in sets]
            )
        if not all(run.backend.all_gather_object(run.folder.is_dir())):
            raise UsageError(f"A restart needs every node to read {run.folder}. Put the run in a shared folder.")
        if run.checkpoints.monitor is None:
            run.checkpoints.monitor, run.checkpoints.mode = self.monitor, self.mode
        self._good, self._strikes = [], 0
        self._protect(run)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._protect(run_of(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        if trainer.state.fn != "fit" or not run.scores:
            return
        check_choice("EarlyStopWithRestart.monitor", self.monitor, run.scores)
        # Scores are summed over the ranks, so all of them judge alike.
        value, best = run.scores[self.monitor] * (1 if self.mode == "min" else -1), self._best[1]
        if math.isfinite(value) and (not self._good or value <= best + abs(best) * (self.factor - 1)):
            self._good, self._strikes = [*self._good, (trainer.global_step, value)], 0
        elif not trainer.sanity_checking:
            self._strikes += 1
        self._protect(run)

    def _protect(self, run: Run) -> None:
        assert run.checkpoints is not None
        run.checkpoints.needed = {0, self._best[0], self._last_good_step}

    def between_steps(self, trainer: Trainer) -> None:
        run = run_of(trainer)
        if run.is_stuck:
            cause = f"{run.skipped_in_a_row} steps in a row were not finite"
        elif self._strikes >= self.patience:
            best = f"its best, {self._best[1] * (1 if self.mode == 'min' else -1):.4g}," if self._good else "any number"
            cause = f"{self.monitor} was worse than {best} in {count(self._strikes, 'validation')} in a row"
        else:
            return
        if len(run.restarts) < self.max_restarts:
            self._restart(trainer, run, cause)
        else:
            run.export_from = self._checkpoint(run, self._best[0])
            run.status = (
                f"stopped early at step {trainer.global_step}: {cause}. Its model is {run.export_from.path.stem}"
            )
            trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, None, None

    def _restart(self, trainer: Trainer, run: Run, cause: str) -> None:
        saved = self._checkpoint(run, self._last_good_step)
        path, step = saved.path, saved.step
        restart = {"at_step": trainer.global_step, "to_step": step, "cause": cause, "checkpoint": path.name}
        run.restarts = [*run.restarts, {**restart, "lr_factor": self.lr_factor}]
        log.info(
            f"Restart {len(run.restarts)} of {self.max_restarts}, at step {trainer.global_step}: {cause}. "
            f"Going back to {path} with the rate times {self.lr_factor:g}."
        )
        self._good, self._strikes = [good for good in self._good if good[0] <= step], 0
        run.skipped_in_a_row = 0
        self._protect(run)
        move_to(run, saved)
        # The saved step replaces the later ones, so that a resume stays on the new course.
        assert run.checkpoints is not None
        if (run.checkpoints.best_step or 0) > step:
            run.checkpoints.load_state_dict(saved.contents["callbacks"][run.checkpoints.state_key])
        run.checkpoints.save(run)
        if run.writes:
            with suppress(OSError):
                write_run(run)

    @staticmethod
    def _checkpoint(run: Run, step: int) -> Checkpoint:
        if (found := run.checkpointer.newest(step)) is None:
            raise UsageError(f"{run.folder} has no whole checkpoint from step {step} or before to go back to.")
        return found
