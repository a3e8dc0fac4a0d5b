"""Which folder a run writes to, and the files that describe it."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.errors import UsageError
from lit_ft.common.files import sole_writer, write_text
from lit_ft.reporting.history import History

RUN_VERSION = 1


def choose(given: str | None, ckpt_path: str | None, fitting: bool, writes: bool) -> tuple[Path, Path | None]:
    """The folder of this call, and the checkpoint that it starts from."""
    if "://" in (given or ""):
        raise UsageError("trainer.default_root_dir must be a local or mounted folder, where files can be renamed.")
    folder, unnamed = Path(given or "."), given is None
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
    except OSError as error:
        raise UsageError(f"Can't make a folder in runs: {error.strerror}. Set trainer.default_root_dir.") from None
    return folder, start


@contextmanager
def lock_folder(folder: Path, is_new: bool = False) -> Iterator[None]:
    """Be the folder's one writer. A folder that is made for this and stays empty is removed again."""
    is_new = is_new or not folder.exists()
    with ExitStack() as stack:
        if is_new:
            stack.callback(_remove_if_empty, folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(sole_writer(folder, folder / ".lock", "set another trainer.default_root_dir"))
        except OSError as error:
            cause = error.strerror or "no room"
            raise UsageError(f"Can't write to {folder}: {cause}. Set trainer.default_root_dir.") from None
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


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
