"""The two parts of Lightning's internals that lit-ft extends. They are why Lightning's minor version is pinned."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector

from lit_ft.common.errors import UsageError
from lit_ft.parallel import verbs_for


class StepLoop(_TrainingEpochLoop):
    """Lightning's loop, with a place between optimizer steps at which the run can be saved or moved."""

    def __init__(self, original: _TrainingEpochLoop, between_steps: Callable[[], None]) -> None:
        super().__init__(original.trainer, original.min_steps, original.max_steps)
        self.val_loop = original.val_loop
        self._between_steps = between_steps
        self._first_batch = 0
        self._running = self._validation_due = False

    @property
    def steps_per_epoch(self) -> int:
        return max(1, int(self.trainer.num_training_batches // self.trainer.accumulate_grad_batches))

    @property
    def is_last_step(self) -> bool:
        epochs = self.trainer.max_epochs or -1
        return self.global_step in (self.max_steps, epochs * self.steps_per_epoch)

    @property
    def is_between_steps(self) -> bool:
        return self._accumulated_batches_reached() or self._num_ready_batches_reached()

    def seek(self, step: int, reshuffles: list[tuple[int, int]]) -> None:
        """Make `step` the number of steps taken. The rest of the position follows from it."""
        fit, micro_batches = self.trainer.fit_loop, self.trainer.accumulate_grad_batches
        epoch, offset = divmod(step, self.steps_per_epoch)
        for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
            _set(tracker, epoch)
            tracker.ready = tracker.started = epoch + self._running  # type: ignore[attr-defined]
        _set(self.batch_progress.total, step * micro_batches)
        _set(self.batch_progress.current, offset * micro_batches)
        _set(self.automatic_optimization.optim_progress.optimizer.step.total, step)
        self.batch_progress.is_last_batch = False
        self._batches_that_stepped = step
        self.trainer.train_dataloader.seek(epoch, offset, reshuffles)  # type: ignore[union-attr]
        if self._running:
            assert fit._data_fetcher is not None
            iter(fit._data_fetcher).fetched = offset * micro_batches
        else:
            self._first_batch = offset * micro_batches

    def run(self, data_fetcher: Any) -> None:
        planned = self.trainer.train_dataloader.seat.micro_batches  # type: ignore[union-attr]
        if planned != self.trainer.accumulate_grad_batches:
            raise UsageError("Steps are planned ahead, so trainer.accumulate_grad_batches can't change during a run.")
        if isinstance(share := _interval(self.trainer), float):  # the same steps, however they are divided
            self.trainer.val_check_batch = max(1, int(self.steps_per_epoch * share)) * planned
        self._running = True
        try:
            super().run(data_fetcher)
        finally:
            self._running = False

    def reset(self) -> None:
        super().reset()
        _set(self.batch_progress.current, self._first_batch)
        self._first_batch = 0

    def on_advance_end(self, data_fetcher: Any) -> None:
        super().on_advance_end(data_fetcher)
        if self.is_between_steps:
            self._between_steps()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validation waits for the step to end, and the last step always has one."""
        self._validation_due |= super()._should_check_val_fx(data_fetcher)
        if not self.is_between_steps:
            return False
        due, self._validation_due = self._validation_due, False
        if _interval(self.trainer) is None:
            due = verbs_for(self.trainer).from_rank_zero(due)  # each rank has read its own clock
        return due or (self.is_last_step and self.trainer.enable_validation)

    def _broadcast_sigterm_tensor(self) -> None:
        """The ranks agree on a signal between steps, where they can save first."""


def check_epoch(trainer: Any, batches: int) -> None:
    """Refuse limits that don't fit an epoch of this many micro-batches, before any weights load."""
    limit, interval = trainer.limit_train_batches, _interval(trainer)
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    if trainer.overfit_batches:
        raise UsageError("trainer.overfit_batches is not supported. Give a few rows as both data.train and data.val.")
    if not batches or (batches % trainer.accumulate_grad_batches and not trainer.fast_dev_run):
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


def _interval(trainer: Trainer) -> int | float | None:
    """Of validation, in micro-batches or as a share of an epoch. None if it goes by the clock."""
    return getattr(trainer, "val_check_interval", None)


def _set(tracker: Any, value: int) -> None:
    for name in vars(tracker):
        setattr(tracker, name, value)


class Connector(_CheckpointConnector):
    """Notes `ckpt_path` for the recorder, which restores it in the same way under every strategy."""

    requested: str | None = None

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> None:
        best = next(
            (path for c in self.trainer.checkpoint_callbacks if (path := getattr(c, "best_model_path", ""))), "best"
        )
        self.requested = None if ckpt_path is None else best if ckpt_path == "best" else str(ckpt_path)

    def _get_lightning_module_state_dict(self) -> dict[str, Any]:
        return self.trainer.lightning_module.gather_weights()  # type: ignore[operator]

    def restore_others(self, checkpoint: dict[str, Any]) -> None:
        """The state of callbacks, the data module and the precision plugin, as Lightning would."""
        self._loaded_checkpoint = checkpoint
        self.trainer.lightning_module.on_load_checkpoint(checkpoint)
        self.restore_datamodule()
        self.restore_callbacks()
        self.restore_precision_plugin_state()
        self._loaded_checkpoint = {}


def loop_of(trainer: Trainer) -> StepLoop:
    assert isinstance(trainer.fit_loop.epoch_loop, StepLoop)
    return trainer.fit_loop.epoch_loop


def connector_of(trainer: Trainer) -> Connector:
    assert isinstance(trainer._checkpoint_connector, Connector)
    return trainer._checkpoint_connector
