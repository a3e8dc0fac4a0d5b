"""A fit that stops before it would load the weights, by which `lit-ft plan` refuses what `fit` refuses.

It is Lightning's own `Trainer.fit`, so every `setup` hook of lit-ft runs, and a refusal that is added to one needs no
second place here.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from lightning.pytorch import Trainer

from lit_ft._compat.lightning.trainer import set_folder
from lit_ft.common.overrides import Override, overriding
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.parallel import PlannedStrategy
from lit_ft.training.extension import Extension
from lit_ft.training.run import callbacks_of


class _SetUpIsDone(Exception):
    """Ends a dry run."""


def trainer_overrides(strategy: PlannedStrategy) -> dict[str, object]:
    """Return the arguments that keep a user's `Trainer` on this CPU, and keep it from reporting to anyone."""
    on_this_cpu = {"strategy": strategy, "accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": None}
    return {**on_this_cpu, "logger": False, "plugins": None, "profiler": None}


def set_up_fit(trainer: Trainer, model: CausalLM, data: PlannedData) -> None:
    """Read the data and set up the callbacks as a fit does, and raise the `UsageError` that it would.

    The trainer must have been built with `trainer_overrides`. The run's own folder is neither read nor written.
    """
    with tempfile.TemporaryDirectory() as folder, overriding(_hook_overrides(trainer, model)), suppress(_SetUpIsDone):
        set_folder(trainer, Path(folder))
        trainer.fit(model, datamodule=data)


def _hook_overrides(trainer: Trainer, model: CausalLM) -> Iterator[Override]:
    """Yield the overrides that end the fit, and that leave out others' hooks, which may load, write or notify."""
    yield model, "configure_model", _stop
    yield model, "setup", partial(CausalLM.setup, model)
    for callback in callbacks_of(trainer):
        if not isinstance(callback, Extension):
            yield callback, "setup", _do_nothing
        yield callback, "on_exception", _do_nothing


def _stop() -> NoReturn:
    raise _SetUpIsDone


def _do_nothing(*_: object, **__: object) -> None:
    pass
