"""Saves, removes and loads checkpoints through a user's `CheckpointIO` plugin.

A plugin may write any format to any place, while `export`, `best` and a rollback must read a run's checkpoints without
it. So the plugin gets its own copy of each, under another path.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.parts import NestedState
from lit_ft.common.console import log
from lit_ft.common.errors import as_usage_error, first_line
from lit_ft.parallel import Backend

FOLDER = "checkpoint_io"
"""The folder, in a run's, of the paths that a plugin is given."""


def is_async(backend: Backend) -> bool:
    """Return whether the user has asked for checkpoints to be written while training goes on."""
    return isinstance(backend.strategy.checkpoint_io, AsyncCheckpointIO)


def plugin_of(backend: Backend) -> CheckpointIO | None:
    """Return the user's plugin, or None if there is only Lightning's default.

    Of an `AsyncCheckpointIO`, it is the plugin inside. Old checkpoints may be deleted only once a save has succeeded,
    which that class doesn't tell, so the run's own thread takes its place.
    """
    plugin: CheckpointIO | None = backend.strategy.checkpoint_io
    if type(plugin) is AsyncCheckpointIO:
        plugin = plugin.checkpoint_io
    return None if type(plugin) is TorchCheckpointIO else plugin


def save(plugin: CheckpointIO, path: Path, checkpoint: NestedState) -> None:
    """Have the plugin save its copy of the run's checkpoint at `path`."""
    copy_path = _path_of_copy(path)
    with _warning_of_failure(plugin, f"save {copy_path}"):
        copy_path.parent.mkdir(exist_ok=True)
        plugin.save_checkpoint(checkpoint, str(copy_path))


def remove(plugin: CheckpointIO, path: Path) -> None:
    """Have the plugin remove its copy of the run's checkpoint at `path`, if it has one."""
    copy_path = _path_of_copy(path)
    with _warning_of_failure(plugin, f"remove {copy_path}"), suppress(FileNotFoundError):
        plugin.remove_checkpoint(str(copy_path))


def load(backend: Backend, ckpt_path: str | None) -> NestedState | None:
    """Return what the user's plugin loads for a `ckpt_path`, or None if there is no plugin or lit-ft reads it itself.

    lit-ft reads what it has written without the plugin: the steps in a run's `checkpoints/`, and folders of shards.
    """
    plugin = plugin_of(backend)
    if plugin is None or ckpt_path is None or ckpt_path in ("last", "best"):
        return None
    path = Path(ckpt_path)
    if checkpoint_file.is_checkpoint(path) and (path.is_dir() or path.resolve().match("checkpoints/step-*.ckpt")):
        return None

    with as_usage_error(f"{type(plugin).__name__} can't load {ckpt_path}"):
        contents = plugin.load_checkpoint(ckpt_path, weights_only=True)
    return checkpoint_file.checked(contents, ckpt_path)


def _path_of_copy(path: Path) -> Path:
    return path.parent.parent / FOLDER / path.name


@contextmanager
def _warning_of_failure(plugin: CheckpointIO, action: str) -> Iterator[None]:
    """Turn a storage's failure into a warning, as it is for the run's own checkpoints."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        log.warning(f"{type(plugin).__name__} could not {action}: {first_line(error)}.")
