"""Which folder a run writes to, and the files that describe it."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer

from lit_ft.errors import UsageError
from lit_ft.files import write_text
from lit_ft.options import plain

RUN_VERSION = 1
_TRAINER_OPTIONS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision", "num_nodes")


def is_unnamed(trainer: Trainer) -> bool:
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
    return any((folder / name).exists() for name in ("run.json", "metrics.csv", "checkpoints", "model"))


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".writable").touch()
        (folder / ".writable").unlink()
    except OSError as error:
        raise UsageError(f"Can't write to {folder}: {error.strerror}. Set trainer.default_root_dir.") from None


def config_from_python(trainer: Trainer, seed: int, strategy: str) -> str:
    """For a run that the CLI did not start. Objects can only be named."""
    settings = {name: getattr(trainer, name) for name in _TRAINER_OPTIONS}
    settings.update(devices=trainer.num_devices, strategy="auto" if strategy == "one device" else strategy)
    config: dict[str, Any] = {"seed_everything": seed, "trainer": plain(settings)}
    for key, part in (("model", trainer.lightning_module), ("data", trainer.datamodule)):  # type: ignore[attr-defined]
        config[key] = {"class_path": class_path(part), "init_args": getattr(part, "options", {})}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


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
