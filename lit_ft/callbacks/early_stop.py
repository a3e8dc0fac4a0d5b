"""Early stopping that rolls a diverged run back to a checkpoint and goes on with a lower learning rate.

Such a rollback is called a restart. It happens inside the running fit, and an attempt is the training between two of
them. A strike is a validation whose score is too far from the best.
"""

import math
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.extension import Extension
from lit_ft.training.results import write_run_json
from lit_ft.training.resume import move_to
from lit_ft.training.run import Restart, Run, run_of


class _Validation(NamedTuple):
    """The monitored score at one step."""

    step: int
    cost: float
    """The score, negated in the mode `max`, so that lower is always better."""


_NO_VALIDATION = _Validation(step=0, cost=math.inf)
"""Stands in while no validation has been good, so that the run goes back to its starting weights."""


class _SavedState(TypedDict):
    """What a checkpoint holds of the callback. Its tuples are plain ones, which load without running code."""

    monitor: tuple[str, str]
    good: list[tuple[int, float]]
    strikes: int


class EarlyStopWithRestart(Extension, Callback):
    """Roll back to the last good validation after `patience` bad ones in a row, and go on more carefully.

    A bad validation is called a strike. Each restart has a lower learning rate and a new data order.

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
        self.monitor = monitor
        self.mode = mode
        self.patience = patience
        self.factor = factor
        self.lr_factor = lr_factor
        self.max_restarts = max_restarts

        self._good_validations: list[_Validation] = []
        """The validations that were not strikes, oldest first."""
        self._strikes = 0

    def state_dict(self) -> _SavedState:
        """Return the good validations and the count of strikes, with the score that they were judged on."""
        return {
            "monitor": (self.monitor, self.mode),
            "good": [(step, cost) for step, cost in self._good_validations],
            "strikes": self._strikes,
        }

    def load_state_dict(self, state_dict: _SavedState) -> None:
        """Restore the good validations and the strikes, unless they were judged on another score."""
        if state_dict["monitor"] == (self.monitor, self.mode):
            self._good_validations = [_Validation(step, cost) for step, cost in state_dict["good"]]
            self._strikes = state_dict["strikes"]

    @property
    def _sign(self) -> int:
        """The factor that turns a score into a cost, and back."""
        return 1 if self.mode == "min" else -1

    @property
    def _best(self) -> _Validation:
        return min(self._good_validations, key=lambda validation: validation.cost, default=_NO_VALIDATION)

    @property
    def _last_good(self) -> _Validation:
        return self._good_validations[-1] if self._good_validations else _NO_VALIDATION

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse a fit that could not be rolled back, and forget the validations of any earlier fit."""
        if stage != "fit":
            return
        run = run_of(trainer)
        checkpoints = checkpoints_of(run)
        if checkpoints is None:
            raise UsageError("EarlyStopWithRestart goes back to checkpoints. Set trainer.enable_checkpointing=true.")
        self._check_validation_sets(trainer, run)
        if not all(run.backend.all_gather_object(run.folder.is_dir())):
            raise UsageError(f"A restart needs every node to read {run.folder}. Put the run in a shared folder.")

        if checkpoints.monitor is None:
            checkpoints.monitor = self.monitor
            checkpoints.mode = self.mode
        self._good_validations = []
        self._strikes = 0
        self._protect_checkpoints(run)

    def _check_validation_sets(self, trainer: Trainer, run: Run) -> None:
        """Refuse a run that has no validation, or lacks the set that `monitor` names."""
        set_prefixes = [f"val/{val_set.name}" for val_set in run.data.sets["val"]]
        if not set_prefixes or not trainer.enable_validation:
            raise UsageError("EarlyStopWithRestart needs validation. Set data.val or data.val_split.")
        if self.monitor != "val/loss":
            monitored_set, _, _ = self.monitor.rpartition("/")
            check_choice("EarlyStopWithRestart.monitor", monitored_set, set_prefixes)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Protect the checkpoints of the validations that a resume has restored."""
        self._protect_checkpoints(run_of(trainer))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the validation as a good one or as a strike."""
        run = run_of(trainer)
        if trainer.state.fn != "fit" or not run.scores:
            return
        check_choice("EarlyStopWithRestart.monitor", self.monitor, run.scores)

        # Scores are summed over the ranks, so all ranks judge alike.
        cost = run.scores[self.monitor] * self._sign
        if self._is_good(cost):
            self._good_validations.append(_Validation(trainer.global_step, cost))
            self._strikes = 0
        elif not trainer.sanity_checking:
            self._strikes += 1
        self._protect_checkpoints(run)

    def _is_good(self, cost: float) -> bool:
        """Return whether a cost is finite, and within `factor` of the best so far."""
        if not math.isfinite(cost):
            return False
        if not self._good_validations:
            return True
        best_cost = self._best.cost
        return cost <= best_cost + abs(best_cost) * (self.factor - 1)

    def _protect_checkpoints(self, run: Run) -> None:
        """Keep the checkpoints of step 0 and of the best and the last good validation from being deleted."""
        checkpoints = checkpoints_of(run)
        assert checkpoints is not None
        checkpoints.needed = {0, self._best.step, self._last_good.step}

    def between_steps(self, trainer: Trainer) -> None:
        """Restart a run that has diverged, or stop it if the restarts are used up.

        lit-ft's training loop calls this hook between two optimizer steps.
        """
        run = run_of(trainer)
        cause = self._describe_divergence(run)
        if cause is None:
            return
        if len(run.restarts) < self.max_restarts:
            self._restart(trainer, run, cause)
        else:
            self._stop(trainer, run, cause)

    def _describe_divergence(self, run: Run) -> str | None:
        """Return why the present attempt must end, or None if it may go on."""
        if run.is_stuck:
            return f"{run.skipped_in_a_row} steps in a row were not finite"
        if self._strikes >= self.patience:
            best = f"its best, {self._best.cost * self._sign:.4g}," if self._good_validations else "any number"
            return f"{self.monitor} was worse than {best} in {format_count(self._strikes, 'validation')} in a row"
        return None

    def _stop(self, trainer: Trainer, run: Run, cause: str) -> None:
        """End the fit, and have it export the best checkpoint in place of its last weights."""
        run.export_from = _open_checkpoint(run, self._best.step)
        run.status = f"stopped early at step {trainer.global_step}: {cause}. Its model is {run.export_from.path.stem}"

        trainer.should_stop = True
        # Lightning would train on until these minimums are reached.
        trainer.fit_loop.min_epochs = None
        trainer.fit_loop.epoch_loop.min_steps = None

    def _restart(self, trainer: Trainer, run: Run, cause: str) -> None:
        """Record a restart, and roll the run back to the checkpoint of the last good validation."""
        checkpoint = _open_checkpoint(run, self._last_good.step)
        restart: Restart = {
            "at_step": trainer.global_step,
            "to_step": checkpoint.step,
            "cause": cause,
            "checkpoint": checkpoint.path.name,
            "lr_factor": self.lr_factor,
        }
        run.restarts = [*run.restarts, restart]
        log.info(
            f"Restart {len(run.restarts)} of {self.max_restarts}, at step {trainer.global_step}: {cause}. "
            f"Going back to {checkpoint.path} with the learning rate times {self.lr_factor:g}."
        )

        self._good_validations = [good for good in self._good_validations if good.step <= checkpoint.step]
        self._strikes = 0
        run.skipped_in_a_row = 0
        self._protect_checkpoints(run)

        move_to(run, checkpoint)  # it takes the learning rate and the data order from `run.restarts`
        _save_rolled_back_run(run, checkpoint)


def _open_checkpoint(run: Run, step: int) -> Checkpoint:
    """Open the run's newest undamaged checkpoint at or before `step`."""
    checkpoint = run.checkpointer.open_newest(step)
    if checkpoint is None:
        raise UsageError(f"{run.folder} has no whole checkpoint from step {step} or before to go back to.")
    return checkpoint


def _save_rolled_back_run(run: Run, checkpoint: Checkpoint) -> None:
    """Save a run that has just gone back to `checkpoint`.

    This checkpoint replaces those of later steps, so that a resume goes on from here and not from the diverged weights.
    """
    checkpoints = checkpoints_of(run)
    assert checkpoints is not None
    best_step_is_abandoned = (checkpoints.best_step or 0) > checkpoint.step
    if best_step_is_abandoned:
        checkpoints.load_state_dict(checkpoint.contents["callbacks"][checkpoints.state_key])
    checkpoints.save(run)

    if run.writes:
        with suppress(OSError):
            write_run_json(run)
