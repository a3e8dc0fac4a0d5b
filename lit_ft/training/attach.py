"""Everything that a run changes in its `Trainer` and its process, and the one place where that is undone."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelSummary, RichModelSummary, RichProgressBar, TQDMProgressBar
from torch.nn.attention import SDPBackend, sdpa_kernel

from lit_ft import parallel
from lit_ft._compat.lightning import trainer as lightning
from lit_ft._compat.lightning.loop import step_loop
from lit_ft.common.console import without_unactionable_warnings
from lit_ft.common.overrides import Override, overriding
from lit_ft.parallel.failure import FailureWatch
from lit_ft.parallel.host_memory import tuned_malloc
from lit_ft.training.checkpoints import Checkpoints
from lit_ft.training.metrics_log import MetricsLog
from lit_ft.training.progress import Progress
from lit_ft.training.results import Results
from lit_ft.training.resume import Resume
from lit_ft.training.run import Run, callbacks_of
from lit_ft.training.steps import Prepare, Steps
from lit_ft.training.tuning import Tuning

if TYPE_CHECKING:
    from lit_ft.modules.causal import CausalLM


def attach(module: "CausalLM", for_data: Callable[[Trainer], Iterable[Override]]) -> list[Callback]:
    """Set the module's trainer up for one run, and return the callbacks that go after the user's."""
    trainer = module.trainer
    if (last := getattr(trainer, "lit_ft_run", None)) is not None and not last.is_over:
        return []
    parallel.adopt(trainer)
    run, given = Run(module), list(callbacks_of(trainer))
    tuning = list(Tuning(run).overrides())
    if trainer.checkpoint_callbacks and run.checkpoints is None:
        given.append(Checkpoints())  # it stays, for `best_model_path`
    first = [FailureWatch(), Prepare(run), Resume(run), MetricsLog(run), Results(run)]
    vars(trainer).update(lit_ft_run=run, callbacks=[*first, *_without_defaults(trainer, given)])
    steps, undo = Steps(run), run.changes
    undo.callback(vars(trainer).update, callbacks=given)
    undo.callback(setattr, run, "is_over", True)
    undo.enter_context(overriding([*_settings(trainer), *tuning, *for_data(trainer)]))
    undo.enter_context(without_unactionable_warnings())
    run.loop = undo.enter_context(step_loop(trainer, steps.after_step))
    device = run.backend.device
    undo.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
    if device.type == "cpu":
        undo.enter_context(tuned_malloc(sharded=not run.backend.is_replicated))
    elif device.type == "cuda":  # cuDNN's attention would build a plan for each new length
        undo.enter_context(sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
    return [steps, _Undo(undo)]


def _without_defaults(trainer: Trainer, callbacks: list[Callback]) -> Iterator[Callback]:
    """The callbacks without those that Lightning added by itself, whose jobs ours do."""
    for callback in callbacks:
        if lightning.is_default_callback(trainer, callback, TQDMProgressBar, RichProgressBar):
            yield Progress()
        elif not lightning.is_default_callback(trainer, callback, ModelSummary, RichModelSummary):
            yield from [] if callback is lightning.default_model_checkpoint(trainer) else [callback]


def _settings(trainer: Trainer) -> Iterator[Override]:
    # By default, the whole of the starting model's validation, to set beside the final one.
    sanity_steps = math.inf if lightning.has_default_sanity_check(trainer) else trainer.num_sanity_val_steps
    yield trainer, "num_sanity_val_steps", sanity_steps
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        yield loop, "inference_mode", False  # weights that are gathered in that mode can't be trained afterwards


class _Undo(Callback):
    def __init__(self, changes: ExitStack) -> None:
        self._changes = changes

    def teardown(self, *_: object, **__: object) -> None:
        self._changes.close()

    on_exception = teardown
