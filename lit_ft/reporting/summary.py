"""Summarise a run in text: its scores, its warnings and its cost, for the console, the report and the model card.

Drift is the KL divergence of the trained model from the starting one on general prompts, and so a measure of
forgetting. A leaked row is a validation row that is also in the training data.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lit_ft.common.console import format_count, format_table
from lit_ft.reporting import changes, rewards
from lit_ft.reporting.changes import ScoreChange
from lit_ft.reporting.folder import JsonObject, RunInfo, read_run
from lit_ft.reporting.history import History, Record
from lit_ft.reporting.row_scores import RowScores

LARGE_DRIFT = 0.1
"""The KL divergence from the starting model, in nats a token, above which answers to general prompts visibly change."""

# A run has diverged if its loss has grown both by this factor and by this amount.
_DIVERGED_FACTOR = 2
_DIVERGED_RISE = 3
# One step's training loss is noisy, so the start and the end are each judged by a few steps.
_FIRST_STEPS = 3
_LAST_STEPS = 5
_SHORT_RUN_STEPS = 10  # up to this length, the start is the first step alone


class _DriftMeasure(NamedTuple):
    """One of the figures of drift in `run.json`."""

    limit: float
    """The value above which the summary warns."""
    unit: str


_DRIFT_MEASURES = {
    "value": _DriftMeasure(LARGE_DRIFT, "nats a token"),
    "opening": _DriftMeasure(0.3, "at an answer's first token"),
    "after_task": _DriftMeasure(0.5, "there after a turn of the task"),
}


def format_fit_summary(folder: Path) -> str:
    """Return the text that the console shows at the end of the fit whose files are in `folder`."""
    run = read_run(folder)
    history = History.from_run_folder(folder)
    score_changes = changes.changes_of_run(folder, history, run["exported_step"])
    lines = [describe_outcome(run, history, score_changes)]
    if num_skipped := sum(record.get("train/skipped", 0) for record in history.records):
        lines.append(f"{format_count(int(num_skipped), 'step')} skipped, because the loss or gradient was not finite.")

    if score_changes:
        lines.append(format_table(*changes.table_of_changes(score_changes), text_columns=2))
    elif losses := [record["train/loss"] for record in _steps_with_a_loss(history)]:
        lines.append(f"Training loss went from {number(losses[0])} to {number(losses[-1])}.")

    lines += findings(folder, run, history, score_changes)
    if run.get("cost"):
        lines.append(_describe_cost(run["cost"]))
    lines += [f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"]
    return "\n".join(lines)


def describe_outcome(run: RunInfo, history: History, score_changes: Sequence[ScoreChange]) -> str:
    """Return how a run has ended, and say so if it diverged, or lost on some set and gained on none."""
    if _diverged_loss(run, history):
        return f"Run {run['status']}, and diverged."
    verdicts = {change.is_better for change in changes.deciding_changes(score_changes)}
    return f"Run {run['status']}{', and is worse than its starting model' if verdicts == {False} else ''}."


def findings(folder: Path, run: RunInfo, history: History, score_changes: Sequence[ScoreChange]) -> list[str]:
    """Return sentences on what a user should know: where the result is worse, its reward, drift and leaked rows."""
    sentences = [*changes.describe_losses(score_changes), *changes.describe_best_step(folder, run)]
    sentences += rewards.describe_training(history, run.get("exported_step"))
    if drift := run.get("drift"):
        sentences.append(_describe_drift(drift))
    if diverged_loss := _diverged_loss(run, history):
        start, final = diverged_loss
        sentences.append(
            f"Warning: the run diverged. Its loss went from {number(start)} to {number(final)}. Try a tenth of "
            "model.optim.lr, trainer.gradient_clip_val=1, or `-c restart`, which rolls back by itself."
        )
    for set_name, num_rows in run.get("leaks", {}).items():
        sentences.append(
            f"Warning: the validation set {set_name} has {format_count(num_rows, 'row')} of the training data, "
            "so its scores flatter the model."
        )
    return sentences


def _describe_drift(drift: JsonObject) -> str:
    """Return a reassurance about how far the model has moved on general prompts, or a warning if any figure is high."""
    measured = {name: measure for name, measure in _DRIFT_MEASURES.items() if name in drift}
    amounts = ", ".join(f"{drift[name]:.3f} {measure.unit}" for name, measure in measured.items())
    is_close = all(drift[name] <= measure.limit for name, measure in measured.items())

    if is_close:
        origin = "original" if drift.get("is_from_original") else "starting"
        return f"General behaviour is close to the {origin} model's (drift {amounts})."
    if drift.get("is_from_original"):
        return (
            f"Warning: general behaviour is still far from the original model's (drift {amounts}). "
            "Raise trainer.max_steps."
        )
    if drift["value"] <= LARGE_DRIFT:
        finding = (
            f"the model's answers to general questions begin differently (drift {amounts}), and a user will notice"
        )
    else:
        finding = f"the model's general behaviour has moved far (drift {amounts}), so it has probably lost abilities"
    return (
        f"Warning: {finding}. The report shows the answers that changed most. To keep them, add `-c keep` or raise its "
        "strength. To get them back, train on with `-c recover`, or export with `--blend 0.5`."
    )


def _diverged_loss(run: RunInfo, history: History) -> tuple[float, float] | None:
    """Return the first and last value of a validation or training loss that ended far above its start, or None.

    The training loss is not judged if the exported weights come from a checkpoint, which may precede its rise.
    """
    start_record = history.fit_records[0] if history.fit_records else {}
    losses = [
        (start_record[f"val/{name}"], score.value)
        for name, score in changes.result_scores(None, history, "val", run.get("exported_step")).items()
        if name.endswith("/loss") and f"val/{name}" in start_record
    ]

    train_losses = [record["train/loss"] for record in _steps_with_a_loss(history) if not record.get("train/skipped")]
    if train_losses and run.get("exported_step") is None:
        first_loss = max(train_losses[:_FIRST_STEPS]) if len(train_losses) > _SHORT_RUN_STEPS else train_losses[0]
        last_losses = train_losses[-_LAST_STEPS:]
        losses.append((first_loss, sum(last_losses) / len(last_losses)))

    for start, final in losses:
        limit = max(_DIVERGED_FACTOR * start, start + _DIVERGED_RISE)
        if not final <= limit:  # true for NaN too
            return start, final
    return None


def _steps_with_a_loss(history: History) -> list[Record]:
    """Return the records of the steps whose loss shows how training goes, which a policy gradient's does not."""
    return [record for record in history.records if "train/loss" in record and "train/no_signal" not in record]


