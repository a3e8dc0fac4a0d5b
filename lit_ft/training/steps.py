"""The callbacks that drive the module through a run, so that a subclass may override any hook without harm."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.training.memory import memory_setting, with_other_models
from lit_ft.training.run import Run, RunCallback, callbacks_of
from lit_ft.training.signals import Signals, name_of


class Prepare(RunCallback):
    """Goes before the user's callbacks, which may run the model."""

    def setup(self, *_: object, stage: str) -> None:
        if stage == "fit":
            _check_epoch(self.run.trainer, len(self.run.data.train_dataloader()))

    def on_fit_start(self, *_: object) -> None:
        self.run.module.train()  # `from_pretrained` leaves a model in eval mode: no dropout, no checkpointing
        self._prepare()

    def on_validation_start(self, *_: object) -> None:
        self.run.module.evaluation.reset()
        if not self.run.is_fit:
            self._prepare()

    def _prepare(self) -> None:
        run, module, backend = self.run, self.run.module, self.run.backend
        setting = memory_setting(module, run.data, callbacks_of(run.trainer), run.is_fit)
        where: dict[str, Any] = {
            "device": backend.device.type,
            "strategy": backend.config_name,
            "shards": backend.shard_count,
        }
        setting = with_other_models(replace(setting, dtype=module.network.compute_dtype, **where), module)
        if setting.sequence_parallel > 1 and module.network.mixers:
            raise UsageError("model.sequence_parallel can't divide recurrent layers. Use model.activation_offload.")
        module.engine.budget(module.memory, setting)
        module.engine.prepare(True if setting.sequence_parallel > 1 else module.packing, training=run.is_fit)
        if run.trainer.state.fn != "predict":
            goes_on = run.resumed_from is not None and run.resumed_from == module.last_fit_folder
            module.objective.setup(module.engine, run.data, is_new_fit=run.is_fit and not goes_on)
            if getattr(module.objective, "reference", None) and not (
                run.is_fit or run.resumed_from or module.last_fit_folder
            ):
                log.warning(
                    "The model is its own reference here, so its rewards are 0 and say nothing. To score a run, "
                    "give its starting model and ckpt_path."
                )
        if run.is_fit:
            module.last_fit_folder = run.folder.resolve()

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, *_: object, **__: object) -> None:
        if hasattr(self.run.module, "network"):
            self.run.module.network.fusions.clear()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.teardown()
        if isinstance(error, torch.OutOfMemoryError):  # it stays torch's error, for callers that catch that
            engine = self.run.module.engine if hasattr(self.run.module, "network") else None
            advice = getattr(engine, "memory_advice", "`lit-ft plan` shows what would fit.")
            error.args = (f"{'. '.join(str(error).split('. ')[:2])}. {advice}",)


class Steps(RunCallback):
    """Goes after the user's callbacks, which may change the gradients or the trainer's settings."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._signals = Signals(run.trainer)

    def on_validation_start(self, *_: object) -> None:
        self._signals.listen()

    on_test_start = on_predict_start = on_validation_start

    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        if not self.run.is_fit and (number := self._agreed()[0]):
            log.info(f"Stopped by {name_of(number)}. Earlier scores and predictions are untouched.")
            self._signals.exit(number)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _agreed(self) -> tuple[int, bool]:
        """The signal that any rank has received, and whether any rank's clock says that a checkpoint is due."""
        own = self._signals.received, bool(self.run.is_fit and self.run.checkpoints and self.run.checkpoints.is_overdue)
        numbers, overdue = zip(*self.run.backend.all_gather_object(own), strict=True)
        return max(numbers), any(overdue)

    def _stop(self, number: int) -> NoReturn:
        run = self.run
        run.status = f"stopped by {name_of(number)} after step {run.trainer.global_step}"
        saved = run.checkpointer.steps() if run.checkpoints and run.keeps_files else []
        way_on = f"ckpt_path=last resumes it after step {saved[-1]}." if saved else "It has no checkpoint."
        log.info(f"Run {run.status}. {way_on}")
        self._signals.exit(number)

    def on_train_start(self, *_: object) -> None:
        self._signals.listen()
        self._micro_batches = self.run.trainer.accumulate_grad_batches
        self.after_step()

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.accumulate_grad_batches != self._micro_batches:
            raise UsageError("Steps are planned ahead, so trainer.accumulate_grad_batches can't change during a run.")
        if isinstance(share := getattr(trainer, "val_check_interval", None), float):  # the same steps, however divided
            trainer.val_check_batch = max(1, int(self.run.loop.steps_per_epoch * share)) * self._micro_batches

    def on_before_optimizer_step(self, *_: object) -> None:
        self.run.module.step.before_update()

    def after_step(self) -> None:
        """Save, then call each callback's `between_steps`. After a kill they are called again, in the same state."""
        run, trainer, checkpoints = self.run, self.run.trainer, self.run.checkpoints
        scores, run.scores = run.scores, {}
        signalled, overdue = self._agreed()
        if checkpoints is not None and run.keeps_files:
            checkpoints.after_step(run, scores, urgent=bool(signalled) or overdue)
        if signalled:
            self._stop(signalled)
        for callback in callbacks_of(trainer):
            if hasattr(callback, "between_steps"):
                callback.between_steps(trainer)
        if run.is_stuck and not trainer.should_stop:
            raise UsageError(
                f"The loss or gradient was not finite in {run.skipped_in_a_row} steps in a row, up to step "
                f"{trainer.global_step}. None of them reached the weights. Lower model.optim.lr, or add the "
                "EarlyStopWithRestart callback, which rolls back and lowers it."
            )


def _check_epoch(trainer: Trainer, batches: int) -> None:
    """Refuse limits that don't fit an epoch of this many micro-batches, before any weights load."""
    limit, interval = trainer.limit_train_batches, getattr(trainer, "val_check_interval", None)
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if getattr(trainer, "overfit_batches", 0):
        raise UsageError("trainer.overfit_batches is not supported. Give a few rows as both data.train and data.val.")
    if not batches or (batches % trainer.accumulate_grad_batches and not getattr(trainer, "fast_dev_run", False)):
        raise UsageError(
            f"trainer.limit_train_batches leaves {batches} micro-batches, which is not a whole number of steps. "
            f"Make it a multiple of trainer.accumulate_grad_batches ({trainer.accumulate_grad_batches})."
        )
    if (
        isinstance(interval, int)
        and interval > batches
        and trainer.check_val_every_n_epoch
        and trainer.limit_val_batches
    ):
        raise UsageError(
            f"trainer.val_check_interval is {interval}, and an epoch has {batches} micro-batches. "
            "To count across epochs, set trainer.check_val_every_n_epoch=null."
        )
