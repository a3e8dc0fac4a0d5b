"""Summarise a run in text: its scores, its warnings and its cost, for the console, the report and the model card.

Drift is the KL divergence of the trained model from the starting one on general prompts, and so a measure of
forgetting. A leaked row is a validation row that is also in the training data.
"""

from pathlib import Path
from typing import NamedTuple

from lit_ft.common.console import format_count, format_table
from lit_ft.reporting import rewards
from lit_ft.reporting.folder import RunInfo, read_run
from lit_ft.reporting.history import History, Record

LARGE_DRIFT = 0.1
"""The KL divergence from the starting model, in nats a token, above which answers to general prompts visibly change."""

# A run has diverged if its loss has grown both by this factor and by this amount.
_DIVERGED_FACTOR = 2
_DIVERGED_RISE = 3
# One step's training loss is noisy, so the start and the end are each judged by a few steps.
_FIRST_STEPS = 3
_LAST_STEPS = 5
_SHORT_RUN_STEPS = 10  # up to this length, the start is the first step alone


class ScoreChange(NamedTuple):
    """One score of one validation set, before and after training."""

    set_name: str
    score: str
    """The score's name, such as `loss`."""
    start: float | None
    """The starting model's value, if it was measured."""
    final: float


def before_and_after(history: History, exported_step: int | None) -> list[ScoreChange]:
    """Return each validation set's scores for the starting model and for the exported one.

    `exported_step` is the step of the exported weights, or None if they are the run's last. If no validation was run
    at that step, the last validation is used. A set that rewards score has no loss here, since that only repeats its
    reward.
    """
    validations = [record for record in history.fit_records if "val/loss" in record]
    if not validations:
        return []
    start = validations[0] if validations[0]["step"] == 0 else {}
    final = next((record for record in reversed(validations) if record["step"] == exported_step), validations[-1])

    changes = []
    for name, value in final.items():
        is_of_one_set = name.startswith("val/") and name.count("/") > 1  # `val/<set>/<score>`
        if is_of_one_set and not rewards.repeats_reward(name, final):
            set_name, _, score = name.removeprefix("val/").rpartition("/")
            changes.append(ScoreChange(set_name, score, start.get(name), value))
    return changes


def format_fit_summary(folder: Path) -> str:
    """Return the text that the console shows at the end of the fit whose files are in `folder`."""
    run = read_run(folder)
    history = History.from_run_folder(folder)
    outcome = f"{run['status']}, and diverged" if _diverged_loss(run, history) else run["status"]
    lines = [f"Run {outcome}."]
    if num_skipped := sum(record.get("train/skipped", 0) for record in history.records):
        lines.append(f"{format_count(int(num_skipped), 'step')} skipped, because the loss or gradient was not finite.")

    if changes := before_and_after(history, run["exported_step"]):
        cells = [[f"{set_name} {score}", number(start), number(final)] for set_name, score, start, final in changes]
        lines.append(format_table(["validation", "start", "final"], cells))
    elif losses := [record["train/loss"] for record in _steps_with_a_loss(history)]:
        lines.append(f"Training loss went from {number(losses[0])} to {number(losses[-1])}.")

    lines += findings(run, history)
    if run.get("cost"):
        lines.append(_describe_cost(run["cost"]))
    lines += [f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"]
    return "\n".join(lines)


def findings(run: RunInfo, history: History) -> list[str]:
    """Return sentences on what a user should know of the result: its reward, drift, divergence and leaked rows."""
    sentences = rewards.describe_training(history, run.get("exported_step"))
    if drift := run.get("drift"):
        sentences.append(_describe_drift(drift["value"]))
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


def _describe_drift(drift: float) -> str:
    """Return a reassurance or a warning about how far the model has moved from the starting one on general prompts."""
    amount = f"(drift {drift:.3f} nats a token)"
    if drift <= LARGE_DRIFT:
        return f"General behaviour is close to the starting model's {amount}."
    return (
        f"Warning: the model's general behaviour has moved far {amount}, so it has probably lost abilities. The "
        "report shows its answers before and after. To keep them, add `-c keep`, or export with `--blend 0.5`."
    )


def _diverged_loss(run: RunInfo, history: History) -> tuple[float, float] | None:
    """Return the first and last value of a validation or training loss that ended far above its start, or None.

    The training loss is not judged if the exported weights come from a checkpoint, which may precede its rise.
    """
    changes = before_and_after(history, run.get("exported_step"))
    losses = [(start, final) for _, score, start, final in changes if score == "loss" and start is not None]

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


def format_score_table(scores: dict[str, float]) -> str:
    """Return scores named `<stage>/<set>/<score>` as a text table, with a line for each set."""
    sets = by_set(scores)
    columns = list(dict.fromkeys(score for set_scores in sets.values() for score in set_scores))
    cells = [[name, *(number(set_scores.get(score)) for score in columns)] for name, set_scores in sets.items()]
    return format_table(["set", *columns], cells)


def number(value: float | None) -> str:
    """Format a score for a table: with four decimals, in scientific notation if it is huge, or as nothing for None."""
    if value is None:
        return ""
    return f"{value:.4f}" if abs(value) < 1e5 else f"{value:.3g}"
