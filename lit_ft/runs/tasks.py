"""The tasks of a task sequence: folders with `train.*`, `test.*` and perhaps `val.*`."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.data.io.folders import split_files
from lit_ft.data.io.sources import Source


@dataclass
class Task:
    """A named folder of data, with files for each stage: `train`, `test` and perhaps `val`."""

    name: str
    folder: Path

    def has(self, stage: str) -> bool:
        """Return whether the folder has a data file for `stage`."""
        return bool(split_files(self.folder, stage))

    def files(self, stage: str) -> list[str]:
        """Return the paths of the folder's data files for `stage`."""
        return [str(path) for path in split_files(self.folder, stage)]

    def as_set(self) -> dict[str, str]:
        """Return the task as a map from name to folder, which `data.train` and `data.val` take as one named set."""
        return {self.name: str(self.folder)}

    def digest(self, score_on: str) -> str:
        """Return a short hash of the files that are trained on and scored, to notice later that they have changed.

        `score_on` is the stage whose files are scored, `test` or `val`.
        """
        sources = [Source(self.name, split_files(self.folder, stage)) for stage in ("train", score_on)]
        fingerprints = " ".join(source.fingerprint() for source in sources)
        return hashlib.sha256(fingerprints.encode()).hexdigest()[:16]


def find_tasks(folders: Sequence[str | Path] | Mapping[str, str | Path], score_on: str) -> list[Task]:
    """Return a task for each folder, after checking that it has files for `train` and for the stage `score_on`.

    A task is named after its folder, unless `folders` is a map from name to folder.
    """
    if isinstance(folders, str | Path) or not folders:
        raise UsageError("A sequence needs a list of task folders, as in --tasks '[first, second]'.")
    named_folders: Iterable[tuple[str | None, str | Path]]
    named_folders = folders.items() if isinstance(folders, Mapping) else [(None, folder) for folder in folders]

    tasks: list[Task] = []
    for name, typed_path in named_folders:
        folder = Path(typed_path).expanduser().resolve()
        if not folder.is_dir():
            raise UsageError(
                f"The task {typed_path} is not a folder. A task is a folder with train.* and test.* files."
            )
        task = Task(str(name or folder.name), folder)
        for stage in ("train", score_on):
            if not task.has(stage):
                raise UsageError(f"The task {typed_path} has no {stage} file, such as {stage}.jsonl.")
        if any(earlier.name == task.name for earlier in tasks):
            raise UsageError(f"Two tasks are called {task.name!r}. Name them: {{first: ..., second: ...}}.")
        tasks.append(task)
    return tasks
