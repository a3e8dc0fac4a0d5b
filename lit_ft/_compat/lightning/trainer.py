"""Which arguments a `Trainer` was given, and the private parts of it that resuming and logging need.

Importing this module patches `Trainer.__init__`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.data_connector import _DataLoaderSource
from torch import Tensor

_DEFAULT_SANITY_STEPS = 2


def _noting_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Trainer.__init__` so that a trainer remembers the names of its arguments, and the user's callbacks.

    Otherwise it can't tell a default from an argument that equals it.
    """

    @functools.wraps(init)
    def init_and_note(trainer: Trainer, *args: object, **kwargs: Any) -> None:
        argument_names = {name for name, value in kwargs.items() if value is not None}
        callbacks = kwargs.get("callbacks") or []
        user_callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)  # Lightning adds to it

        init(trainer, *args, **kwargs)
        vars(trainer).update(_given_arguments=argument_names, _given_callbacks=user_callbacks)

    return init_and_note


Trainer.__init__ = _noting_arguments(Trainer.__init__)  # type: ignore[method-assign]


def _has_argument(trainer: Trainer, name: str) -> bool:
    """Return whether the trainer was given this argument. For one built before the patch, return False."""
    return name in getattr(trainer, "_given_arguments", ())


def has_default_folder(trainer: Trainer) -> bool:
    """Return whether the trainer's folder is the working directory only because none was chosen."""
    return not _has_argument(trainer, "default_root_dir") and vars(trainer)["_default_root_dir"] == str(Path.cwd())


def has_default_sanity_check(trainer: Trainer) -> bool:
    """Return whether the user has left `num_sanity_val_steps` to Lightning."""
    return not _has_argument(trainer, "num_sanity_val_steps") and trainer.num_sanity_val_steps == _DEFAULT_SANITY_STEPS


def is_default_callback(trainer: Trainer, callback: Callback, *kinds: type[Callback]) -> bool:
    """Return whether Lightning added the callback by itself, as one of these classes with its default settings."""
    is_users = callback in getattr(trainer, "_given_callbacks", ())
    return not is_users and type(callback) in kinds and vars(callback) == vars(type(callback)())


def default_model_checkpoint(trainer: Trainer) -> Callback | None:
    """Return the `ModelCheckpoint` that Lightning added by itself, if it added one."""
    return getattr(trainer, "_default_model_checkpoint", None)


def set_folder(trainer: Trainer, folder: Path) -> None:
    """Set `trainer.default_root_dir`, which has no setter."""
    vars(trainer)["_default_root_dir"] = str(folder)


def validation_seconds(trainer: Trainer) -> float | None:
    """Return the seconds between validations, or None if `val_check_interval` isn't a length of time."""
    return getattr(trainer, "_val_check_time_interval", None)


def cluster_environment(trainer: Trainer) -> object:
    """Return the trainer's cluster environment, also on one device, whose strategy has none."""
    return trainer._accelerator_connector.cluster_environment


def trainer_of(module: LightningModule) -> Trainer | None:
    """Return the module's trainer, or None where `module.trainer` would raise an error."""
    return module._trainer


class NotesCheckpointPath(LightningModule):
    """A module whose trainer notes `ckpt_path` for `requested_checkpoint`, and doesn't load it.

    Lightning resolves `ckpt_path` before it calls any hook, and takes `last` to mean a file of its own. The only code
    of a module that runs earlier is the setter of its `trainer`.
    """

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        """Attach the trainer, intercept its next `ckpt_path`, and note its default `ModelCheckpoint`."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is None:
            return

        trainer._checkpoint_connector.__class__ = _PathNotingConnector
        if trainer._callback_connector._pending_litmodels_tip:  # set along with the default ModelCheckpoint
            trainer._callback_connector._pending_litmodels_tip = False
            trainer._default_model_checkpoint = trainer.checkpoint_callback


class _PathNotingConnector(_CheckpointConnector):
    """A checkpoint connector that notes one `ckpt_path` in place of loading it, and is then Lightning's own again."""

    _requested: str | None

    def _parse_ckpt_path(
        self, state_fn: object, ckpt_path: str | Path | None, model_provided: bool, model_connected: bool
    ) -> None:
        """Note the path, with "best" resolved if a callback knows it, and tell Lightning that there is none."""
        self.__class__ = _CheckpointConnector  # type: ignore[assignment]

        if ckpt_path is None:
            self._requested = None
        elif ckpt_path == "best":
            best_paths = (getattr(callback, "best_model_path", "") for callback in self.trainer.checkpoint_callbacks)
            self._requested = next(filter(None, best_paths), "best")
        else:
            self._requested = str(ckpt_path)


def requested_checkpoint(trainer: Trainer) -> str | None:
    """Return the `ckpt_path` of the trainer's present call, which `NotesCheckpointPath` has noted, and forget it."""
    return vars(trainer._checkpoint_connector).pop("_requested", None)


def set_checkpoint_path(trainer: Trainer, path: Path) -> None:
    """Set what `trainer.ckpt_path` returns. Its own setter would make later calls load that file too."""
    trainer._checkpoint_connector._ckpt_path = path


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the dict that Lightning would save as a checkpoint now."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_plugin_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Give the module, the data module, the callbacks and the precision plugin their state, as Lightning would.

    A resume needs this because Lightning is told that there is no `ckpt_path`, and so restores nothing by itself.
    """
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    connector._loaded_checkpoint = {}


def uploads_checkpoints(logger: object) -> bool:
    """Return whether a logger was built with `log_model`."""
    return bool(getattr(logger, "_log_model", False))


def logged_now(trainer: Trainer) -> dict[str, Tensor]:
    """Return what `self.log` has for the present step, or for the evaluation that has just ended.

    Unlike `trainer.callback_metrics`, it has no values of earlier steps.
    """
    return trainer._logger_connector.metrics["callback"]


def data_sources(trainer: Trainer) -> dict[str, _DataLoaderSource]:
    """Return where Lightning takes its loaders from, for each stage of the present call.

    Each source has an `instance`, and the `name` of the hook that is called on it.
    """
    sources_by_call = {
        "fit": {"train": trainer.fit_loop._data_source, "val": trainer.fit_loop.epoch_loop.val_loop._data_source},
        "validate": {"val": trainer.validate_loop._data_source},
        "test": {"test": trainer.test_loop._data_source},
        "predict": {"predict": trainer.predict_loop._data_source},
    }
    return sources_by_call[trainer.state.fn or "fit"]


def set_rank_early(trainer: Trainer) -> None:
    """Have a spawned or forked process learn its rank, which Lightning leaves until after `configure_callbacks`."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy.set_world_ranks()
