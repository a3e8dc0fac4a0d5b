"""Keeping the row values of a run's scores in its folder, with what each was measured on."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from lit_ft.data.sets import SequenceSet
from lit_ft.reporting import row_scores
from lit_ft.reporting.row_scores import RowScore, RowScores
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.record import settings_of
from lit_ft.training.run import Run

_SCALED_BY_SETTINGS = ("loss", "reward_margin", "divergence")
"""The scores whose size depends on the objective's settings, such as DPO's `beta`."""


def scores_with_rows(run: Run, stage: str) -> RowScores:
    """Return the scores of the validation or test that has just ended, each with its rows and its basis."""
    sets = {data.name: data for data in run.data.sets.get(stage, [])}
    scores = {}
    for name, (value, row_values) in run.module.evaluation.measured.items():
        set_name = name.rpartition("/")[0]
        scored_sets = [
            data for data in sets.values() if data.name == set_name or (not set_name and data.in_overall_loss)
        ]
        rows = sum(data.row_count for data in scored_sets) if row_values is None else len(row_values)
        scores[name] = RowScore(value, rows, _basis(run, name, scored_sets, rows), row_values)
    return scores


def _basis(run: Run, name: str, sets: list[SequenceSet], rows: int) -> str:
    """Return a hash of what a score is of. Two models' scores with the same hash can be compared."""
    if not sets:  # a user's own loaders, of whose rows nothing is known
        return ""
    objective, evaluation = run.module.objective, run.module.evaluation
    set_name, _, score = name.rpartition("/")
    facts: list[object] = [[data.rows_fingerprint for data in sets], rows]
    if name in evaluation.token_scores:
        facts.append([data.fingerprint for data in sets])

    is_of_objective = any(data.kind == objective.rows for data in sets)
    is_cross_entropy = any(f"{data.name}/perplexity" in evaluation.measured for data in sets)
    if is_of_objective and score in _SCALED_BY_SETTINGS and not (score == "loss" and is_cross_entropy):
        facts += [type(objective).__name__, settings_of(objective)]
    if objective.has_rewards and score.startswith("reward"):
        facts.append([getattr(objective, option, None) for option in ("reward_weights", "temperature")])
        facts.append([other for other in evaluation.measured if other.startswith(f"{set_name}/reward_")])
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


def write_row_scores(run: Run, stage: str, step: int) -> None:
    """Write the scores that have just been measured. Of a fit's validations, only those that may be compared stay."""
    with suppress(OSError):  # training goes on, and `metrics.csv` has its own warning
        row_scores.write(run.folder, stage, step, scores_with_rows(run, stage))
        if run.is_fit and stage == "val":
            checkpoints = checkpoints_of(run)
            best_and_needed = [checkpoints.best_step, *checkpoints.needed] if checkpoints else []
            row_scores.keep_only(run.folder, stage, [0, step, *best_and_needed])


def copy_row_scores(source: Path, target: Path, last_step: int) -> None:
    """Copy another run's scores up to a step, for a run that resumes from it in a new folder."""
    for path in (source / row_scores.FOLDER).glob("*.safetensors"):
        copy = target / row_scores.FOLDER / path.name
        step = path.stem.rpartition("-")[2]
        if step.isdecimal() and int(step) <= last_step and not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
