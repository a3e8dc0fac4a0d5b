"""Writing `config.yaml`, which has the options that repeat a run."""

import inspect
from typing import Any

import yaml
from lightning.pytorch import Callback

from lit_ft._compat.lightning.trainer import validation_seconds
from lit_ft.common.options import run_seed, to_serializable
from lit_ft.training.extension import Extension
from lit_ft.training.run import Run, callbacks_of

_TRAINER_OPTIONS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision", "num_nodes"),
    *("gradient_clip_val", "val_check_interval", "check_val_every_n_epoch", "limit_train_batches", "limit_val_batches"),
)


class ParsedConfig(Callback):
    """Carries the config that the CLI has parsed to the run, which stores it."""

    def __init__(self, text: str) -> None:
        self.text = text


def config_text(run: Run) -> str:
    """Return the run's config as YAML: the one that the CLI parsed, or else one made from the run's objects."""
    for callback in callbacks_of(run.trainer):
        if isinstance(callback, ParsedConfig):
            return callback.text

    model_options = dict(run.module.options)
    objective = run.module.arguments["objective"]
    if _is_defined_in_lit_ft(type(objective)):
        model_options["objective"] = to_serializable(_config_entry(objective))
    config = {
        "seed_everything": run_seed(),
        "trainer": to_serializable(_trainer_options(run)),
        "model": {"class_path": _class_path(run.module), "init_args": model_options},
        "data": {"class_path": _class_path(run.data), "init_args": run.data.options},
    }
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _trainer_options(run: Run) -> dict[str, object]:
    """Return the trainer's options that decide a run's result, with our callbacks and without other people's."""
    trainer = run.trainer
    options = {name: getattr(trainer, name, None) for name in _TRAINER_OPTIONS}
    if seconds := validation_seconds(trainer):
        options["val_check_interval"] = {"seconds": int(seconds)}
    options["devices"] = trainer.num_devices
    options["strategy"] = run.backend.config_name
    options["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm and trainer.gradient_clip_algorithm.value
    options["callbacks"] = [_config_entry(callback) for callback in callbacks_of(trainer) if is_ours(callback)]
    return options


def is_ours(callback: object) -> bool:
    """Return whether a callback is one that lit-ft offers to users, and which a config can therefore name."""
    return isinstance(callback, Extension) and _is_defined_in_lit_ft(type(callback))


def our_class(instance: object) -> str:
    """Return the name of the object's class, or for a user's subclass the name of its nearest base in lit-ft."""
    return next(cls.__name__ for cls in type(instance).__mro__ if _is_defined_in_lit_ft(cls))


def arguments_of(instance: object) -> dict[str, Any]:
    """Return the constructor arguments of one of our callbacks or objectives, from its attributes of those names."""
    return {name: getattr(instance, name) for name in inspect.signature(type(instance)).parameters}


def _config_entry(instance: object) -> dict[str, object]:
    """Return a callback or an objective in the form that `LightningCLI` builds it from."""
    return {"class_path": _class_path(instance), "init_args": arguments_of(instance)}


def _class_path(instance: object) -> str:
    """Return the import path of the object's class. Ours are `lit_ft.<Name>`, which stays valid if a file moves."""
    cls = type(instance)
    module = "lit_ft" if _is_defined_in_lit_ft(cls) else cls.__module__
    return f"{module}.{cls.__qualname__}"


def _is_defined_in_lit_ft(cls: type) -> bool:
    return cls.__module__.startswith("lit_ft.")
