"""How each score of a run has changed, with its uncertainty, and whether the result is worse than what came before."""

import math
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lit_ft.metrics.intervals import Estimate, change_between, mean_of
from lit_ft.reporting import rewards, row_scores
from lit_ft.reporting.folder import RunInfo
from lit_ft.reporting.history import History, Record
from lit_ft.reporting.row_scores import RowScore

HIGHER_IS_BETTER = {
    **dict.fromkeys(["reward", "accuracy_norm", "accuracy", "reward_accuracy", "correlation"], True),
    **dict.fromkeys(["call_arguments", "json_match", "exact_match", "rouge_l"], True),
    "loss": False,
    **dict.fromkeys(["macro_f1", "micro_f1", "rank_correlation", "token_accuracy", "reward_margin"], True),
    **dict.fromkeys(["call_function", "call_valid", "json_valid", "no_call_when_none_is_due"], True),
    **dict.fromkeys(["perplexity", "divergence", "mean_absolute_error", "calibration_error", "no_label"], False),
}
"""The direction of each score that has one, from the score that users care about most to the least."""
_DECIDING_SCORES = list(HIGHER_IS_BETTER)[: list(HIGHER_IS_BETTER).index("loss") + 1]
STAGE_NAMES = {"val": "validation", "test": "test"}
_HUGE = 1e5


class Table(NamedTuple):
    """A table of texts, for the console, a page or a tracker."""

    columns: list[str]
    rows: list[list[str]]


class ScoreChange(NamedTuple):
    """One score of one set, before and after."""

    stage: str
    """`val` or `test`."""
    set_name: str
    score: str
    start: float | None
    """The earlier value, if it was measured on the same rows."""
    final: float
    rows: int | None = None
    uncertainty: Estimate | None = None
    """The change with its interval, or without a `start` the final value with its own. None if that can't be told."""

    @property
    def is_better(self) -> bool | None:
        """Whether the score has got better or worse, or None if it has no direction or has stayed within the noise."""
        if self.start is None or self.score not in HIGHER_IS_BETTER:
            return None
        if math.isfinite(self.start) != math.isfinite(self.final):
            return math.isfinite(self.final)
        if self.uncertainty is None or not self.uncertainty.excludes_zero:
            return None
        return (self.uncertainty.value > 0) == HIGHER_IS_BETTER[self.score]

    @property
    def set_title(self) -> str:
        """The set's stage and name, such as `test banking`. A set without a name of its own has that of its stage."""
        stage = STAGE_NAMES[self.stage]
        return stage if self.set_name == self.stage else f"{stage} {self.set_name}"

    def format(self, value: float | None, sign: str = "") -> str:
        """Format a value with the digits that mean something for this score."""
        margin = self.uncertainty.margin if self.uncertainty else math.nan
        return format_value(value, Estimate(value or 0, margin).decimals, sign)

    @property
    def change_text(self) -> str:
        """The change and its 95% interval, such as `-0.06 ± 0.11`."""
        if self.start is None:
            return ""
        change = self.format(self.final - self.start, sign="+")
        return change + format_margin(self.uncertainty)

    @property
    def final_text(self) -> str:
        """The final value, which has an interval of its own if there is no change to show."""
        margin = format_margin(self.uncertainty) if self.start is None else ""
        return self.format(self.final) + margin

    @property
    def verdict(self) -> str:
        """A word or three on the change, or none where nothing can be said."""
        if self.is_better is not None:
            return "better" if self.is_better else "worse"
        if self.start is None or self.uncertainty is None or self.uncertainty.excludes_zero:
            return ""
        if self.uncertainty.margin == 0:
            return "the same"
        return "within the noise" if math.isfinite(self.uncertainty.margin) else ""


def format_value(value: float | None, decimals: int, sign: str = "") -> str:
    """Format a score with so many decimals, in scientific notation if it is huge, or as nothing for None."""
    if value is None:
        return ""
    return f"{value:{sign}z.{decimals}f}" if abs(value) < _HUGE else f"{value:{sign}.1e}"


def format_margin(estimate: Estimate | None, decimals: int | None = None) -> str:
    """Format the ` ± 0.11` after a value. Rows that all agree say nothing about the spread, so 0 is left out."""
    if estimate is None or not 0 < estimate.margin < math.inf:
        return ""
    return f" ± {format_value(estimate.margin, estimate.decimals if decimals is None else decimals)}"


def compare(stage: str, name: str, before: RowScore | None, after: RowScore) -> ScoreChange:
    """Return the change of the score `<set>/<score>`. A `before` on other rows or of another loss is left out."""
    set_name, _, score = name.rpartition("/")
    if before is None or before.basis != after.basis:
        uncertainty = None if after.row_values is None else mean_of(after.row_values)
        return ScoreChange(stage, set_name, score, None, after.value, after.rows, uncertainty)

    uncertainty = None
    earlier, later = before.row_values, after.row_values
    if earlier is not None and later is not None and len(earlier) == len(later):
        uncertainty = change_between(earlier, later)
    return ScoreChange(stage, set_name, score, before.value, after.value, after.rows, uncertainty)


