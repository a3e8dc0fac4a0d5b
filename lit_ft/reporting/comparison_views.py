"""A comparison of runs as text for the console, as JSON, and as one HTML page."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lit_ft.common.console import escape_control_characters, format_count, format_table
from lit_ft.common.files import write_text
from lit_ft.metrics.intervals import Estimate
from lit_ft.reporting import report
from lit_ft.reporting.changes import HIGHER_IS_BETTER, STAGE_NAMES, Table, format_margin, format_value
from lit_ft.reporting.comparison import ComparedRun, Comparison, Ranking
from lit_ft.reporting.folder import JsonObject

_MOST_OPTION_CHARACTERS = 48
_MOST_ANSWERS_READ = 20_000  # of each file
_ANSWERS_SHOWN = 30


class AnsweredRow(NamedTuple):
    """One row with the answer of each run that has one, by the run's name."""

    set_name: str
    row: JsonObject
    answers: dict[str, str]

    @property
    def distinct_answers(self) -> int:
        """How many different answers the runs give."""
        return len({answer.strip() for answer in self.answers.values()})


def as_text(comparison: Comparison) -> str:
    """Return the table of the runs, and for each set their ranking by its most important score."""
    paragraphs = [format_table(*_table_of_runs(comparison, _MOST_OPTION_CHARACTERS))]
    for ranking in comparison.main_rankings:
        paragraphs.append(f"{_title(ranking)}:\n{format_table(*_table_of_ranking(ranking))}")
    return escape_control_characters("\n\n".join([*paragraphs, *comparison.notes]))


def as_json(comparison: Comparison) -> str:
    """Return the runs and all the rankings as JSON, with null for what is unknown or not finite."""

    def interval(estimate: Estimate | None) -> list[float] | None:
        is_known = estimate is not None and math.isfinite(estimate.value + estimate.margin)
        return [estimate.value - estimate.margin, estimate.value + estimate.margin] if estimate and is_known else None

    runs = [
        {"name": run.name, "folder": str(run.folder), "status": run.info.get("status"), **run.figures}
        | {"options": {name: run.options.get(name) for name in comparison.differing_options}}
        for run in comparison.runs
    ]
    rankings = []
    for stage, set_name, score, rows, places in comparison.rankings:
        ranked = [
            {
                "run": run,
                "value": estimate.value,
                "interval": interval(estimate),
                "change_from_first": change and change.final - (change.start or 0),
                "change_interval": interval(change and change.uncertainty),
                "verdict": (change and change.verdict) or None,
            }
            for run, estimate, change in places
        ]
        rankings.append({"stage": stage, "set": set_name, "score": score, "rows": rows, "runs": ranked})

    contents = {"runs": runs, "rankings": rankings, "notes": comparison.notes}
    with_nulls = json.loads(json.dumps(contents, default=str), parse_constant=lambda _: None)
    return json.dumps(with_nulls, indent=1)


def write_page(comparison: Comparison, path: Path) -> None:
    """Write the page with the tables, the curves overlaid, and the answers side by side."""
    from lit_ft.reporting import plots  # matplotlib takes a while to import

    histories = {run.name: run.history.fit_records for run in comparison.runs if run.history.fit_records}
    curves = [
        (panel.title, report.to_data_uri(plots.overlay_figure(histories, panel)))
        for panel in plots.overlay_panels(histories)
    ]
    answered = _answered_rows(comparison.runs)
    main_rankings = comparison.main_rankings
    page = report.render(
        "comparison.html.jinja",
        run_name=f"{len(comparison.runs)} runs",
        runs=_table_of_runs(comparison),
        notes=comparison.notes,
        main_rankings=[(_title(entry), _table_of_ranking(entry)) for entry in main_rankings],
        other_rankings=[
            (_title(entry), _table_of_ranking(entry)) for entry in comparison.rankings if entry not in main_rankings
        ],
        curves=curves,
        answered=sorted(answered, key=lambda row: -row.distinct_answers)[:_ANSWERS_SHOWN],
        answered_count=len(answered),
        disagreements=sum(row.distinct_answers > 1 for row in answered),
    )
    write_text(path, page)


def _table_of_runs(comparison: Comparison, most_characters: int | None = None) -> Table:
    """Return a line for each run, with the options that differ and its figures. A figure that none has is left out."""
    formats = {
        "steps": ("steps", "{:,}".format),
        "best_step": ("best step", "{:,}".format),
        "drift": ("drift", "{:.3f}".format),
        "seconds": ("time", _format_duration),
        "peak_bytes": ("memory", lambda value: f"{value / 1e9:.1f} GB"),
    }
    options = comparison.differing_options
    figures = [name for name in formats if any(run.figures[name] is not None for run in comparison.runs)]
    rows = []
    for run in comparison.runs:
        values = [_format_option(run.options.get(name), most_characters) if run.options else "" for name in options]
        values += ["" if (value := run.figures[name]) is None else formats[name][1](value) for name in figures]
        rows.append([run.name, *values])
    return Table(["run", *options, *(formats[name][0] for name in figures)], rows)


def _format_option(value: object, most_characters: int | None) -> str:
    """Return an option's value as it would be typed, or the end of that if it is long."""
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return "…" + text[-most_characters:] if most_characters and len(text) > most_characters else text


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _title(ranking: Ranking) -> str:
    rows = f", {format_count(ranking.rows, 'row')}" if ranking.rows else ""
    return f"{ranking.score} on the {STAGE_NAMES[ranking.stage]} set {ranking.set_name}{rows}"


def _table_of_ranking(ranking: Ranking) -> Table:
    """Return each run's score with its 95% interval, and its change from the first run's."""
    changes = [place.against_first for place in ranking.places if place.against_first is not None]
    estimates = [change.uncertainty for change in changes if change.uncertainty and change.uncertainty.margin > 0]
    decimals = max((estimate.decimals for estimate in estimates), default=ranking.places[0].score.decimals)

    rows = []
    for run, score, change in ranking.places:
        rows.append([run, format_value(score.value, decimals) + format_margin(score, decimals)])
        if changes:
            rows[-1] += ["", ""] if change is None else [change.change_text, change.verdict]
    first = "the best" if ranking.score in HIGHER_IS_BETTER else "the first"
    return Table(["run", ranking.score, *([f"against {first}", ""] if changes else [])], rows)


def _answered_rows(runs: Sequence[ComparedRun]) -> list[AnsweredRow]:
    """Return the rows that two runs or more have answered: in their predictions, or else among their samples."""
    rows: dict[tuple[str, ...], JsonObject] = {}
    answers: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for run in runs:
        lines = [
            {"set": path.stem, **line}
            for path in report.prediction_files(run.folder)
            for line in report.read_predictions(path, _MOST_ANSWERS_READ)
        ]
        for line in lines or run.info.get("samples", []):
            prompt = line["text"] if "text" in line else report.readable_prompt(line)
            # An id is often only a line's number, so the prompt must match too, as far as its words go.
            key = (line["set"], str(line["id"]), " ".join(prompt.split()), str(line.get("target")))
            rows.setdefault(key, {"id": line["id"], "prompt": prompt, "target": line.get("target")})
            answers[key].setdefault(run.name, report.readable_answer(line["prediction"]))
    return [AnsweredRow(key[0], row, answers[key]) for key, row in rows.items() if len(answers[key]) > 1]
