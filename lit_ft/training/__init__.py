"""What a run leaves behind: its folder, metrics, checkpoints, export and report.

The model installs all of this into whichever `Trainer` it meets, so a plain one is enough.
"""

import math

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)

from lit_ft import parallel as strategies
from lit_ft.checkpoints.callback import Checkpoints
from lit_ft.common.console import hide_unactionable_warnings
from lit_ft.training.loop import Connector, StepLoop, loop_of
from lit_ft.training.progress import Progress
from lit_ft.training.recorder import Recorder

__all__ = ["install", "loop_of", "of"]

_DEFAULT_SANITY_STEPS = 2


def of(trainer: Trainer) -> Recorder:
    return next(callback for callback in trainer.callbacks if isinstance(callback, Recorder))  # type: ignore[attr-defined]


def install(trainer: Trainer) -> None:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    if any(isinstance(callback, Recorder) for callback in callbacks):
        return
    strategies.adopt(trainer)
    hide_unactionable_warnings()
    if trainer._callback_connector._pending_litmodels_tip:  # how Lightning notes that it added a ModelCheckpoint
        trainer._callback_connector._pending_litmodels_tip = False
        callbacks[:] = [callback for callback in callbacks if type(callback) is not ModelCheckpoint]
        callbacks.append(Checkpoints())
    elif trainer.checkpoint_callbacks and not any(isinstance(callback, Checkpoints) for callback in callbacks):
        callbacks.append(Checkpoints())
    for callback in list(callbacks):
        if _is_default(callback, ModelSummary, RichModelSummary):
            callbacks.remove(callback)
        elif _is_default(callback, TQDMProgressBar, RichProgressBar):
            callbacks[callbacks.index(callback)] = Progress()
    recorder = Recorder(trainer)
    callbacks.insert(0, recorder)
    trainer._checkpoint_connector = Connector(trainer)
    trainer.fit_loop.epoch_loop = StepLoop(trainer.fit_loop.epoch_loop, recorder.between_steps)
    if trainer.num_sanity_val_steps == _DEFAULT_SANITY_STEPS:
        trainer.num_sanity_val_steps = math.inf  # the starting model's score, to set beside the final one
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False  # weights that are gathered in that mode can't be trained afterwards


def _is_default(callback: Callback, *kinds: type[Callback]) -> bool:
    return type(callback) in kinds and vars(callback) == vars(type(callback)())
