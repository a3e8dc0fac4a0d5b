"""Writes and removes one-file checkpoints through a user's `CheckpointIO` plugin."""

from pathlib import Path

from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.parts import NestedState
from lit_ft.common.errors import UsageError
from lit_ft.common.files import remove
from lit_ft.parallel import Backend


def plugin_of(backend: Backend) -> CheckpointIO | None:
    """Return the user's plugin, or None if there is only Lightning's default.

    Of an `AsyncCheckpointIO`, it is the plugin inside. Old checkpoints may be deleted only once a save has succeeded,
    so the run itself decides what is written in the background.
    """
    plugin: CheckpointIO | None = backend.strategy.checkpoint_io
    if type(plugin) is AsyncCheckpointIO:
        plugin = plugin.checkpoint_io
    return None if type(plugin) is TorchCheckpointIO else plugin


def write(plugin: CheckpointIO, path: Path, checkpoint: NestedState) -> None:
    """Have the plugin save a checkpoint, and see to it that `path` then holds one from which the run can resume."""
    remove(path)  # after a rollback, it holds a step that has been undone
    path.parent.mkdir(parents=True, exist_ok=True)
    plugin.save_checkpoint(checkpoint, str(path))

    if not path.exists():  # the plugin keeps its checkpoints elsewhere
        checkpoint_file.write(path, checkpoint)
    elif damage := checkpoint_file.find_damage(path):
        raise UsageError(
            f"lit-ft can't resume from what {type(plugin).__name__} wrote to {path} ({damage}). Have the plugin write "
            "that file with torch.save, or set trainer.enable_checkpointing=false and call trainer.save_checkpoint."
        )
