"""`config.yaml`: the options that repeat a run."""

import inspect
from typing import Any

import yaml
from lightning.pytorch import Callback

from lit_ft._compat.lightning.trainer import validation_seconds
from lit_ft.common.options import run_seed, to_serializable
from lit_ft.training.run import Run, callbacks_of

_TRAINER_OPTIONS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision", "num_nodes"),
    *("gradient_clip_val", "val_check_interval", "check_val_every_n_epoch", "limit_train_batches", "limit_val_batches"),
)


class ParsedConfig(Callback):
    """Carries the config that the CLI has parsed to the run."""

    def __init__(self, text: str) -> None:
        self.text = text


def config_text(run: Run) -> str:
    """The CLI's config, or else one made from the run's objects, without other people's callbacks."""
    trainer, callbacks = run.trainer, callbacks_of(run.trainer)
    if parsed := [one.text for one in callbacks if isinstance(one, ParsedConfig)]:
        return parsed[0]
    settings = {name: getattr(trainer, name, None) for name in _TRAINER_OPTIONS}
    if seconds := validation_seconds(trainer):
        settings["val_check_interval"] = {"seconds": int(seconds)}
    settings.update(devices=trainer.num_devices, strategy=run.backend.config_name)
    settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm and trainer.gradient_clip_algorithm.value
    settings["callbacks"] = [
        {"class_path": class_path(c), "init_args": arguments_of(c)} for c in callbacks if is_ours(c)
    ]
    config: dict[str, Any] = {"seed_everything": run_seed(), "trainer": to_serializable(settings)}
    for key, part in (("model", run.module), ("data", run.data)):
        config[key] = {"class_path": class_path(part), "init_args": getattr(part, "options", {})}
    if type(objective := run.module.arguments["objective"]).__module__.startswith("lit_ft."):
        named = {"class_path": class_path(objective), "init_args": to_serializable(arguments_of(objective))}
        config["model"]["init_args"] = {**run.module.options, "objective": named}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def is_ours(callback: object) -> bool:
    """Whether it is a callback of lit-ft's that users add, and that a config can therefore name."""
    return type(callback).__module__.startswith(("lit_ft.callbacks.", "lit_ft.training.checkpoints"))


def our_class(instance: object) -> str:
    return next(kind.__name__ for kind in type(instance).__mro__ if kind.__module__.startswith("lit_ft."))


def arguments_of(callback: object) -> dict[str, Any]:
    """Our callbacks keep each argument under its name."""
    return {name: getattr(callback, name) for name in inspect.signature(type(callback)).parameters}


def class_path(instance: object) -> str:
    kind = type(instance)
    return f"{'lit_ft' if kind.__module__.startswith('lit_ft.') else kind.__module__}.{kind.__qualname__}"