def _describe_cost(cost: dict[str, float]) -> str:
    """Return a sentence with a run's peak memory and, where they were measured, its speed and MFU."""
    speed = f", {cost['tokens_per_second']:,.0f} tokens a second" if "tokens_per_second" in cost else ""
    utilization = f" ({cost['mfu']:.0%} of the device's peak)" if "mfu" in cost else ""
    return f"Peak memory {cost['peak_bytes'] / 1e9:.1f} GB{speed}{utilization}."


def by_set(scores: dict[str, float]) -> dict[str, dict[str, float]]:
    """Group scores named `<stage>/<set>/<score>` by set and then by score. Scores over all sets are left out."""
    sets: dict[str, dict[str, float]] = {}
    for name, value in scores.items():
        _, _, without_stage = name.partition("/")
        set_name, _, score = without_stage.rpartition("/")
        if set_name:
            sets.setdefault(set_name, {})[score] = value
    return sets


def format_score_table(stage: str, scores: RowScores) -> str:
    """Return the scores of a validation or a test as a text table, each with its rows and its 95% interval."""
    of_sets = [changes.compare(stage, name, None, score) for name, score in scores.items() if "/" in name]
    return format_table(*changes.table_of_changes(of_sets), text_columns=2) if of_sets else ""


def number(value: float | None) -> str:
    """Format a score for a table: with three decimals, for where its uncertainty isn't known."""
    return changes.format_value(value, 3)
