"""`report.html` and `loss.png`, made from the run's folder alone, so a live or killed run has them too."""

import base64
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, write_text
from lit_ft.metrics.structured import Confusion, confusion
from lit_ft.processing.images import LazyImage
from lit_ft.reporting import sequence_file, summary
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History

_SAMPLES_PER_DUMP, _CONFUSION_ROWS = 6, 100_000
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters["number"] = summary.number


def write_report(folder: Path) -> Path:
    if (folder / sequence_file.NAME).is_file():
        return _write_sequence_report(folder)
    if not any((folder / name).is_file() for name in ("run.json", "metrics.csv")):
        raise UsageError(f"{folder} holds no run: it has no metrics.csv.")
    from lit_ft.reporting import plots  # matplotlib takes a while to import

    run, history = read_run(folder), History.of_run(folder)
    steps = history.steps
    loss = plots.loss_figure(steps)
    with atomic(folder / "loss.png") as draft:
        draft.write_bytes(plots.render(loss, "png"))
    config = folder / "config.yaml"
    page = _TEMPLATES.get_template("report.html.jinja").render(
        name=folder.resolve().name,
        run=run,
        last_step=int(steps[-1]["step"]) if steps else 0,
        skipped=[int(row["step"]) for row in steps if row.get("train/skipped")],
        scores=summary.before_and_after(history, run.get("exported_step")),
        tests={
            name[5:]: value
            for row in history.rows
            for name, value in row.items()
            if name.startswith("test/") and name != "test/loss"
        },
        figures=[_data_uri(plots.render(figure, "svg")) for figure in (loss, plots.detail_figure(steps))],
        findings=summary.findings(run, history),
        confusions=[_data_uri(plots.render(plots.confusion_figure(*one), "svg")) for one in _confusions(folder)],
        samples=[{**row, "prompt": _asked(row)} for row in (*run.get("samples", []), *_dumped(folder))],
        config=config.read_text(encoding="utf-8") if config.exists() else None,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _write_sequence_report(folder: Path) -> Path:
    from lit_ft.reporting import plots

    sequence, config = sequence_file.read(folder), folder / "config.yaml"
    figure = plots.sequence_figure(sequence["tasks"], sequence["scores"], sequence["metric"])
    with atomic(folder / "sequence.png") as draft:
        draft.write_bytes(plots.render(figure, "png"))
    page = _TEMPLATES.get_template("sequence.html.jinja").render(
        name=folder.resolve().name,
        sequence=sequence,
        figure=_data_uri(plots.render(figure, "svg")),
        figures={name: sequence[name] for name in sequence_file.FIGURES},
        runs=[
            sequence_file.run_folder(Path(), sequence["tasks"], row).as_posix()
            for row in range(len(sequence["scores"]))
        ],
        config=config.read_text(encoding="utf-8") if config.exists() else None,
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _dumped(folder: Path) -> list[dict[str, Any]]:
    samples = []
    for path in sorted((folder / "predictions").glob("*.jsonl")):
        with path.open(encoding="utf-8") as lines:
            samples += [{"set": path.stem, **json.loads(line)} for line in itertools.islice(lines, _SAMPLES_PER_DUMP)]
    return [{**row, "thumbnails": [LazyImage(path).thumbnail() for path in row.get("images", ())]} for row in samples]


def _asked(row: dict[str, Any]) -> str:
    """A dialogue without its template's tokens."""
    if not (messages := row.get("input")):
        return row["prompt"]
    named = len(messages) > 1
    return "\n".join(f"{message['role']}: " * named + str(message.get("content") or "") for message in messages)


def _confusions(folder: Path) -> Iterator[tuple[str, Confusion]]:
    """For each file of predictions whose targets are a few labels, or calls of a few functions."""

    def pair(row: dict[str, Any]) -> tuple[str, str]:
        if row.keys() & {"tools", "target_calls"}:
            wanted, found = (
                sorted(call["name"] for call in row.get(key, [])) for key in ("target_calls", "tool_calls")
            )
            return ", ".join(wanted) or "no call", ", ".join(found) or "no call"
        return row.get("target_answer", row["target"]).strip(), row.get("answer", row["prediction"]).strip()

    for path in sorted((folder / "predictions").glob("*.jsonl")):
        with path.open(encoding="utf-8") as lines:
            rows = map(json.loads, itertools.islice(lines, _CONFUSION_ROWS))
            if counts := confusion(pair(row) for row in rows if "target" in row):
                yield path.stem, counts


def _data_uri(svg: bytes) -> str:
    """As an image, the SVG can run nothing."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
