"""What a user is shown when a run ends."""

from pathlib import Path

from lit_ft.common.console import count, table
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History, Row


def before_and_after(history: History, exported_step: int | None) -> list[tuple[str, str, float | None, float]]:
    """For each validation set and score: the starting model's value, if it was measured, and the exported model's."""
    rows: list[Row] = [row for row in history.steps if "val/loss" in row]
    if not rows:
        return []
    start = rows[0] if rows[0]["step"] == 0 else {}
    final = next((row for row in reversed(rows) if row["step"] == exported_step), rows[-1])
    names = [name for name in final if name.startswith("val/") and name != "val/loss"]
    return [(*name.removeprefix("val/").rpartition("/")[::2], start.get(name), final[name]) for name in names]


def of_fit(folder: Path) -> str:
    run, history = read_run(folder), History.of_run(folder)
    lines = [f"Run {run['status']}."]
    if skipped := sum(row.get("train/skipped", 0) for row in history.rows):
        lines.append(f"{count(int(skipped), 'step')} skipped, because the loss or gradient was not finite.")
    scores = before_and_after(history, run["exported_step"])
    if scores:
        rows = [[f"{name} {score}", number(start), number(final)] for name, score, start, final in scores]
        lines.append(table(["validation", "start", "final"], rows))
    elif losses := [row["train/loss"] for row in history.rows if "train/loss" in row]:
        lines.append(f"Training loss went from {number(losses[0])} to {number(losses[-1])}.")
    lines += [cost(run["cost"])] if run.get("cost") else []
    return "\n".join([*lines, f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"])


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
