"""Saves and loads a run's state, sharded or not. Nothing else knows how a checkpoint lies on disk."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.common.files import NoRoom, atomic
from lit_ft.parallel import Backend


@dataclass
class Checkpointer:
    """The checkpoints of one run's folder. All ranks call each method together."""

    folder: Path
    backend: Backend

    def save(self, step: int, state: dict[str, Any]) -> bool:
        """Write nested state, which may hold `Shard`s. A save that fails costs the run nothing but its checkpoint."""
        return self.backend.on_rank_zero(
            self._write, checkpoint_file.path_for(self.folder, step), self.backend.gather(state)
        )

    @staticmethod
    def _write(path: Path, state: dict[str, Any]) -> bool:
        try:
            checkpoint_file.write(path, state)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, NoRoom) else f"Could not write {path}: {first_line(error)}."
            log.warning(f"{cause} Earlier checkpoints are untouched.")
            return False
        return True

    def newest(self, up_to: int) -> Checkpoint | None:
        path = self.backend.on_rank_zero(checkpoint_file.newest_whole, self.folder, up_to)
        return None if path is None else Checkpoint.open(path)

    def steps(self) -> list[int]:
        return self.backend.on_rank_zero(checkpoint_file.saved_steps, self.folder)

    def remove(self, steps: Collection[int]) -> None:
        for step in steps if self.backend.rank == 0 else ():
            checkpoint_file.path_for(self.folder, step).unlink()

    def take_over(self, start: Checkpoint) -> None:
        """Link the checkpoints of another run's folder, up to the one that this run starts from."""
        other = start.path.parent.parent
        for step in checkpoint_file.saved_steps(other) if self.backend.rank == 0 else ():
            source, target = (checkpoint_file.path_for(folder, step) for folder in (other, self.folder))
            if step <= start.step and not target.exists():
                with atomic(target) as draft:
                    try:
                        draft.hardlink_to(source)
                    except OSError:
                        shutil.copyfile(source, draft)