def result_scores(folder: Path | None, history: History, stage: str, step: int | None) -> dict[str, RowScore]:
    """Return a stage's scores of the weights after `step`, or after the last step, by `<set>/<score>`.

    Without a validation at that step, the last one serves. A score of which the folder has no rows, as in a run of an
    earlier release, has a count of 0 and no basis.
    """
    if stage == "val" and history.fit_records:
        records = [record for record in history.fit_records if "val/loss" in record]
        records = [record for record in records if record["step"] == step][-1:] or records[-1:]
    else:
        last_step = history.fit_records[-1]["step"] if history.fit_records else 0
        records = [record for record in history.records if record["step"] == (last_step if step is None else step)]
    return _with_rows(folder, stage, records)


def _with_rows(folder: Path | None, stage: str, records: Sequence[Record]) -> dict[str, RowScore]:
    """Return the scores of each set in some records of one step, with their rows if the folder still has those."""
    merged = {name: value for record in records for name, value in record.items()}
    stored = row_scores.read(folder, stage, int(merged["step"])) if folder and records else {}
    scores = {}
    for full_name, value in merged.items():
        name = full_name.removeprefix(f"{stage}/")
        if name != full_name and "/" in name and not rewards.repeats_reward(full_name, merged):
            is_stored = name in stored and stored[name].has_value(value)
            scores[name] = stored[name] if is_stored else RowScore(value, 0, "", None)
    return scores


def changes_of_run(folder: Path | None, history: History, step: int | None) -> list[ScoreChange]:
    """Return each test and validation set's scores for the starting model and for the weights after `step`."""
    changes = []
    for stage in ("test", "val"):
        candidates = history.fit_records[:1] if stage == "val" else history.records
        start = _with_rows(
            folder, stage, [record for record in candidates if record["step"] == 0 and history.fit_records]
        )
        for name, final in result_scores(folder, history, stage, step).items():
            before = start.get(name)
            if before is not None and not (before.basis and final.basis):  # then only their names say that they match
                before = before._replace(basis=final.basis, row_values=None)
            changes.append(compare(stage, name, before, final))
    return changes


def deciding_changes(changes: Iterable[ScoreChange]) -> list[ScoreChange]:
    """Return for each set that has got better or worse the most important of the scores that show it."""
    by_set: dict[tuple[str, str], ScoreChange] = {}
    telling = [change for change in changes if change.score in _DECIDING_SCORES and change.is_better is not None]
    for change in sorted(telling, key=lambda change: _DECIDING_SCORES.index(change.score)):
        by_set.setdefault((change.stage, change.set_name), change)
    return list(by_set.values())


def describe_losses(changes: Iterable[ScoreChange]) -> list[str]:
    """Return a warning for each set on which the result is worse than the starting model."""
    return [
        f"Warning: on the {STAGE_NAMES[change.stage]} set {change.set_name}, the result is worse than the starting "
        f"model. Its {change.score} went from {change.format(change.start)} to {change.format(change.final)}."
        for change in deciding_changes(changes)
        if not change.is_better
    ]


def table_of_changes(changes: Sequence[ScoreChange]) -> Table:
    """Return a line for each score, with its rows and any change. A column that would be empty is left out."""
    columns = {
        "set": [change.set_title for change in changes],
        "score": [change.score for change in changes],
        "rows": [f"{change.rows:,}" if change.rows else "" for change in changes],
        "start": [change.format(change.start) for change in changes],
        "final": [change.final_text for change in changes],
        "change": [change.change_text for change in changes],
        "": [change.verdict for change in changes],
    }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    if "start" not in filled:
        filled["value"] = filled.pop("final")
    return Table(list(filled), [list(row) for row in zip(*filled.values(), strict=True)])


def describe_best_step(folder: Path, run: RunInfo) -> list[str]:
    """Return a sentence on an earlier step that scored better than the result, with the command that exports it."""
    best = run.get("best")
    if not best or best["step"] == best["result_step"] or best["result_value"] is None:
        return []

    stage, _, name = best["score"].partition("/")
    earlier, result = (row_scores.read(folder, stage, step).get(name) for step in (best["step"], best["result_step"]))
    change = ScoreChange(stage, "", name, best["value"], best["result_value"])
    if earlier is not None and result is not None and earlier.has_value(best["value"]):
        change = compare(stage, name, earlier, result)

    values = (
        f"{best['score']} of {change.format(best['value'])}, against {change.format(best['result_value'])} at the end"
    )
    if best["step"] == 0:
        return [f"No step did better than the starting model, with its {values}."]
    command = shlex.join(["lit-ft", "export", str(folder), str(folder / "best"), "--ckpt_path", "best"])
    if change.verdict in ("within the noise", "the same"):
        return [f"Step {best['step']:,} had the best {values}, which is within the noise. To export it: {command}"]
    return [f"Warning: step {best['step']:,} was better than the result, with a {values}. To export it: {command}"]
