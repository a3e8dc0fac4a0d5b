"""Everything that a run changes in its `Trainer` and its process, and the one place where that is undone.

A run is one call of `fit`, `validate`, `test` or `predict`.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    StochasticWeightAveraging,
    TQDMProgressBar,
    WeightAveraging,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_ft import parallel
from lit_ft._compat.lightning import trainer as lightning
from lit_ft._compat.lightning.closures import MicroBatchRun, closure_override
from lit_ft._compat.lightning.loop import step_loop
from lit_ft.common.console import without_unactionable_warnings
from lit_ft.common.overrides import Override, overriding
from lit_ft.common.versions import warn_of_untested_versions
from lit_ft.data.own_loaders import for_own_loaders
from lit_ft.parallel import Backend
from lit_ft.parallel.failure import FailureWatch
from lit_ft.parallel.host_memory import tuned_malloc
from lit_ft.training.checkpoints import Checkpoints, checkpoints_of
from lit_ft.training.memory import obstacle_to_passes
from lit_ft.training.metrics_log import MetricsLog
from lit_ft.training.module import TrainableModule
from lit_ft.training.prepare import Prepare
from lit_ft.training.progress import Progress
from lit_ft.training.results import Results
from lit_ft.training.resume import Resume
from lit_ft.training.run import Run, active_run, callbacks_of
from lit_ft.training.step_control import StepControl
from lit_ft.training.stochastic_average import StochasticAverage
from lit_ft.training.tuning import Tuning
from lit_ft.training.weight_average import RunningAverage, WeightAverage

# cuDNN's attention is left out, because it would build a plan for each new sequence length.
_CUDA_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attach(module: TrainableModule) -> list[Callback]:
    """Set the module's trainer up for one run, and return the callbacks that must go after the user's.

    The callbacks that must go before the user's are put into the trainer directly.
    """
    trainer = module.trainer
    if active_run(trainer) is not None:  # a subclass's `configure_callbacks` has called ours already
        return []
    warn_of_untested_versions()
    parallel.adopt_strategy(trainer)
    lightning.set_rank_early(trainer)
    run = Run(module)
    tuner_overrides = list(Tuning(run).overrides())

    user_callbacks = list(callbacks_of(trainer))
    if trainer.checkpoint_callbacks and checkpoints_of(run) is None:
        user_callbacks.append(Checkpoints())  # it stays after the run, for `best_model_path`
    averages = _weight_averages(run, user_callbacks)
    resume = Resume(run)
    first_callbacks = [FailureWatch(), Prepare(run), resume, *averages, MetricsLog(run), Results(run)]
    vars(trainer).update(lit_ft_run=run, callbacks=[*first_callbacks, *_replace_defaults(trainer, user_callbacks)])
    step_control = StepControl(run)

    cleanup = run.cleanup
    cleanup.callback(vars(trainer).update, callbacks=user_callbacks)
    cleanup.callback(setattr, run, "is_over", True)
    cleanup.enter_context(overriding([*_trainer_settings(trainer), *tuner_overrides, *for_own_loaders(trainer)]))
    cleanup.enter_context(overriding(override for average in averages for override in average.overrides()))
    cleanup.enter_context(overriding(resume.overrides()))
    cleanup.enter_context(without_unactionable_warnings())
    run.loop = cleanup.enter_context(step_loop(trainer, step_control.after_step))
    cleanup.enter_context(overriding(_step_retries(run)))
    _set_up_process(run.backend, cleanup)
    return [step_control, _Detach(cleanup)]


def _weight_averages(run: Run, callbacks: list[Callback]) -> list[WeightAverage]:
    """Return what stands in for each of Lightning's callbacks that average a fit's weights. The first one's counts."""
    if not run.is_fit:
        return []
    running = [RunningAverage(run, callback) for callback in callbacks if isinstance(callback, WeightAveraging)]
    stochastic = [callback for callback in callbacks if isinstance(callback, StochasticWeightAveraging)]
    return [*running, *(StochasticAverage(run, callback) for callback in stochastic)]


def _replace_defaults(trainer: Trainer, callbacks: list[Callback]) -> Iterator[Callback]:
    """Yield the callbacks without those that Lightning added by itself. Our progress bar replaces Lightning's."""
    for callback in callbacks:
        is_default_summary = lightning.is_default_callback(trainer, callback, ModelSummary, RichModelSummary)
        if lightning.is_default_callback(trainer, callback, TQDMProgressBar, RichProgressBar):
            yield Progress()
        elif not is_default_summary and callback is not lightning.default_model_checkpoint(trainer):
            yield callback


def _trainer_settings(trainer: Trainer) -> Iterator[Override]:
    """Yield the settings of the trainer that differ during a run."""
    # By default the sanity check is a whole validation, which gives the starting model's scores.
    sanity_steps = math.inf if lightning.has_default_sanity_check(trainer) else trainer.num_sanity_val_steps
    yield trainer, "num_sanity_val_steps", sanity_steps
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        yield loop, "inference_mode", False  # shards that are gathered in that mode can't be trained afterwards


def _step_retries(run: Run) -> Iterator[Override]:
    """Yield the override by which a step starts again, with fewer tokens at a time or with a lower loss scale.

    Running out of memory stays an error if a micro-batch can't be split, and with several ranks, where the others
    would wait in a collective.
    """
    module = run.module
    may_shrink_passes = not (run.backend.is_parallel or obstacle_to_passes(module.optim, run.backend))

    def run_with_retries(run_micro_batch: MicroBatchRun) -> object:
        return module.step.run_with_retries(run_micro_batch, run.loop.is_last_micro_batch, may_shrink_passes)

    if may_shrink_passes or run.trainer.precision == "16-mixed":
        yield closure_override(run.trainer, run_with_retries)


def _set_up_process(backend: Backend, cleanup: ExitStack) -> None:
    """Give the run a random state of its own, and the allocator or attention settings that suit its device."""
    device = backend.device
    cleanup.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
    if device.type == "cpu":
        cleanup.enter_context(tuned_malloc(sharded=not backend.is_replicated))
    elif device.type == "cuda":
        cleanup.enter_context(sdpa_kernel(_CUDA_ATTENTION_KERNELS))


class _Detach(Callback):
    """The last callback of a run, which undoes the run's changes however it ends."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup

    def teardown(self, *_: object, **__: object) -> None:
        self._cleanup.close()

    on_exception = teardown
