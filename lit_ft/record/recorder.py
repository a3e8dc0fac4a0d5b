"""The callback that keeps a run's folder, and that puts a run back at one of its checkpoints."""

import math
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft.batch import run_seed
from lit_ft.console import count, log
from lit_ft.errors import UsageError, first_line
from lit_ft.files import atomic, write_text
from lit_ft.record import checkpoint_file, folder, summary
from lit_ft.record.checkpoints import Checkpoints
from lit_ft.record.history import History
from lit_ft.record.loop import check_epoch, connector_of, loop_of
from lit_ft.strategies import verbs_for
from lit_ft.strategies.failure import FailureWatch

MAX_SKIPPED_IN_A_ROW = 10
_START_ANEW = "To start a new run from its weights, give its export as model.pretrained."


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
        self.export_from: Path | None = None
        """A checkpoint whose weights are to be exported in place of the last ones."""
        self._resumed: tuple[Path, dict[str, Any]] | None = None
        self._made: Path | None = None
        self._watch: FailureWatch | None = None
        self._signalled = self._write_failed = False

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
    def _keeps_files(self) -> bool:
        return not (self.trainer.barebones or self.trainer.fast_dev_run)

    # Before the weights load

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._watch = FailureWatch()
        self._watch.start()
        if stage == "fit" and not hasattr(self.trainer.datamodule, "identity"):
            raise UsageError("The loss needs planned steps, which a plain DataLoader lacks. Pass a FineTuneData.")
        if stage == "fit":
            check_epoch(trainer, len(self.trainer.datamodule.train_dataloader()))
        place, path = self.on_rank_zero(self._find_place, stage == "fit")
        trainer._default_root_dir, self._resumed, self.scores = str(place), None, {}
        if stage == "fit":
            self.history, self.restarts, self.skipped_in_a_row, self.export_from = History(), [], 0, None
        if path is not None:
            self._resumed = path, checkpoint_file.read(path)
            stored = self._resumed[1][checkpoint_file.KEY]
            checkpoint_file.check_same(
                path, stored["model"], self.module.identity(), "Use the model options that made it."
            )
            if stage == "fit":
                checkpoint_file.check_same(path, stored["run"], self._identity(), _START_ANEW)
                if "optimizer_states" not in self._resumed[1]:
                    raise UsageError(f"{path} holds weights only, so it can't be resumed. {_START_ANEW}")

    def _find_place(self, fitting: bool) -> tuple[Path, Path | None]:
        requested, place = connector_of(self.trainer).requested, self.folder
        if "://" in self.trainer.default_root_dir:
            raise UsageError("trainer.default_root_dir must be a local or mounted folder, where files can be renamed.")
        if folder.is_unnamed(self.trainer) and requested in ("last", "best"):
            raise UsageError(f"ckpt_path={requested} needs the run's folder. Set trainer.default_root_dir.")
        path = None if requested is None else checkpoint_file.locate(requested, place)
        if folder.is_unnamed(self.trainer) and self._keeps_files:
            place = self._made = folder.new_folder()
        if requested == "last" and path is None:
            if not fitting:
                raise UsageError(f"{place} has no checkpoint.")
            if checkpoint_file.saved_steps(place) or (place / "model").exists():
                raise UsageError(
                    f"{place} holds a run, but no whole checkpoint. Choose a new trainer.default_root_dir."
                )
        continues = requested == "last" or (path is not None and place.resolve() in path.resolve().parents)
        if self._keeps_files:
            if fitting and not continues and folder.holds_a_run(place):
                raise UsageError(
                    f"{place} already holds a run. Resume it with ckpt_path=last, or set another trainer.default_root_dir."
                )
            folder.check_writable(place)
        return place, path

    def on_rank_zero(self, action: Any, *arguments: Any) -> Any:
        """Do something with the folder on rank 0, and give every rank its result or its error."""
        result = None
        if self.trainer.is_global_zero:
            try:
                result = action(*arguments)
            except UsageError as error:
                result = error
        result = verbs_for(self.trainer).from_rank_zero(result)
        if isinstance(result, UsageError):
            raise result
        return result

    def _identity(self) -> dict[str, Any]:
        trainer, data = self.trainer, self.trainer.datamodule
        step_size = data.batch_size * trainer.accumulate_grad_batches * trainer.world_size
        limit = trainer.limit_train_batches
        return {
            **data.identity(),
            "the global batch size (data.batch_size × accumulation × ranks)": step_size,
            "trainer.limit_train_batches, in steps": limit // trainer.accumulate_grad_batches
            if type(limit) is int
            else limit,
            "model.optim.name": self.module.optim.name,
        }

    def describe(self, module: Any) -> dict[str, Any]:
        """Our part of a checkpoint."""
        data, fitting = self.trainer.datamodule, self.trainer.state.fn == "fit"
        return {
            "version": checkpoint_file.VERSION,
            "class": folder.class_path(module),
            "seed": run_seed(),
            "model": module.identity(),
            "run": self._identity() if fitting else {},
            "chat_template": getattr(data, "chat_template", None),
            "history": self.history.text(),
            "restarts": self.restarts,
            "skipped_in_a_row": self.skipped_in_a_row,
            "best_step": getattr(self.checkpoints, "best_step", None),
        }

    # The start

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed is None:
            self.history.rows.append({"step": 0, "epoch": 0})
            return
        stored = self._resumed[1][checkpoint_file.KEY]
        self.history, self.restarts = History(stored["history"]), stored["restarts"]
        self.skipped_in_a_row = stored["skipped_in_a_row"]
        connector_of(trainer).restore_others(self._resumed[1])
        trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed is not None:
            (path, checkpoint), self._resumed = self._resumed, None
            self.move_to(path, checkpoint)
            connector_of(trainer)._ckpt_path = path
            log.info(f"Resuming from {path}, after step {trainer.global_step}.")
        self._signalled = False
        if threading.current_thread() is threading.main_thread():  # Lightning restores the old handler at the end
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        self.status = "running"
        if self._keeps_files and trainer.is_global_zero:
            config = self.config or folder.config_from_python(trainer, run_seed(), self.module.verbs.name)
            write_text(self.folder / "config.yaml", config)
            self.write_run()

    def _restore_weights(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resumed is not None and trainer.state.fn != "fit":
            (path, checkpoint), self._resumed = self._resumed, None
            self.module.load_weights(checkpoint["state_dict"], path)

    on_validation_start = on_test_start = on_predict_start = _restore_weights

    def move_to(self, path: Path, checkpoint: dict[str, Any]) -> None:
        """Put the weights, the optimizer, the schedule and the data where they were at a checkpoint."""
        module, step = self.module, checkpoint["global_step"]
        module.load_weights(checkpoint["state_dict"], path)
        module.verbs.load_optimizer_state(
            self.trainer.optimizers[0], module.trainable(), checkpoint["optimizer_states"][0]
        )
        loop = loop_of(self.trainer)
        loop.seek(step, [divmod(restart["to_step"], loop.steps_per_epoch) for restart in self.restarts])
        scale = math.prod(restart["lr_factor"] for restart in self.restarts)
        self.trainer.lr_scheduler_configs[0].scheduler.seek(step, scale)
        if self.checkpoints is not None:
            self.checkpoints.moved_to(step)

    def roll_back(self, path: Path, checkpoint: dict[str, Any]) -> None:
        """Go back for good: the saved step replaces the later ones, so that a resume stays on the new course."""
        assert self.checkpoints is not None
        self.move_to(path, checkpoint)
        if (self.checkpoints.best_step or 0) > checkpoint["global_step"]:
            self.checkpoints.load_state_dict(checkpoint["callbacks"][self.checkpoints.state_key])
        self.checkpoints.save(self.trainer)
        if self.trainer.is_global_zero:
            with suppress(OSError):
                self.write_run()

    # Each step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not loop_of(trainer).is_between_steps:
            return
        metrics = self.module.step_metrics()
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
        flags = torch.tensor([self._signalled, checkpoints is not None and checkpoints.is_overdue], dtype=torch.float32)
        signalled, overdue = self.module.verbs.sum(flags).bool().tolist()
        if checkpoints is not None and self._keeps_files:
            checkpoints.after_step(trainer, scores, urgent=signalled or overdue)
        if signalled:
            self._exit_on_signal()
        for watcher in watchers:
            watcher.between_steps(trainer)
        if (
            self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW
            and not trainer.should_stop
            and trainer.precision != "16-mixed"
        ):
            raise UsageError(
                f"The loss or gradient was not finite in {self.skipped_in_a_row} steps in a row, up to step "
                f"{trainer.global_step}. None of them reached the weights. Lower model.optim.lr, or add the "
                "EarlyStopWithRestart callback, which rolls back and lowers it."
            )

    def _write_history(self) -> None:
        if self._keeps_files and self.trainer.is_global_zero:
            try:
                self.history.write(self.folder / "metrics.csv")
                self._write_failed = False
            except OSError as error:
                if not self._write_failed:
                    log.warning(f"Could not write metrics.csv: {error.strerror}. The rows are kept for the next try.")
                self._write_failed = True

    def _exit_on_signal(self) -> None:
        self.status = f"stopped by SIGTERM after step {self.trainer.global_step}"
        log.info(f"Run {self.status}." + (" ckpt_path=last resumes it." if self.checkpoints else ""))
        # Lightning's launcher kills rank 0 as soon as a process that it started exits with an error.
        started_by_rank_zero = isinstance(
            getattr(self.trainer.strategy, "cluster_environment", None), LightningEnvironment
        )
        raise SystemExit(0 if started_by_rank_zero and self.trainer.local_rank else 128 + signal.SIGTERM)

    # The end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.checkpoints is not None and self._keeps_files:
            self.checkpoints.save_if_new(trainer)
        if self.export_from is not None:
            self.module.load_weights(checkpoint_file.read(self.export_from)["state_dict"], self.export_from)
        if self.status == "running":
            self.status = f"finished after {count(trainer.global_step, 'step')}"
        if not self._keeps_files:
            return
        write = self.module.model_writer(self.trainer.datamodule.chat_template)
        self.on_rank_zero(self._export, write)
        del write
        self._samples = summary.sample_predictions(trainer)

    def _export(self, write: Any) -> None:
        try:
            with atomic(self.folder / "model") as draft:
                write(draft)
        except Exception as error:
            if not isinstance(error, OSError) and os.strerror(28) not in str(error):  # safetensors has its own type
                raise
            raise UsageError(
                f"Could not write {self.folder / 'model'}: {first_line(error)}. Make room, then use ckpt_path=last."
            ) from None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._keeps_files and trainer.is_global_zero:
            self.write_run(samples=getattr(self, "_samples", []))
            summary.draw(self.folder)
            log.info(summary.of_fit(self.folder))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage in ("validate", "test") and self._keeps_files and trainer.is_global_zero:
            history = History.of_run(self.folder)
            history.rows.append({"step": history.rows[-1]["step"] if history.rows else 0, **self.scores})
            history.write(self.folder / "metrics.csv")
        if stage != "fit" and self._keeps_files and trainer.is_global_zero and (self.folder / "run.json").exists():
            summary.draw(self.folder)
        trainer.strategy.barrier()  # the next call may read what rank 0 has just written
        if self._watch is not None:
            self._watch.stop()
            self._watch = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.status.startswith(("running", "stopped by")) and trainer.state.fn == "fit" and self._keeps_files:
            if self.status == "running":
                self.status = f"failed: {first_line(exception)}"
            if trainer.is_global_zero:
                with suppress(OSError):
                    self.write_run()
                    summary.draw(self.folder)
        if self._made is not None:
            with suppress(OSError):
                self._made.rmdir()  # only if nothing was written
        (self._watch or FailureWatch()).report(exception)  # the data module's `setup` runs before ours
        self._watch, self.status = None, ""

    def write_run(self, **more: Any) -> None:
        sets = self.trainer.datamodule.sets
        data = [
            {"stage": stage, "name": one.name, "rows": one.row_count, "notes": one.summary.notes}
            for stage in ("train", "val")
            for one in sets.get(stage, [])
        ]
        exported = self.export_from and checkpoint_file.read(self.export_from)["global_step"]
        run = {"status": self.status, "exported_step": exported, "restarts": self.restarts, "data": data, **more}
        folder.write_run(self.folder, run)
