"""What a user is shown when a run ends."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lit_ft.console import count, table
from lit_ft.record.folder import read_run
from lit_ft.record.history import History, Row

_SAMPLE_SETS = 3
_SAMPLES_PER_SET = 4
_SAMPLE_TOKENS = 48


def sample_predictions(trainer: Any) -> list[dict[str, Any]]:
    """Answers to a few validation rows, or training rows if there are none. All ranks call this together."""
    assert isinstance(trainer, Trainer)
    module: Any = trainer.lightning_module
    data = trainer.datamodule  # type: ignore[attr-defined]
    samples, limit = [], min(_SAMPLE_TOKENS, module.generation["max_new_tokens"])
    for one in (data.sets["val"] or data.sets["train"])[:_SAMPLE_SETS]:
        few = one.first(_SAMPLES_PER_SET)
        batch = {**data.eval_loader(few)[0], "max_new_tokens": limit}
        with module.evaluating():
            predictions = trainer.strategy.predict_step(trainer.strategy.batch_to_device(batch), 0)
        for row in sorted(row for rows in module.verbs.from_all_ranks(predictions) for row in rows):
            thumbnails = [picture.thumbnail() for picture in few.query(row.place, 0)[1].images]
            samples.append(
                {**row._asdict(), "token_ids": None, "cut": len(row.token_ids) >= limit, "thumbnails": thumbnails}
            )
    return samples


def draw(folder: Path) -> None:
    from lit_ft.record.report import write_report  # matplotlib takes a while to import

    write_report(folder)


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
    return "\n".join([*lines, f"Model:  {folder / 'model'}", f"Report: {folder / 'report.html'}"])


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
