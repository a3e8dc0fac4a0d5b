"""The files in a run's `scores/`, which hold each score row by row, so that any two can be compared on the same rows.

There is one safetensors file for each stage and step, such as `val-00000100.safetensors`. Its tensors are the row
values of `metrics/intervals.py`, by `<set>/<score>`. Its metadata has the version, and each score's value and basis.
"""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, remove

FOLDER = "scores"
VERSION = 1
_METADATA_KEY = "lit_ft_scores"


class RowScore(NamedTuple):
    """One score of one set."""

    value: float
    rows: int
    basis: str
    """A hash of what was scored and how. Only scores with the same basis can be compared."""
    row_values: np.ndarray | None
    """It is None for a score that isn't made up of its rows' own, such as a user's metric of a whole corpus."""

    def has_value(self, value: float) -> bool:
        """Return whether this is the score that `metrics.csv` has as `value`, and no later one of the same name."""
        return math.isclose(self.value, value, rel_tol=1e-5, abs_tol=1e-7) or not math.isfinite(value)


RowScores = dict[str, RowScore]
"""The scores of one stage at one step, by `<set>/<score>`. The loss over all sets is `loss`."""


def path_for(run_folder: Path, stage: str, step: int) -> Path:
    """Return the file of a stage, `val` or `test`, at a step."""
    return run_folder / FOLDER / f"{stage}-{step:08d}.safetensors"


def read(run_folder: Path, stage: str, step: int) -> RowScores:
    """Return a stage's scores at a step. There are none if the file is missing, as in a run of an earlier release."""
    path = path_for(run_folder, stage, step)
    try:
        with safe_open(path, "np") as file:
            metadata = json.loads(file.metadata()[_METADATA_KEY])
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return {}

    if metadata["version"] > VERSION:
        raise UsageError(f"{path} has format version {metadata['version']}, from a newer lit-ft. Upgrade.")
    described = metadata["scores"].items()
    return {name: RowScore(value, rows, basis, arrays.get(name)) for name, (value, rows, basis) in described}


def write(run_folder: Path, stage: str, step: int, scores: Mapping[str, RowScore]) -> None:
    """Add some scores to those of a stage at a step, in place of any with the same names."""
    scores = read(run_folder, stage, step) | dict(scores)
    with np.errstate(over="ignore"):
        arrays = {
            name: score.row_values.astype(np.float32) for name, score in scores.items() if score.row_values is not None
        }
    described = {name: [score.value, score.rows, score.basis] for name, score in scores.items()}
    contents = save(arrays, {_METADATA_KEY: json.dumps({"version": VERSION, "scores": described})})
    with atomic(path_for(run_folder, stage, step)) as draft:
        draft.write_bytes(contents)


def keep_only(run_folder: Path, stage: str, steps: Collection[int | None]) -> None:
    """Delete a stage's files of all other steps."""
    kept = {path_for(run_folder, stage, step) for step in steps if step is not None}
    for path in set((run_folder / FOLDER).glob(f"{stage}-*.safetensors")) - kept:
        remove(path)
