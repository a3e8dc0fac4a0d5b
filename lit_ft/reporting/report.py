"""Write `report.html` and its PNG from a run's folder alone, so that a live or killed run can have them too."""

import base64
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from lit_ft.common.console import escape_control_characters
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic, write_text
from lit_ft.metrics.structured import Confusion, confusion
from lit_ft.processing.images import LazyImage
from lit_ft.reporting import rewards, sequence_file, summary
from lit_ft.reporting.folder import JsonObject, read_run
from lit_ft.reporting.history import History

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
    main_panel = plots.main_panel(steps)
    main_figure = plots.panel_figure(steps, main_panel, is_main=True)
    with atomic(folder / "loss.png") as draft:
        draft.write_bytes(plots.render(main_figure, "png"))

    samples = [*run.get("samples", []), *_sample_predictions(folder)]
    return _write_page(
        folder,
        "report.html.jinja",
        run=run,
        last_step=int(steps[-1]["step"]) if steps else 0,
        skipped_steps=[int(record["step"]) for record in steps if record.get("train/skipped")],
        val_scores=summary.before_and_after(history, run.get("exported_step")),
        test_scores=_test_scores(history),
        findings=summary.findings(run, history),
        main_title=main_panel.title,
        main_image=_to_data_uri(main_figure),
        details=[(panel.title, _to_data_uri(plots.panel_figure(steps, panel))) for panel in plots.detail_panels(steps)],
        confusion_images=[_to_data_uri(plots.confusion_figure(name, counts)) for name, counts in _confusions(folder)],
        samples=[{**sample, "prompt": _readable_prompt(sample)} for sample in samples],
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
        scores_image=_to_data_uri(figure),
        summary_metrics={name: sequence[name] for name in sequence_file.SUMMARY_METRICS},
        run_folders=relative_run_folders,
    )


def _write_page(folder: Path, template: str, **variables: object) -> Path:
    """Render a template to the folder's `report.html`, adding the folder's name and config, and return its path."""
    config_path = folder / "config.yaml"
    config_text = config_path.read_text(encoding="utf-8") if config_path.exists() else None
    page = _TEMPLATES.get_template(template).render(
        run_name=folder.resolve().name, config_text=config_text, **variables
    )
    write_text(folder / "report.html", page)
    return folder / "report.html"


def _test_scores(history: History) -> dict[str, float]:
    """Return the latest value of each test set's scores, under names of the form `<set>/<score>`."""
    return {
        name.removeprefix("test/"): value
        for record in history.records
        for name, value in record.items()
        if name.startswith("test/") and name != "test/loss"
    }


def _prediction_files(folder: Path) -> list[Path]:
    """Return the run's files of predictions, each of which is named after its set."""
    return sorted((folder / "predictions").glob("*.jsonl"))


def _read_predictions(path: Path, limit: int) -> Iterator[JsonObject]:
    """Yield the first `limit` predictions of a file."""
    with path.open(encoding="utf-8") as lines:
        yield from map(json.loads, itertools.islice(lines, limit))


def _sample_predictions(folder: Path) -> list[JsonObject]:
    """Return the first few predictions of each file, with the name of their set and thumbnails of their images."""
    samples = []
    for path in _prediction_files(folder):
        for prediction in _read_predictions(path, _SAMPLES_PER_FILE):
            thumbnails = [LazyImage(image_path).thumbnail() for image_path in prediction.get("images", ())]
            samples.append({"set": path.stem, **prediction, "thumbnails": thumbnails})
    return samples


def _readable_prompt(prediction: JsonObject) -> str:
    """Return a prediction's prompt for display. A dialogue is shown as its messages, without the template's tokens."""
    messages = prediction.get("input")
    if not messages:
        return prediction["prompt"]
    if len(messages) == 1:
        return str(messages[0].get("content") or "")
    return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in messages)


def _confusions(folder: Path) -> Iterator[tuple[str, Confusion]]:
    """Yield the name and the confusion counts of each set whose targets are a few labels, or calls of a few tools."""
    for path in _prediction_files(folder):
        predictions = _read_predictions(path, _MAX_CONFUSION_ROWS)
        if counts := confusion(_target_and_answer(prediction) for prediction in predictions if "target" in prediction):
            yield path.stem, counts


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


def _to_data_uri(figure: "Figure") -> str:
    """Return a figure as an SVG data URI for an `<img>` tag, in which an SVG can run no script."""
    from lit_ft.reporting import plots

    return "data:image/svg+xml;base64," + base64.b64encode(plots.render(figure, "svg")).decode()
