"""Each step's metrics and each evaluation's scores, to `metrics.csv` and the trainer's loggers."""

import math

from lightning.pytorch import Trainer

from lit_ft._compat.lightning.trainer import logged_now
from lit_ft.common.console import log
from lit_ft.reporting.history import History
from lit_ft.training.run import Run, RunCallback


class MetricsLog(RunCallback):
    _write_failed = _epoch_ended = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ours, self._by_step = {"step", "epoch", "val/drift"}, set[str]()

    def _add_logged(self) -> None:
        """What a subclass or a callback has passed to `self.log`."""
        logged = {name: value for name, value in logged_now(self.run.trainer).items() if name not in self._ours}
        self.run.history.rows[-1].update({name: float(value) for name, value in logged.items()})
        self._by_step.update(logged)

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        """Lightning has now worked out the last epoch's means."""
        known = self._ours | self._by_step
        if self._epoch_ended:
            self.run.history.rows[-1].update(
                {n: float(v) for n, v in trainer.callback_metrics.items() if n not in known}
            )
        self._epoch_ended = False

    on_train_end = on_train_epoch_start

    def on_train_epoch_end(self, *_: object) -> None:
        self._epoch_ended = True

    def on_fit_start(self, *_: object) -> None:
        if not self.run.history.rows:  # a resumed run has its checkpoint's
            baseline = History.of_run(self.run.folder).rows if self.run.writes else []
            self.run.history.rows = [*(row for row in baseline if "epoch" not in row), {"step": 0, "epoch": 0}]

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        run = self.run
        if not run.loop.is_last_micro_batch:
            return
        metrics = run.module.step.finish()
        skipped = not math.isfinite(metrics["train/grad_norm"])
        run.skipped_in_a_row = run.skipped_in_a_row + 1 if skipped else 0
        marks = {"train/skipped": int(skipped), "restarts": len(run.restarts)}
        run.history.rows.append({"step": trainer.global_step, "epoch": trainer.current_epoch, **metrics, **marks})
        self._log({"step": trainer.global_step, **metrics, **marks})
        self._add_logged()

    def on_validation_epoch_end(self, trainer: Trainer, *_: object) -> None:
        run = self.run
        scores = run.scores = run.module.evaluation.results("test" if trainer.testing else "val", run.backend)
        if not run.is_fit:
            self._log(scores)
        elif not trainer.sanity_checking:
            run.history.rows[-1].update(scores)
            self._log({**scores, "step": trainer.global_step})
        elif trainer.num_sanity_val_steps == math.inf:
            run.history.rows[-1].update(scores)
            for logger in trainer.loggers:
                logger.log_metrics(scores, step=0)
        else:
            run.scores = {}  # of a few batches only

    on_test_epoch_end = on_validation_epoch_end

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if self.run.is_fit and not trainer.sanity_checking:
            self._add_logged()
        if self.run.writes and not self.run.is_fit:
            history = History.of_run(self.run.folder)
            history.rows.append({"step": history.rows[-1]["step"] if history.rows else 0, **self.run.scores})
            history.write(self.run.folder / "metrics.csv")

    on_test_end = on_validation_end

    def _log(self, metrics: dict[str, float]) -> None:
        self._ours.update(metrics)
        if not self.run.trainer.barebones:
            self.run.module.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1)

    def between_steps(self, *_: object) -> None:
        try:
            if self.run.writes and self.run.status:
                self.run.history.write(self.run.folder / "metrics.csv")
            self._write_failed = False
        except OSError as error:
            if not self._write_failed:
                log.warning(
                    f"Could not write metrics.csv: {error.strerror or 'no room'}. The rows are kept for the next try."
                )
            self._write_failed = True

    on_exception = between_steps
