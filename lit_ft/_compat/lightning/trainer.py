"""What a `Trainer` was asked for, and its checkpoint connector."""

import functools
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector


def _noting_arguments(init: Any) -> Any:
    """A `Trainer` can't tell a default from an argument that equals it, so its constructor leaves a note."""

    @functools.wraps(init)
    def noting(trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = {name for name, value in kwargs.items() if value is not None}
        callbacks = kwargs.get("callbacks") or []
        own = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        init(trainer, *args, **kwargs)
        trainer._given_arguments, trainer._given_callbacks = given, own

    return noting


Trainer.__init__ = _noting_arguments(Trainer.__init__)  # type: ignore[method-assign]


def has_default_folder(trainer: Trainer) -> bool:
    is_given = "default_root_dir" in getattr(trainer, "_given_arguments", ())
    return not is_given and vars(trainer)["_default_root_dir"] == str(Path.cwd())


def has_default_sanity_check(trainer: Trainer) -> bool:
    is_given = "num_sanity_val_steps" in getattr(trainer, "_given_arguments", ())
    return not is_given and trainer.num_sanity_val_steps == 2


def is_default_callback(trainer: Trainer, callback: Callback, *kinds: type[Callback]) -> bool:
    is_given = callback in getattr(trainer, "_given_callbacks", ())
    return not is_given and type(callback) in kinds and vars(callback) == vars(type(callback)())


def default_model_checkpoint(trainer: Trainer) -> Callback | None:
    return getattr(trainer, "_default_model_checkpoint", None)


def set_folder(trainer: Trainer, folder: Path) -> None:
    vars(trainer)["_default_root_dir"] = str(folder)


def validation_seconds(trainer: Trainer) -> float | None:
    return getattr(trainer, "_val_check_time_interval", None)


def cluster_environment(trainer: Trainer) -> object:
    """Also on one device, whose strategy has none."""
    return trainer._accelerator_connector.cluster_environment


def trainer_of(module: LightningModule) -> Trainer | None:
    return module._trainer


class NotesCheckpointPath(LightningModule):
    """Lightning resolves `ckpt_path` before it calls any hook, and takes `last` to mean a file of its own."""

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            trainer._checkpoint_connector.__class__ = _Connector
            if trainer._callback_connector._pending_litmodels_tip:  # set along with the default ModelCheckpoint
                trainer._callback_connector._pending_litmodels_tip = False
                trainer._default_model_checkpoint = trainer.checkpoint_callback


class _Connector(_CheckpointConnector):
    """Notes one `ckpt_path` in place of loading it, and is then Lightning's own again."""

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> None:
        self.__class__ = _CheckpointConnector  # type: ignore[assignment]
        paths = (getattr(callback, "best_model_path", "") for callback in self.trainer.checkpoint_callbacks)
        best = next(filter(None, paths), "best")
        self._requested = None if ckpt_path is None else best if ckpt_path == "best" else str(ckpt_path)


def requested_checkpoint(trainer: Trainer) -> str | None:
    return vars(trainer._checkpoint_connector).pop("_requested", None)


def set_checkpoint_path(trainer: Trainer, path: Path) -> None:
    """For `trainer.ckpt_path`, whose setter would make later calls load it too."""
    trainer._checkpoint_connector._ckpt_path = path


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_hooks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Give the module, the data module, the callbacks and the precision plugin their state, as Lightning would."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = checkpoint
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_precision_plugin_state()
    connector._loaded_checkpoint = {}


def logged_now(trainer: Trainer) -> dict[str, Any]:
    """What `self.log` has for the present step, or for the evaluation that has ended. Nothing in it is stale."""
    return trainer._logger_connector.metrics["callback"]


def data_sources(trainer: Trainer) -> dict[str, Any]:
    """For each stage of the present call, where Lightning takes its loaders from: an `instance` and a hook's `name`."""
    loops: dict[str, dict[str, Any]] = {
        "fit": {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop},
        "validate": {"val": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
        "predict": {"predict": trainer.predict_loop},
    }
    return {stage: loop._data_source for stage, loop in loops[trainer.state.fn or "fit"].items()}
