"""What a user is shown when a run ends."""

from pathlib import Path
from typing import Any

from lit_ft.common.console import count, table
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History, Row

FAR = 0.1
"""The drift from which a model's answers to general prompts visibly change."""


def before_and_after(history: History, exported_step: int | None) -> list[tuple[str, str, float | None, float]]:
    """For each validation set and score: the starting model's value, if it was measured, and the exported model's."""
    rows: list[Row] = [row for row in history.steps if "val/loss" in row]
    if not rows:
        return []
    start = rows[0] if rows[0]["step"] == 0 else {}
    final = next((row for row in reversed(rows) if row["step"] == exported_step), rows[-1])
    names = [name for name in final if name.startswith("val/") and name.count("/") > 1]
    return [(*name.removeprefix("val/").rpartition("/")[::2], start.get(name), final[name]) for name in names]


def of_fit(folder: Path) -> str:
    run, history = read_run(folder), History.of_run(folder)
    lines = [f"Run {run['status']}{', and diverged' if _divergence(run, history) else ''}."]
    if skipped := sum(row.get("train/skipped", 0) for row in history.rows):
        lines.append(f"{count(int(skipped), 'step')} skipped, because the loss or gradient was not finite.")
    scores = before_and_after(history, run["exported_step"])
    if scores:
        rows = [[f"{name} {score}", number(start), number(final)] for name, score, start, final in scores]
        lines.append(table(["validation", "start", "final"], rows))
    elif losses := [row["train/loss"] for row in history.rows if "train/loss" in row]:
        lines.append(f"Training loss went from {number(losses[0])} to {number(losses[-1])}.")
    lines += findings(run, history)
    lines += [cost(run["cost"])] if run.get("cost") else []
    return "\n".join([*lines, f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"])


def findings(run: dict[str, Any], history: History) -> list[str]:
    """What a user should know of the result, in words."""
    lines = []
    if drift := run.get("drift"):
        value = f"(drift {drift['value']:.3f} nats a token)"
        far = (
            f"Warning: the model's general behaviour has moved far {value}, so it has probably lost abilities. The "
            "report shows its answers before and after. To keep them, add `-c keep`, or export with `--blend 0.5`."
        )
        lines.append(f"General behaviour is close to the starting model's {value}." if drift["value"] <= FAR else far)
    if rose := _divergence(run, history):
        lines.append(
            f"Warning: the run diverged. Its loss went from {number(rose[0])} to {number(rose[1])}. Try a tenth of "
            "model.optim.lr, trainer.gradient_clip_val=1, or `-c restart`, which rolls back by itself."
        )
    for name, rows in run.get("leaks", {}).items():
        lines.append(
            f"Warning: the validation set {name} has {count(rows, 'row')} of the training data, "
            "so its scores flatter the model."
        )
    return lines


def _divergence(run: dict[str, Any], history: History) -> tuple[float, float] | None:
    """The first and the last value of a loss that has ended far above its start."""
    scores = before_and_after(history, run.get("exported_step"))
    losses = [(start, final) for _, score, start, final in scores if score == "loss" and start is not None]
    steps = [row["train/loss"] for row in history.rows if "train/loss" in row and not row.get("train/skipped")]
    if steps and not run.get("exported_step"):
        losses.append((max(steps[:3]) if len(steps) > 10 else steps[0], sum(steps[-5:]) / len(steps[-5:])))
    return next(((start, final) for start, final in losses if not final <= max(2 * start, start + 3)), None)


def cost(figures: dict[str, float]) -> str:
    speed = f", {figures['tokens_per_second']:,.0f} tokens a second" if "tokens_per_second" in figures else ""
    share = f" ({figures['mfu']:.0%} of the device's peak)" if "mfu" in figures else ""
    return f"Peak memory {figures['peak_bytes'] / 1e9:.1f} GB{speed}{share}."


def by_set(scores: dict[str, float]) -> dict[str, dict[str, float]]:
    sets: dict[str, dict[str, float]] = {}
    for key, value in scores.items():
        name, _, score = key.partition("/")[2].rpartition("/")
        if name:
            sets.setdefault(name, {})[score] = value
    return sets


def of_scores(scores: dict[str, float]) -> str:
    sets = by_set(scores)
    columns = list(dict.fromkeys(score for values in sets.values() for score in values))
    return table(
        ["set", *columns], [[name, *(number(values.get(c)) for c in columns)] for name, values in sets.items()]
    )


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if abs(value) < 1e5 else f"{value:.3g}"
