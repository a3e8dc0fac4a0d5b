"""The tasks of a sequence: folders with `train.*`, `test.*` and perhaps `val.*`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.data.io.folders import split_files
from lit_ft.data.io.sources import Source


@dataclass
class Task:
    name: str
    folder: Path

    def has(self, stage: str) -> bool:
        return bool(split_files(self.folder, stage))

    def files(self, stage: str) -> list[str]:
        return [str(path) for path in split_files(self.folder, stage)]

    def as_set(self) -> dict[str, str]:
        return {self.name: str(self.folder)}

    def digest(self, score_on: str) -> str:
        sources = (Source(self.name, split_files(self.folder, stage)) for stage in ("train", score_on))
        return hashlib.sha256(" ".join(source.fingerprint() for source in sources).encode()).hexdigest()[:16]


def find_tasks(given: Sequence[str | Path] | Mapping[str, str | Path], score_on: str) -> list[Task]:
    if isinstance(given, str | Path) or not given:
        raise UsageError("A sequence needs a list of task folders, as in --tasks '[first, second]'.")
    named = given.items() if isinstance(given, Mapping) else [(None, folder) for folder in given]
    tasks: list[Task] = []
    for name, place in named:
        folder = Path(place).expanduser().resolve()
        if not folder.is_dir():
            raise UsageError(f"The task {place} is not a folder. A task is a folder with train.* and test.* files.")
        task = Task(str(name or folder.name), folder)
        for stage in ("train", score_on):
            if not task.has(stage):
                raise UsageError(f"The task {place} has no {stage} file, such as {stage}.jsonl.")
        if any(other.name == task.name for other in tasks):
            raise UsageError(f"Two tasks are called {task.name!r}. Name them: {{first: ..., second: ...}}.")
        tasks.append(task)
    return tasks
