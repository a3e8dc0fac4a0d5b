"""Write `report.html` and its PNG from a run's folder alone, so that a live or killed run can have them too."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from lit_ft.common.console import escape_control_characters
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, write_text
from lit_ft.metrics.structured import Confusion, confusion
from lit_ft.processing.images import LazyImage
from lit_ft.reporting import changes, rewards, sequence_file, summary
from lit_ft.reporting.changes import Table
from lit_ft.reporting.folder import JsonObject, RunInfo, read_run
from lit_ft.reporting.history import History
from lit_ft.reporting.mistakes import Mistakes, SetMistakes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAMPLES_PER_FILE = 6
_MAX_CONFUSION_ROWS = 100_000
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(
    number=summary.number,
    printable=escape_control_characters,
    reward=rewards.format_reward,
    ranked=rewards.rank_samples,
)
_TEMPLATES.tests["signalling"] = rewards.rewards_differ


def write_report(folder: Path) -> Path:
    """Write the report of the run or the task sequence in `folder`, and return the path of its page."""
    if (folder / sequence_file.NAME).is_file():
        return _write_sequence_report(folder)
    if not any((folder / name).is_file() for name in ("run.json", "metrics.csv")):
        raise UsageError(f"{folder} holds no run: it has no metrics.csv.")
    return _write_run_report(folder)


def _write_run_report(folder: Path) -> Path:
    """Write `loss.png` and `report.html` for a single run, and return the path of the page."""
    from lit_ft.reporting import plots  # matplotlib takes a while to import

    run = read_run(folder)
    history = History.from_run_folder(folder)
    steps = history.fit_records
    score_changes = changes.changes_of_run(folder, history, run.get("exported_step"))
    main_panel = plots.main_panel(steps)
    main_figure = plots.panel_figure(steps, main_panel, is_main=True)
    with atomic(folder / "loss.png") as draft:
        draft.write_bytes(plots.render(main_figure, "png"))

    if "score_head" in run:
        samples = []
        mistakes = _mistakes_of_classifier(folder, run)
        confusions = [(name, _as_confusion(of_set)) for name, of_set in mistakes.items() if of_set["confusion"]]
    else:
        samples = _samples_of(folder, run)
        mistakes = {}
        confusions = list(_confusions(folder))
    return _write_page(
        folder,
        "report.html.jinja",
        run=run,
        last_step=int(steps[-1]["step"]) if steps else 0,
        skipped_steps=[int(record["step"]) for record in steps if record.get("train/skipped")],
        outcome=run.get("status") and summary.describe_outcome(run, history, score_changes),
        scores=score_changes and changes.table_of_changes(score_changes),
        findings=summary.findings(folder, run, history, score_changes),
        main_title=main_panel.title,
        main_image=to_data_uri(main_figure),
        details=[(panel.title, to_data_uri(plots.panel_figure(steps, panel))) for panel in plots.detail_panels(steps)],
        confusion_images=[to_data_uri(plots.confusion_figure(name, counts)) for name, counts in confusions],
        mistakes=mistakes,
        samples=[{**sample, "prompt": readable_prompt(sample)} for sample in samples],
    )


def _write_sequence_report(folder: Path) -> Path:
    """Write `sequence.png` and `report.html` for a task sequence, and return the path of the page."""
    from lit_ft.reporting import plots

    sequence = sequence_file.read(folder)
    figure = plots.sequence_figure(sequence["tasks"], sequence["scores"], sequence["metric"])
    with atomic(folder / "sequence.png") as draft:
        draft.write_bytes(plots.render(figure, "png"))

    relative_run_folders = [
        sequence_file.run_folder(Path(), sequence["tasks"], num_trained).as_posix()
        for num_trained in range(len(sequence["scores"]))
    ]
    return _write_page(
        folder,
        "sequence.html.jinja",
        sequence=sequence,
        scores_image=to_data_uri(figure),
        summary_metrics={name: sequence[name] for name in sequence_file.SUMMARY_METRICS},
        run_folders=relative_run_folders,
    )


def _write_page(folder: Path, template: str, **variables: object) -> Path:
    """Render a template to the folder's `report.html`, adding the folder's name and config, and return its path."""
    config_path = folder / "config.yaml"
    config_text = config_path.read_text(encoding="utf-8") if config_path.exists() else None
    page = render(template, run_name=folder.resolve().name, config_text=config_text, **variables)
    write_text(folder / "report.html", page)
    return folder / "report.html"


def render(template: str, **variables: object) -> str:
    """Return the HTML of a template, in which every variable is escaped."""
    return _TEMPLATES.get_template(template).render(**variables)


def table_of_samples(folder: Path) -> Table:
    """Return the answers that a run's report shows, or a classifier's most confident mistakes."""
    run = read_run(folder)
    if "score_head" in run:
        by_set = _mistakes_of_classifier(folder, run)
        samples = [{**line, "set": name, "prompt": line["text"]} for name in by_set for line in by_set[name]["worst"]]
    else:
        samples = [{**sample, "prompt": readable_prompt(sample)} for sample in _samples_of(folder, run)]
    columns = ["set", "id", "prompt", "before", "prediction", "target"]
    return Table(columns, [[readable_answer(sample.get(name)) for name in columns] for sample in samples])


def readable_answer(value: object) -> str:
    """Return an answer or a target as text. That of a classifier may be a list of classes, or a value."""
    if isinstance(value, list):
        return ", ".join(value)
    return summary.number(value) if isinstance(value, float | None) else str(value)


_TEMPLATES.filters["answer"] = readable_answer


def prediction_files(folder: Path) -> list[Path]:
    """Return the run's files of predictions, each of which is named after its set."""
    return sorted((folder / "predictions").glob("*.jsonl"))


