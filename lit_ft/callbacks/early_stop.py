"""Early stopping that rolls a diverged run back and goes on more carefully."""

import math
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft import training as record
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.saved import Saved
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.parallel import verbs_for
from lit_ft.training.recorder import Recorder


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

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        recorder = record.of(trainer)
        if recorder.checkpoints is None:
            raise UsageError("EarlyStopWithRestart goes back to checkpoints. Set trainer.enable_checkpointing=true.")
        sets = [data.name for data in trainer.datamodule.sets["val"]]
        if not sets or not trainer.enable_validation:
            raise UsageError("EarlyStopWithRestart needs validation. Set data.val or data.val_split.")
        if self.monitor != "val/loss":
            check_choice(
                "EarlyStopWithRestart.monitor", self.monitor.rpartition("/")[0], [f"val/{name}" for name in sets]
            )
        if not all(verbs_for(trainer).from_all_ranks(recorder.folder.is_dir())):
            raise UsageError(f"A restart needs every node to read {recorder.folder}. Put the run in a shared folder.")
        if recorder.checkpoints.monitor is None:
            recorder.checkpoints.monitor, recorder.checkpoints.mode = self.monitor, self.mode
        self._good, self._strikes = [], 0
        self._protect(recorder)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._protect(record.of(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recorder = record.of(trainer)
        if trainer.state.fn != "fit" or not recorder.scores:
            return
        check_choice("EarlyStopWithRestart.monitor", self.monitor, recorder.scores)
        # Scores are summed over the ranks, so all of them judge alike.
        value, best = recorder.scores[self.monitor] * (1 if self.mode == "min" else -1), self._best[1]
        if math.isfinite(value) and (not self._good or value <= best + abs(best) * (self.factor - 1)):
            self._good, self._strikes = [*self._good, (trainer.global_step, value)], 0
        elif not trainer.sanity_checking:
            self._strikes += 1
        self._protect(recorder)

    def _protect(self, recorder: Recorder) -> None:
        assert recorder.checkpoints is not None
        recorder.checkpoints.needed = {0, self._best[0], self._last_good_step}

    def between_steps(self, trainer: Trainer) -> None:
        recorder = record.of(trainer)
        if recorder.is_stuck:
            cause = f"{recorder.skipped_in_a_row} steps in a row were not finite"
        elif self._strikes >= self.patience:
            best = f"its best, {self._best[1] * (1 if self.mode == 'min' else -1):.4g}," if self._good else "any number"
            cause = f"{self.monitor} was worse than {best} in {count(self._strikes, 'validation')} in a row"
        else:
            return
        if len(recorder.restarts) < self.max_restarts:
            self._restart(trainer, recorder, cause)
        else:
            recorder.export_from = self._checkpoint(recorder, self._best[0])
            recorder.status = (
                f"stopped early at step {trainer.global_step}: {cause}. Its model is {recorder.export_from.path.stem}"
            )
            trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, None, None

    def _restart(self, trainer: Trainer, recorder: Recorder, cause: str) -> None:
        saved = self._checkpoint(recorder, self._last_good_step)
        path, step = saved.path, saved.step
        restart = {"at_step": trainer.global_step, "to_step": step, "cause": cause, "checkpoint": path.name}
        recorder.restarts = [*recorder.restarts, {**restart, "lr_factor": self.lr_factor}]
        log.info(
            f"Restart {len(recorder.restarts)} of {self.max_restarts}, at step {trainer.global_step}: {cause}. "
            f"Going back to {path} with the rate times {self.lr_factor:g}."
        )
        self._good, self._strikes = [good for good in self._good if good[0] <= step], 0
        recorder.skipped_in_a_row = 0
        self._protect(recorder)
        recorder.roll_back(saved)

    @staticmethod
    def _checkpoint(recorder: Recorder, step: int) -> Saved:
        path = recorder.module.verbs.on_rank_zero(checkpoint_file.newest_whole, recorder.folder, step)
        if path is None:
            raise UsageError(f"{recorder.folder} has no whole checkpoint from step {step} or before to go back to.")
        return Saved.open(path)
