"""What happens between optimizer steps: checkpoints, signals, and the callbacks' `between_steps` hooks."""

from typing import NamedTuple, NoReturn

from lightning.pytorch import LightningModule, Trainer

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.hardware import precisions_without_fp16
from lit_ft.objectives.step_context import StopBetweenSteps
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.extension import ActsBetweenSteps
from lit_ft.training.run import Run, RunCallback, callbacks_of
from lit_ft.training.signals import Signals, signal_name


class _Interruption(NamedTuple):
    """What the ranks have agreed to do before they go on: stop for a signal, save a checkpoint, or neither."""

    signal: int
    """The number of a signal that some rank has received, or 0."""
    is_checkpoint_due: bool
    is_data_broken: bool
    """Whether some rank can't read the rows of the next step, as may happen with streaming data."""


class StepControl(RunCallback):
    """Ends each optimizer step, and stops the run cleanly on a signal.

    It goes after the user's callbacks, which may change the gradients or the trainer's settings. Because this is a
    callback, a subclass of the module may override any of Lightning's hooks without harm.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._signals = Signals(run.trainer)

    def on_validation_start(self, *_: object) -> None:
        """Take over the signal handlers."""
        self._signals.listen()

    on_test_start = on_predict_start = on_validation_start

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        """Stop on a signal, unless this evaluation is part of a fit, which must first save."""
        if not self.run.is_fit and (signal := self._agree_on_interruption().signal):
            log.info(f"Stopped by {signal_name(signal)}. Earlier scores and predictions are untouched.")
            self._signals.exit(signal)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_start(self, *_: object) -> None:
        """Take over the signal handlers, and treat the start as the end of a step.

        That saves any checkpoint of step 0. After a resume, it repeats the hooks that followed the restored checkpoint.
        """
        self._signals.listen()
        self._micro_batches = self.run.trainer.accumulate_grad_batches
        self.after_step()

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        """Refuse a change of gradient accumulation, and round a fractional validation interval to whole steps."""
        if trainer.accumulate_grad_batches != self._micro_batches:
            raise UsageError("Steps are planned ahead, so trainer.accumulate_grad_batches can't change during a run.")
        interval = getattr(trainer, "val_check_interval", None)
        if isinstance(interval, float):  # so that the same steps are validated, whatever the accumulation
            steps_between_validations = max(1, int(self.run.loop.steps_per_epoch * interval))
            trainer.val_check_batch = steps_between_validations * self._micro_batches

    def on_before_optimizer_step(self, *_: object) -> None:
        """Have the gradient measured, once the user's callbacks can no longer change it."""
        self.run.module.step.before_update()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Save a fit that an error has stopped between two steps, so that no step is lost."""
        run, checkpoints = self.run, checkpoints_of(self.run)
        has_begun_training = run.is_fit and bool(run.status)
        if not (isinstance(exception, StopBetweenSteps) and has_begun_training and checkpoints and run.keeps_files):
            return

        checkpoints.save_last(run)
        if saved_steps := run.checkpointer.steps():
            exception.args = (f"{exception} Once that is mended, ckpt_path=last resumes after step {saved_steps[-1]}.",)

    def after_step(self) -> None:
        """Save if a checkpoint is due, stop on a signal, and call each callback's `between_steps`.

        The save comes first, so a run that is killed and resumed calls those hooks again in the same state.
        """
        run, trainer = self.run, self.run.trainer
        scores = run.scores
        run.scores = {}
        signal, is_checkpoint_due, is_data_broken = self._agree_on_interruption()
        checkpoints = checkpoints_of(run)
        if checkpoints is not None and run.keeps_files:
            checkpoints.after_step(run, scores, urgent=bool(signal) or is_checkpoint_due or is_data_broken)
            if is_data_broken:
                checkpoints.wait_for_save(run)  # once a rank has raised the error, the others can't finish a save
                self._advise_on_broken_data()
        if signal:
            self._stop_fit(signal)

        for callback in callbacks_of(trainer):
            if isinstance(callback, ActsBetweenSteps):
                callback.between_steps(trainer)
        if run.is_stuck and not trainer.should_stop:
            fp16_advice = f" If fp16 overflows, use trainer.precision {precisions_without_fp16()}."
            raise UsageError(
                f"The loss or gradient was not finite in {run.skipped_in_a_row} steps in a row, up to step "
                f"{trainer.global_step}. None of them reached the weights. Lower model.optim.lr, or add the "
                "EarlyStopWithRestart callback, which rolls back and lowers it."
                + (fp16_advice if trainer.precision == "16-mixed" else "")
            )

    def _agree_on_interruption(self) -> _Interruption:
        """Return a signal that any rank has received, and whether any has a checkpoint due or meets broken data.

        All ranks call this together.
        """
        trainer = self.run.trainer
        checkpoints = checkpoints_of(self.run)
        is_due_here = self.run.is_fit and checkpoints is not None and checkpoints.is_overdue
        has_next_step = self.run.is_fit and not self.run.loop.is_last_step
        is_broken_here = has_next_step and not trainer.train_dataloader.can_read(trainer.global_step)

        of_ranks = self.run.backend.all_gather_object((self._signals.received, is_due_here, is_broken_here))
        signals, is_due, is_broken = zip(*of_ranks, strict=True)
        return _Interruption(max(signals), any(is_due), any(is_broken))

    def _advise_on_broken_data(self) -> None:
        """Say how to go on after the error that the next step's rows will raise."""
        if saved_steps := self.run.checkpointer.steps():
            log.warning(
                f"The next step's rows can't be used. Once that is mended, ckpt_path=last resumes after step "
                f"{saved_steps[-1]}. Fix a bad row in its place, since removing it would change the order of others."
            )

    def _stop_fit(self, signal: int) -> NoReturn:
        """Say where the fit has stopped and how to resume it, and exit."""
        run = self.run
        run.status = f"stopped by {signal_name(signal)} after step {run.trainer.global_step}"
        saved_steps = run.checkpointer.steps() if checkpoints_of(run) and run.keeps_files else []
        advice = f"ckpt_path=last resumes it after step {saved_steps[-1]}." if saved_steps else "It has no checkpoint."
        log.info(f"Run {run.status}. {advice}")
        self._signals.exit(signal)
