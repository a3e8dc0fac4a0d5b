"""`sequence.json`, and where a sequence keeps each task's run."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_ft.common.errors import UsageError
from lit_ft.common.files import file_name, write_text
from lit_ft.metrics.sequence import Average, BackwardTransfer, Forgetting, ForwardTransfer

NAME = "sequence.json"
VERSION = 1
FIGURES = {
    "average": Average,
    "backward_transfer": BackwardTransfer,
    "forward_transfer": ForwardTransfer,
    "forgetting": Forgetting,
}


def run_folder(folder: Path, tasks: Sequence[str], row: int) -> Path:
    """Of the model after `row` tasks."""
    return folder / "tasks" / f"{row}-{file_name(tasks[row - 1]) if row else 'start'}"


def figures(scores: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """A figure that needs more tasks than have been trained on is None."""
    found = {}
    for name, kind in FIGURES.items():
        metric = kind()
        for row in scores:
            metric.update(row)
        value = float(metric.compute()) if scores else math.nan
        found[name] = None if math.isnan(value) else value
    return found


def write(folder: Path, sequence: dict[str, Any]) -> None:
    write_text(folder / NAME, json.dumps({"version": VERSION, **sequence}, indent=1) + "\n")


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    try:
        sequence = json.loads(path.read_text(encoding="utf-8"))
        version = sequence.pop("version")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}).") from None
    if version > VERSION:
        raise UsageError(f"{path} has format version {version}, from a newer lit-ft. Upgrade.")
    return sequence
