"""The callback that follows a run from its folder to its report, and keeps the run's own state."""

import errno
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.callback import Checkpoints
from lit_ft.checkpoints.saved import Saved, run_identity
from lit_ft.common.batch import run_seed
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic, write_text
from lit_ft.parallel import verbs_for
from lit_ft.parallel.failure import FailureWatch
from lit_ft.reporting import folder, report, summary
from lit_ft.reporting.history import History
from lit_ft.training.loop import check_epoch, connector_of, loop_of
from lit_ft.training.samples import sample_predictions
from lit_ft.training.signals import Sigterm


class Recorder(Callback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer: Any = trainer
        self.config: str | None = None
        """The text of `config.yaml`, if the CLI has one."""
        self.history = History()
        self.restarts: list[dict[str, Any]] = []
        self.scores: dict[str, float] = {}
        """Of the validation or test that has just ended."""
        self.skipped_in_a_row = 0
        self.status = ""
        self.export_from: Saved | None = None
        """A checkpoint whose weights are to be exported in place of the last ones."""
        self._start: Saved | None = None
        self._samples: list[dict[str, Any]] = []
        self._watch: FailureWatch | None = None
        self._sigterm = Sigterm()
        self._made_folder = self._write_failed = False

    @property
    def folder(self) -> Path:
        return Path(self.trainer.default_root_dir)

    @property
    def module(self) -> Any:
        return self.trainer.lightning_module

    @property
    def checkpoints(self) -> Checkpoints | None:
        return next((c for c in self.trainer.callbacks if isinstance(c, Checkpoints)), None)

    @property
    def is_stuck(self) -> bool:
        """Whether too many steps in a row were not finite. An fp16 loss scale skips some while it finds its level."""
        return self.skipped_in_a_row >= (30 if self.trainer.precision == "16-mixed" else 10)

    @property
    def keeps_files(self) -> bool:
        return not (self.trainer.barebones or self.trainer.fast_dev_run)

    @property
    def _writes(self) -> bool:
        return self.keeps_files and self.trainer.is_global_zero

    # Before the weights load

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watch = FailureWatch()
        self._watch.start()
        if not hasattr(self.trainer.datamodule, "identity"):
            raise UsageError("Batches must be planned, which a plain DataLoader's are not. Pass a FineTuneData.")
        if stage == "fit":
            check_epoch(trainer, len(self.trainer.datamodule.train_dataloader()))
            self.history, self.restarts, self.skipped_in_a_row, self.export_from = History(), [], 0, None
            self._sigterm, self._samples = Sigterm(), []
        requested, self._made_folder = connector_of(trainer).requested, folder.is_unnamed(trainer) and self._writes
        place, path = verbs_for(trainer).on_rank_zero(folder.choose, trainer, requested, self.keeps_files)
        self.trainer._default_root_dir, self.scores = str(place), {}
        self._start = None if path is None else Saved.open(path)
        if self._start is not None:
            self._start.check_model(pl_module)
            if stage == "fit":
                self._start.check_run(trainer)

    def describe(self, module: Any) -> dict[str, Any]:
        """Our part of a checkpoint."""
        data, fitting = self.trainer.datamodule, self.trainer.state.fn == "fit"
        return {
            "version": checkpoint_file.VERSION,
            "class": folder.our_class(module),
            "seed": run_seed(),
            "model": module.identity(),
            "run": run_identity(self.trainer) if fitting else {},
            "chat_template": getattr(data, "chat_template", None),
            "history": self.history.text(),
            "restarts": self.restarts,
            "skipped_in_a_row": self.skipped_in_a_row,
            "best_step": getattr(self.checkpoints, "best_step", None),
        }

    # The start

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._start is None:
            baseline = History.of_run(self.folder).rows if self._writes else []
            self.history.rows = [*(row for row in baseline if "epoch" not in row), {"step": 0, "epoch": 0}]
            return
        self._start.check_run(trainer)  # again, now that callbacks have added their data
        if self.checkpoints is not None and self.keeps_files:
            self.checkpoints.prepare_resume(trainer, self._start.path, self._start.step)
        stored = self._start.ours
        self.history, self.restarts = History(stored["history"]), stored["restarts"]
        self.skipped_in_a_row = stored["skipped_in_a_row"]
        connector_of(trainer).restore_others(self._start.contents)
        trainer.num_sanity_val_steps = 0

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sigterm.listen()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._sigterm.listen()
        start, self._start, self.status = self._start, None, "running"
        if start is not None:
            self._move_to(start)
            connector_of(trainer)._ckpt_path = start.path
            log.info(f"Resuming from {start.path}, after step {start.step}.")
        if self._writes:
            config = self.config or folder.config_from_python(trainer, run_seed(), self.module.verbs.config_name)
            write_text(self.folder / "config.yaml", config)
            self._write_run()

    def _restore_weights(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._start is not None and trainer.state.fn != "fit":
            self._start.load_weights(pl_module)
            self._start = None

    on_validation_start = on_test_start = on_predict_start = _restore_weights

    def _move_to(self, saved: Saved) -> None:
        saved.move_run_here(self.trainer, self.restarts)
        if self.checkpoints is not None:
            self.checkpoints.moved_to(saved.step)

    def roll_back(self, saved: Saved) -> None:
        """Go back for good: the saved step replaces the later ones, so that a resume stays on the new course."""
        assert self.checkpoints is not None
        self._move_to(saved)
        if (self.checkpoints.best_step or 0) > saved.step:
            self.checkpoints.load_state_dict(saved.contents["callbacks"][self.checkpoints.state_key])
        self.checkpoints.save(self.trainer)
        if self._writes:
            with suppress(OSError):
                self._write_run()

    # Each step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not loop_of(trainer).is_between_steps:
            return
        metrics = self.module.step.figures()
        skipped = not math.isfinite(metrics["train/grad_norm"])
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        marks = {"train/skipped": int(skipped), "restarts": len(self.restarts)}
        row = {"step": self.trainer.global_step, "epoch": self.trainer.current_epoch, **metrics, **marks}
        self.history.rows.append(row)
        self._log({name: value for name, value in row.items() if name != "epoch"})

    def add_scores(self, scores: dict[str, float]) -> None:
        trainer, self.scores = self.trainer, scores
        if trainer.state.fn != "fit":
            self._log(scores)
        elif not trainer.sanity_checking:
            self.history.rows[-1].update(scores)
            self._log({**scores, "step": trainer.global_step})
        elif trainer.num_sanity_val_steps == math.inf:
            self.history.rows[-1].update(scores)
            for logger in trainer.loggers:
                logger.log_metrics(scores, step=0)
        else:
            self.scores = {}  # of a few batches only

    def _log(self, metrics: dict[str, float]) -> None:
        if not self.trainer.barebones:
            self.module.log_dict({name: float(value) for name, value in metrics.items()}, batch_size=1)

    def between_steps(self) -> None:
        """Also runs before the first step. What a watcher does here is done again after a kill, from the same state."""
        trainer, checkpoints = self.trainer, self.checkpoints
        scores, self.scores = self.scores, {}
        watchers = [
            callback for callback in trainer.callbacks if hasattr(callback, "between_steps") and callback is not self
        ]
        self._write_history()
        flags = torch.tensor(
            [self._sigterm.received, bool(checkpoints and checkpoints.is_overdue)], dtype=torch.float32
        )
        signalled, overdue = self.module.verbs.sum(flags).bool().tolist()
        if checkpoints is not None and self.keeps_files:
            checkpoints.after_step(trainer, scores, urgent=signalled or overdue)
        if signalled:
            self.status = f"stopped by SIGTERM after step {trainer.global_step}"
            log.info(f"Run {self.status}." + (" ckpt_path=last resumes it." if checkpoints else ""))
            self._sigterm.exit(trainer)
        for watcher in watchers:
            watcher.between_steps(trainer)
        if self.is_stuck and not trainer.should_stop:
            raise UsageError(
                f"The loss or gradient was not finite in {self.skipped_in_a_row} steps in a row, up to step "
                f"{trainer.global_step}. None of them reached the weights. Lower model.optim.lr, or add the "
                "EarlyStopWithRestart callback, which rolls back and lowers it."
            )

    def _write_history(self) -> None:
        if self._writes:
            try:
                self.history.write(self.folder / "metrics.csv")
                self._write_failed = False
            except OSError as error:
                if not self._write_failed:
                    log.warning(f"Could not write metrics.csv: {error.strerror}. The rows are kept for the next try.")
                self._write_failed = True

    # The end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.checkpoints is not None and self.keeps_files:
            self.checkpoints.save_if_new(trainer)
        if self.export_from is not None:
            self.export_from.load_weights(pl_module)
        if self.status == "running":
            self.status = f"finished after {count(trainer.global_step, 'step')}"
        if self.keeps_files:
            write = self.module.model_writer(self.trainer.datamodule.chat_template)
            self.module.verbs.on_rank_zero(self._export, write)
            self._samples = sample_predictions(trainer)

    def _export(self, write: Any) -> None:
        try:
            with atomic(self.folder / "model") as draft:
                write(draft)
        except Exception as error:
            # safetensors has its own type for a full disk
            if not isinstance(error, OSError) and os.strerror(errno.ENOSPC) not in str(error):
                raise
            raise UsageError(
                f"Could not write {self.folder / 'model'}: {first_line(error)}. Make room, then use ckpt_path=last."
            ) from None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._writes:
            self._write_run()
            report.write_report(self.folder)
            log.info(summary.of_fit(self.folder))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage in ("validate", "test") and self._writes:
            history = History.of_run(self.folder)
            history.rows.append({"step": history.rows[-1]["step"] if history.rows else 0, **self.scores})
            history.write(self.folder / "metrics.csv")
        if stage != "fit" and self._writes and (self.folder / "run.json").exists():
            report.write_report(self.folder)
        trainer.strategy.barrier()  # the next call may read what rank 0 has just written
        if self._watch is not None:
            self._watch.stop()
            self._watch = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        (self._watch or FailureWatch()).report(exception)  # the data module's `setup` runs before ours
        with suppress(OSError):
            if self.status.startswith(("running", "stopped by")) and self._writes:
                self.status = self.status.replace("running", f"failed: {first_line(exception)}")
                self._write_run()
                report.write_report(self.folder)
            elif self._made_folder and not folder.is_unnamed(trainer):
                self.folder.rmdir()  # only if nothing was written
        self._watch, self.status = None, ""

    def _write_run(self) -> None:
        sets = self.trainer.datamodule.sets
        data = [
            {
                "stage": stage,
                "name": one.name,
                "rows": one.row_count,
                "notes": [dict(zip(("action", "place", "cause"), note, strict=True)) for note in one.summary.notes],
            }
            for stage in ("train", "replay", "val")
            for one in sets.get(stage, [])
        ]
        run = {"status": self.status, "exported_step": self.export_from and self.export_from.step}
        folder.write_run(self.folder, {**run, "restarts": self.restarts, "data": data, "samples": self._samples})
