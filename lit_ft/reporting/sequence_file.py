"""Read and write a task sequence's `sequence.json`, and name the folders of its runs.

A task sequence trains on several tasks in turn, each as a run of its own, and scores every task after each.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from lit_ft.common.errors import UsageError
from lit_ft.common.files import safe_file_name, write_text
from lit_ft.metrics.sequence import Average, BackwardTransfer, Forgetting, ForwardTransfer
from lit_ft.reporting.folder import JsonObject

NAME = "sequence.json"
VERSION = 1
SUMMARY_METRICS = {
    "average": Average,
    "backward_transfer": BackwardTransfer,
    "forward_transfer": ForwardTransfer,
    "forgetting": Forgetting,
}
"""The continual-learning metrics that summarise the score matrix, by their key in `sequence.json`."""


def run_folder(folder: Path, tasks: Sequence[str], num_trained: int) -> Path:
    """Return the folder of the run that trained and scored the model after the first `num_trained` of the `tasks`.

    It lies within the sequence's `folder`. At 0, it holds the scoring of the starting model.
    """
    label = safe_file_name(tasks[num_trained - 1]) if num_trained else "start"
    return folder / "tasks" / f"{num_trained}-{label}"


def compute_summary_metrics(scores: Sequence[Sequence[float]]) -> dict[str, float | None]:
    """Compute the summary metrics of a score matrix, where `scores[n][t]` is task `t`'s score after `n` tasks.

    A metric that needs more tasks than have been trained on is None.
    """
    values = {}
    for name, metric_class in SUMMARY_METRICS.items():
        metric = metric_class()
        for model_scores in scores:
            metric.update(model_scores)
        value = float(metric.compute()) if scores else math.nan
        values[name] = None if math.isnan(value) else value
    return values


def write(folder: Path, sequence: Mapping[str, object]) -> None:
    """Write the folder's `sequence.json`, and add the format's version."""
    write_text(folder / NAME, json.dumps({"version": VERSION, **sequence}, indent=1) + "\n")


def read(folder: Path) -> JsonObject:
    """Return the contents of the folder's `sequence.json`, without the format's version, which is checked here."""
    path = folder / NAME
    try:
        sequence = json.loads(path.read_text(encoding="utf-8"))
        version = sequence.pop("version")
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}).") from None
    if version > VERSION:
        raise UsageError(f"{path} has format version {version}, from a newer lit-ft. Upgrade.")
    return sequence
