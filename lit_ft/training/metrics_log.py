"""Writing each step's metrics and each evaluation's scores to `metrics.csv` and to the trainer's loggers."""

import math

from lightning.pytorch import Trainer

from lit_ft._compat.lightning.trainer import logged_now
from lit_ft.common.console import log
from lit_ft.reporting.history import History
from lit_ft.training.record import stages_of_export
from lit_ft.training.run import Run, RunCallback
from lit_ft.training.score_files import write_row_scores


class MetricsLog(RunCallback):
    """Keeps the run's history, which has a row of metrics for each optimizer step.

    What a user's subclass or callback passes to `self.log` is copied into the history too.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._user_step_metrics: set[str] = set()
        """The names that the user logs at each step or validation, and not as an epoch's mean."""
        self._has_epoch_ended = False
        self._has_write_failed = False

    def on_fit_start(self, *_: object) -> None:
        """Start the history with any scores that the folder has from before the fit, and a row for step 0.

        Such scores come from an earlier `validate` or `test`, whose rows have no `epoch`.
        """
        run = self.run
        if run.history.records:  # a resumed run has its checkpoint's history
            return
        stored_rows = History.from_run_folder(run.folder).records if run.writes else []
        earlier_scores = [row for row in stored_rows if "epoch" not in row]
        run.history.records = [*earlier_scores, {"step": 0, "epoch": 0}]

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        """Finish the optimizer step if this was its last micro-batch, and record its metrics."""
        run = self.run
        if not run.loop.is_last_micro_batch:
            return
        metrics = {f"train/{name}": value for name, value in run.module.objective.step_metrics().items()}
        metrics |= run.module.step.finish()
        was_skipped = not math.isfinite(metrics["train/grad_norm"])
        run.skipped_in_a_row = run.skipped_in_a_row + 1 if was_skipped else 0
        metrics |= {"train/skipped": int(was_skipped), "restarts": len(run.restarts)}

        run.history.records.append({"step": trainer.global_step, "epoch": trainer.current_epoch, **metrics})
        self._log({"step": trainer.global_step, **metrics})
        self._copy_user_step_metrics()

    def on_train_epoch_end(self, *_: object) -> None:
        """Note that an epoch has ended. Lightning computes the epoch's mean metrics only after this hook."""
        self._has_epoch_ended = True

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        """Copy the means that the user logged for the epoch before into the history's row of its last step."""
        if not self._has_epoch_ended:
            return
        self._has_epoch_ended = False
        recorded = self.run.recorded_names | self._user_step_metrics
        means = {name: float(value) for name, value in trainer.callback_metrics.items() if name not in recorded}
        self.run.history.records[-1].update(means)

    on_train_end = on_train_epoch_start

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        """Compute the scores of a validation or test over all ranks, and record them."""
        run = self.run
        scores = run.module.evaluation.results("test" if trainer.testing else "val", run.backend)
        run.scores = scores
        if not run.is_fit:
            self._log(scores)
        elif not trainer.sanity_checking:
            run.history.records[-1].update(scores)
            self._log({**scores, "step": trainer.global_step})
        elif trainer.num_sanity_val_steps == math.inf:  # the starting model's scores, which Lightning would not log
            run.history.records[-1].update(scores)
            for logger in trainer.loggers:
                logger.log_metrics(scores, step=0)
        else:
            run.scores = {}  # a sanity check of a few batches can't be compared with later scores

    on_test_epoch_end = on_validation_epoch_end

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        """Record what the user logged in a fit's validation. Outside a fit, append the scores to `metrics.csv`."""
        run = self.run
        if run.is_fit and not trainer.sanity_checking:
            self._copy_user_step_metrics()
        if not (run.writes and run.scores):
            return

        step = trainer.global_step
        if not run.is_fit:
            history = History.from_run_folder(run.folder)
            step = int(_scored_step(run, history))
            history.records.append({"step": step, **run.scores})
            history.write(run.folder / "metrics.csv")
        write_row_scores(run, "test" if trainer.testing else "val", step)

    on_test_end = on_validation_end

    def between_steps(self, *_: object) -> None:
        """Bring `metrics.csv` up to date. If that fails, training goes on, with one warning until it works again."""
        run = self.run
        try:
            if run.writes and run.status:
                run.history.write(run.folder / "metrics.csv")
            self._has_write_failed = False
        except OSError as error:
            if not self._has_write_failed:
                cause = error.strerror or "no room"
                log.warning(f"Could not write metrics.csv: {cause}. The rows are kept for the next try.")
            self._has_write_failed = True

    on_exception = between_steps

    def _log(self, metrics: dict[str, float]) -> None:
        """Pass our own metrics to Lightning, for its loggers and for callbacks that monitor one."""
        self.run.recorded_names.update(metrics)
        if not self.run.trainer.barebones:
            self.run.module.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1)

    def _copy_user_step_metrics(self) -> None:
        """Copy what a subclass or a callback has just passed to `self.log` into the history's last row."""
        logged = logged_now(self.run.trainer)
        user_metrics = {name: float(value) for name, value in logged.items() if name not in self.run.recorded_names}
        self.run.history.records[-1].update(user_metrics)
        self._user_step_metrics.update(user_metrics)


def _scored_step(run: Run, history: History) -> float:
    """Return the step of the folder's fit whose weights a validation or test has scored, or 0 if it has no fit.

    It is the last step if the weights don't say, as they do when they are from a checkpoint or an export.
    """
    if not history.fit_records:
        return 0
    stages = run.module.lineage.stages or stages_of_export(run.module.spec.source.name)
    if stages and stages[-1]["objective"] is not None:
        return stages[-1]["steps"]
    return history.fit_records[-1]["step"]
