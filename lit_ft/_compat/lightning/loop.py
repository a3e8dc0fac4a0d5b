"""Lightning's training loop, with a place between optimizer steps at which the run can be saved or moved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop


class StepLoop(_TrainingEpochLoop):
    between_steps: Callable[[], None]
    _first_batch = 0
    _running = _validation_due = False

    @property
    def steps_per_epoch(self) -> int:
        return max(1, int(self.trainer.num_training_batches // self.trainer.accumulate_grad_batches))

    @property
    def is_last_step(self) -> bool:
        epochs = self.trainer.max_epochs or -1
        return self.global_step in (self.max_steps, epochs * self.steps_per_epoch)

    @property
    def is_last_micro_batch(self) -> bool:
        return self._accumulated_batches_reached() or self._num_ready_batches_reached()

    def seek(self, step: int) -> None:
        """Make `step` the number of steps taken. The loader must have been moved there already."""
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
        if self._running:
            assert fit._data_fetcher is not None
            iter(fit._data_fetcher).fetched = offset * micro_batches
        else:
            self._first_batch = offset * micro_batches

    def run(self, data_fetcher: Any) -> None:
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
        if self.is_last_micro_batch:
            self.between_steps()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validation waits for the step to end, and the last step always has one."""
        self._validation_due |= super()._should_check_val_fx(data_fetcher)
        if not self.is_last_micro_batch:
            return False
        due, self._validation_due = self._validation_due, False
        if getattr(self.trainer, "val_check_interval", None) is None:  # it goes by the clock, and each rank has its own
            due = self.trainer.strategy.broadcast(due)
        return due or (self.is_last_step and self.trainer.enable_validation)

    def _broadcast_sigterm_tensor(self) -> None:
        """The ranks agree on a signal between steps, where they can save first."""


@contextmanager
def step_loop(trainer: Trainer, between_steps: Callable[[], None]) -> Iterator[StepLoop]:
    loop: Any = trainer.fit_loop.epoch_loop
    original, loop.__class__, loop.between_steps = type(loop), StepLoop, between_steps
    try:
        yield loop
    finally:
        loop.__class__ = original
        del loop.between_steps


def _set(tracker: object, value: int) -> None:
    for name in vars(tracker):
        setattr(tracker, name, value)