def read_predictions(path: Path, limit: int) -> Iterator[JsonObject]:
    """Yield the first `limit` predictions of a file."""
    with path.open(encoding="utf-8") as lines:
        yield from map(json.loads, itertools.islice(lines, limit))


def _samples_of(folder: Path, run: RunInfo) -> list[JsonObject]:
    """Return a run's own samples, and the first few predictions of each file beside any of the starting model's."""
    samples = list(run.get("samples", []))
    for path in prediction_files(folder):
        start_path = path.parent / "start" / path.name
        of_start = read_predictions(start_path, _SAMPLES_PER_FILE) if start_path.exists() else []
        before = {(line["id"], line["prompt"]): line["prediction"] for line in of_start}
        for line in read_predictions(path, _SAMPLES_PER_FILE):
            thumbnails = [LazyImage(image_path).thumbnail() for image_path in line.get("images", ())]
            earlier = before.get((line["id"], line["prompt"]), "")
            samples.append({"set": path.stem, **line, "before": earlier, "thumbnails": thumbnails})
    return samples


def readable_prompt(prediction: JsonObject) -> str:
    """Return a prediction's prompt for display. A dialogue is shown as its messages, without the template's tokens."""
    messages = prediction.get("input")
    if not messages:
        return prediction["prompt"]
    if len(messages) == 1:
        return str(messages[0].get("content") or "")
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in messages)


def _confusions(folder: Path) -> Iterator[tuple[str, Confusion]]:
    """Yield the name and the confusion counts of each set whose targets are a few labels, or calls of a few tools."""
    for path in prediction_files(folder):
        predictions = read_predictions(path, _MAX_CONFUSION_ROWS)
        if counts := confusion(_target_and_answer(prediction) for prediction in predictions if "target" in prediction):
            yield path.stem, counts


def _mistakes_of_classifier(folder: Path, run: RunInfo) -> dict[str, SetMistakes]:
    """Return a classifier's mistakes in its last validation and in each file of predictions, by a title."""
    mistakes = {f"{name}, at the last validation": of_set for name, of_set in run.get("mistakes", {}).items()}
    for path in prediction_files(folder):
        mistakes[f"predictions/{path.name}"] = Mistakes(read_predictions(path, _MAX_CONFUSION_ROWS)).summary()
    return mistakes


def _as_confusion(mistakes: SetMistakes) -> Confusion:
    return Counter({(target, prediction): rows for target, prediction, rows in mistakes["confusion"]})


def _target_and_answer(prediction: JsonObject) -> tuple[str, str]:
    """Return a prediction's target and answer, as labels for a confusion matrix.

    With tools, a label names the tools that were called.
    """
    if "tools" in prediction or "target_calls" in prediction:
        return _label_of_calls(prediction.get("target_calls", [])), _label_of_calls(prediction.get("tool_calls", []))
    # Where a reply has reasoning, its answer is also stored without it.
    target = prediction["target_answer" if "target_answer" in prediction else "target"]
    answer = prediction["answer" if "answer" in prediction else "prediction"]
    return target.strip(), answer.strip()


def _label_of_calls(tool_calls: list[JsonObject]) -> str:
    """Return the sorted names of the called tools as one text, or `no call`."""
    return ", ".join(sorted(call["name"] for call in tool_calls)) or "no call"


def to_data_uri(figure: "Figure") -> str:
    """Return a figure as an SVG data URI for an `<img>` tag, in which an SVG can run no script."""
    from lit_ft.reporting import plots

    return "data:image/svg+xml;base64," + base64.b64encode(plots.render(figure, "svg")).decode()
