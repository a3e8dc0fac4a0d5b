"""Which folder a run writes to, and the files that describe it."""

import inspect
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.errors import UsageError
from lit_ft.common.files import write_text
from lit_ft.common.options import plain
from lit_ft.reporting.history import History

RUN_VERSION = 1
_TRAINER_OPTIONS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches", "precision", "num_nodes"),
    *("gradient_clip_val", "val_check_interval", "check_val_every_n_epoch", "limit_train_batches", "limit_val_batches"),
)


def choose(trainer: Trainer, ckpt_path: str | None, writes: bool) -> tuple[Path, Path | None]:
    """The folder of this call, and the checkpoint that it starts from."""
    if "://" in trainer.default_root_dir:
        raise UsageError("trainer.default_root_dir must be a local or mounted folder, where files can be renamed.")
    folder, fitting = Path(trainer.default_root_dir), trainer.state.fn == "fit"
    unnamed = is_unnamed(trainer)
    if unnamed and ckpt_path in ("last", "best"):
        raise UsageError(f"ckpt_path={ckpt_path} needs the run's folder. Set trainer.default_root_dir.")
    start = None if ckpt_path is None else checkpoint_file.locate(ckpt_path, folder)
    if ckpt_path == "last" and start is None:
        if not fitting:
            raise UsageError(f"{folder} has no checkpoint.")
        if checkpoint_file.saved_steps(folder) or (folder / "model").exists():
            raise UsageError(f"{folder} holds a run, but no whole checkpoint. Set another trainer.default_root_dir.")
    if not writes:
        return folder, start
    continues = ckpt_path == "last" or (
        start is not None and start.resolve().parent == folder.resolve() / "checkpoints"
    )
    if fitting and not (unnamed or continues) and holds_a_run(folder):
        raise UsageError(
            f"{folder} already holds a run. Resume it with ckpt_path=last, or set another trainer.default_root_dir."
        )
    try:
        folder = new_folder() if unnamed else folder
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Can't write to {folder}: {error.strerror}. Set trainer.default_root_dir.") from None
    return folder, start


def is_unnamed(trainer: Any) -> bool:
    return trainer._default_root_dir == str(Path.cwd())  # what Lightning makes of no `default_root_dir`


def new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        try:
            folder.mkdir()  # at once, so that a run that starts in the same second takes another
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def holds_a_run(folder: Path) -> bool:
    """Scores of `validate` and `test` are not one, so a baseline may be taken in the folder first."""
    has_files = any((folder / name).exists() for name in ("run.json", "sequence.json", "checkpoints", "model"))
    return has_files or bool(History.of_run(folder).steps)


def config_from_python(trainer: Trainer, seed: int, strategy: str) -> str:
    """For a run that the CLI did not start. Objects can only be named, and others' callbacks are left out."""
    settings = {name: getattr(trainer, name, None) for name in _TRAINER_OPTIONS}
    if seconds := getattr(trainer, "_val_check_time_interval", None):
        settings["val_check_interval"] = {"seconds": int(seconds)}
    settings.update(devices=trainer.num_devices, strategy=strategy)
    settings["gradient_clip_algorithm"] = trainer.gradient_clip_algorithm and trainer.gradient_clip_algorithm.value
    ours = [one for one in trainer.callbacks if is_ours(one)]  # type: ignore[attr-defined]
    settings["callbacks"] = [{"class_path": class_path(one), "init_args": arguments_of(one)} for one in ours]
    config: dict[str, Any] = {"seed_everything": seed, "trainer": plain(settings)}
    for key, part in (("model", trainer.lightning_module), ("data", trainer.datamodule)):  # type: ignore[attr-defined]
        config[key] = {"class_path": class_path(part), "init_args": getattr(part, "options", {})}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def is_ours(callback: object) -> bool:
    """A callback of lit-ft's that users add, and that a config can therefore name."""
    return type(callback).__module__.startswith(("lit_ft.callbacks.", "lit_ft.checkpoints.callback"))


def our_class(instance: object) -> str:
    return next(kind.__name__ for kind in type(instance).__mro__ if kind.__module__.startswith("lit_ft."))


def arguments_of(callback: object) -> dict[str, Any]:
    """Our callbacks keep each argument under its name."""
    return {name: getattr(callback, name) for name in inspect.signature(type(callback)).parameters}


def class_path(instance: object) -> str:
    kind = type(instance)
    return f"{'lit_ft' if kind.__module__.startswith('lit_ft.') else kind.__module__}.{kind.__qualname__}"


def write_run(folder: Path, run: dict[str, Any]) -> None:
    write_text(folder / "run.json", json.dumps({"version": RUN_VERSION, **run}, indent=1))


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        run = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {"version": RUN_VERSION}
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}).") from None
    if run["version"] > RUN_VERSION:
        raise UsageError(f"{path} has format version {run['version']}, from a newer lit-ft. Upgrade.")
    return run
