"""Choose and lock the folder that a run writes to, and read and write its `run.json`."""

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from lit_ft.checkpoints import checkpoint_file, plugin
from lit_ft.common.errors import UsageError
from lit_ft.common.files import write_lock, write_text
from lit_ft.reporting.history import History
from lit_ft.reporting.mistakes import SetMistakes
from lit_ft.reporting.rewards import ShownGroup

RUN_VERSION = 1

JsonObject = dict[str, Any]
"""A JSON object that was read from one of a run's files."""


class RunInfo(TypedDict, total=False):
    """The contents of `run.json`. Only `version` is always there."""

    version: int
    status: str
    """`running`, or how the run ended, in words."""
    exported_step: int | None
    """The step of the weights in `model/`, if they come from a checkpoint, such as the best, and not from the end."""
    restarts: list[JsonObject]
    """An entry for each time that the run rolled back to an earlier checkpoint and went on from there."""
    cost: dict[str, float]
    """`peak_bytes` of memory, and perhaps the steps' `seconds`, `tokens_per_second` and `mfu` (FLOPs utilization)."""
    best: JsonObject | None
    """The `step` with the best `value` of the monitored `score`, beside the `result_step` and its `result_value`."""
    drift: JsonObject | None
    """The KL divergence from the starting model on general prompts as `value`, and some answers as `samples`."""
    leaks: dict[str, int]
    """The number of rows that are also in the training data, for each validation set that has any."""
    data: list[JsonObject]
    """Each set's stage, name and number of rows, with notes on the rows that were cut or skipped."""
    samples: list[JsonObject]
    """The model's answers to a few rows, before and after training."""
    groups: list[ShownGroup]
    """If the run trains on rewards, a few prompts of its first step and of its latest, with their scored samples."""
    score_head: JsonObject
    """For a classifier or a reward model, its `problem` and its `labels`."""
    mistakes: dict[str, SetMistakes]
    """Its mistakes in the run's last validation, by set."""


def choose_folder_and_checkpoint(
    root_dir: str | None, ckpt_path: Path | str | None, fitting: bool, writes: bool
) -> tuple[Path, Path | None]:
    """Return the folder for one call of the `Trainer`, and the checkpoint that the call starts from, if any.

    It is an error to call `fit` in a folder that holds a run, except to resume that run.

    Args:
        root_dir: The user's `trainer.default_root_dir`. Without one, a call that writes gets a new folder in `runs/`.
        ckpt_path: A checkpoint's path, `last`, `best` or None. A `Path` is one that a plugin has loaded already.
        fitting: Whether the call is `fit`, for which `last` in an unused folder means starting from the beginning.
        writes: Whether the call will write files.
    """
    if "://" in (root_dir or ""):
        raise UsageError("trainer.default_root_dir must be a local or mounted folder, where files can be renamed.")
    if root_dir is None and ckpt_path in ("last", "best"):
        raise UsageError(f"ckpt_path={ckpt_path} needs the run's folder. Set trainer.default_root_dir.")

    folder = Path(root_dir or ".")
    checkpoint = checkpoint_file.locate(ckpt_path, folder) if isinstance(ckpt_path, str) else ckpt_path
    if ckpt_path == "last" and checkpoint is None:
        if not fitting:
            raise UsageError(f"{folder} has no checkpoint.")
        if checkpoint_file.saved_steps(folder) or (folder / "model").exists():
            raise UsageError(f"{folder} holds a run, but no whole checkpoint. Set another trainer.default_root_dir.")
    if not writes:
        return folder, checkpoint

    if root_dir is None:
        try:
            return new_folder(), checkpoint
        except OSError as error:
            raise UsageError(f"Can't make a folder in runs: {error.strerror}. Set trainer.default_root_dir.") from None

    own_folders = [folder.resolve() / name for name in ("checkpoints", plugin.FOLDER)]
    starts_in_folder = checkpoint is not None and checkpoint.resolve().parent in own_folders
    is_resume = ckpt_path == "last" or starts_in_folder
    if fitting and not is_resume and holds_a_run(folder):
        raise UsageError(
            f"{folder} already holds a run. Resume it with ckpt_path=last, or set another trainer.default_root_dir."
        )
    return folder, checkpoint


@contextmanager
def lock_folder(folder: Path, is_new: bool = False) -> Iterator[None]:
    """Create `folder` if need be, and keep other processes from writing a run to it for the length of the block.

    A folder that stays empty is removed again if it was created here, or if `is_new` says that the caller created it.
    """
    with ExitStack() as stack:
        if is_new or not folder.exists():
            stack.callback(_remove_if_empty, folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(write_lock(folder, folder / ".lock", "set another trainer.default_root_dir"))
        except OSError as error:
            cause = error.strerror or "no room"
            raise UsageError(f"Can't write to {folder}: {cause}. Set trainer.default_root_dir.") from None
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def new_folder() -> Path:
    """Create and return a folder in `runs/` that is named after the time, with a number if that name is taken."""
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", timestamp if number == 1 else f"{timestamp}-{number}")
        try:
            folder.mkdir()  # at once, so that a run that starts in the same second takes another name
        except FileExistsError:
            continue
        return folder
    raise AssertionError("the loop ends only by returning")


def holds_a_run(folder: Path) -> bool:
    """Return whether a fit or a task sequence has written to `folder`.

    The scores of `validate` and `test` don't count, so that a baseline may be taken in the folder first.
    """
    has_files = any((folder / name).exists() for name in ("run.json", "sequence.json", "checkpoints", "model"))
    return has_files or bool(History.from_run_folder(folder).fit_records)


def write_run(folder: Path, run: Mapping[str, object]) -> None:
    """Write the folder's `run.json`, from the fields of a `RunInfo`, and add the format's version."""
    unmeasured: RunInfo = {"version": RUN_VERSION, "cost": {}, "drift": {}}
    write_text(folder / "run.json", json.dumps({**unmeasured, **run}, indent=1))


def read_run(folder: Path) -> RunInfo:
    """Return the contents of the folder's `run.json`, or only the format's version if there is no such file."""
    path = folder / "run.json"
    if not path.exists():
        return {"version": RUN_VERSION}
    try:
        run: RunInfo = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}).") from None
    if run["version"] > RUN_VERSION:
        raise UsageError(f"{path} has format version {run['version']}, from a newer lit-ft. Upgrade.")
    return run
