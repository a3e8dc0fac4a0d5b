"""Lightning's training loop, with a place between optimizer steps at which a run can be saved or rolled back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher


class StepLoop(_TrainingEpochLoop):
    """An epoch loop that calls `between_steps` after each optimizer step, and that can be moved to any step.

    It is never constructed: `step_loop` gives this class to a trainer's own loop.
    """

    between_steps: Callable[[], None]
    _first_batch = 0
    """The micro-batch at which the next epoch starts, if `seek` was called before it."""
    _running = False
    _validation_due = False

    @property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in an epoch."""
        return max(1, int(self.trainer.num_training_batches // self.trainer.accumulate_grad_batches))

    @property
    def is_last_step(self) -> bool:
        """Whether the steps taken have reached `max_steps`, or the end of the last epoch."""
        epochs = self.trainer.max_epochs or -1
        return self.global_step in (self.max_steps, epochs * self.steps_per_epoch)

    @property
    def is_last_micro_batch(self) -> bool:
        """Whether the optimizer steps after the present micro-batch."""
        return self._accumulated_batches_reached() or self._num_ready_batches_reached()

    def seek(self, step: int) -> None:
        """Set Lightning's counters as if `step` steps had been taken, for a resume or a rollback.

        The training loader must have been moved to that step already.
        """
        fit_loop = self.trainer.fit_loop
        accumulation = self.trainer.accumulate_grad_batches
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        batch_in_epoch = step_in_epoch * accumulation

        started_epochs = epoch + 1 if self._running else epoch
        for tracker in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
            _set_counters(tracker, epoch)
            vars(tracker).update(ready=started_epochs, started=started_epochs)
        _set_counters(self.batch_progress.total, step * accumulation)
        _set_counters(self.batch_progress.current, batch_in_epoch)
        _set_counters(self.automatic_optimization.optim_progress.optimizer.step.total, step)
        self.batch_progress.is_last_batch = False
        self._batches_that_stepped = step

        if self._running:
            assert fit_loop._data_fetcher is not None
            iter(fit_loop._data_fetcher).fetched = batch_in_epoch  # this starts a new iterator over the loader
        else:
            self._first_batch = batch_in_epoch

    def run(self, data_fetcher: _DataFetcher) -> None:
        """Run an epoch, and note meanwhile that one is under way."""
        self._running = True
        try:
            super().run(data_fetcher)
        finally:
            self._running = False

    def reset(self) -> None:
        """Start an epoch, at the micro-batch that `seek` has chosen or else at the first."""
        super().reset()
        _set_counters(self.batch_progress.current, self._first_batch)
        self._first_batch = 0

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        """End a micro-batch, which may run validation, and call `between_steps` if it was the last of its step."""
        super().on_advance_end(data_fetcher)
        if self.is_last_micro_batch:
            self.between_steps()

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        """Return whether to validate now. Validation waits for the step to end, and the last step always has one."""
        self._validation_due |= super()._should_check_val_fx(data_fetcher)
        if not self.is_last_micro_batch:
            return False

        is_due = self._validation_due
        self._validation_due = False
        goes_by_clock = getattr(self.trainer, "val_check_interval", None) is None
        if goes_by_clock:  # each rank has a clock of its own
            is_due = self.trainer.strategy.broadcast(is_due)
        return is_due or (self.is_last_step and self.trainer.enable_validation)

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing, because the ranks agree on a signal between steps, where they can save first."""


@contextmanager
def step_loop(trainer: Trainer, between_steps: Callable[[], None]) -> Iterator[StepLoop]:
    """Turn the trainer's epoch loop into a `StepLoop` for the length of a block."""
    loop = cast(StepLoop, trainer.fit_loop.epoch_loop)
    original_class = type(loop)
    loop.__class__ = StepLoop
    loop.between_steps = between_steps
    try:
        yield loop
    finally:
        loop.__class__ = original_class
        del loop.between_steps


def _set_counters(tracker: object, value: int) -> None:
    """Set all the counters of one of Lightning's progress trackers, such as `ready` and `completed`."""
    for name in vars(tracker):
        setattr(tracker, name, value)
