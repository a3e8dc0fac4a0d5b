"""Draw the report's figures with matplotlib: a run's curves, a task sequence's scores, and confusion matrices."""

import io
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from lit_ft.metrics.structured import Confusion
from lit_ft.reporting import rewards
from lit_ft.reporting.history import Record

STYLE = {
    "text.parse_math": False,  # a set's name is text, whatever dollar signs it has
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "font.size": 9,
}
_CURVE_COLORS = ("C0", "C1", "C2", "C4", "C5", "C6", "C8", "C9")  # without the red of restarts, and without grey
_RESTART_COLOR = "C3"
_DARK_CELL = 0.55  # above this value, a heat map's cell is dark enough for white text
_MAX_POINTS = 1500
_MAX_NOISY_POINTS = 200  # a mean over one step's few prompts jumps so much that more points would be a band
_MAX_OVERLAID_POINTS = 60  # one step's loss is noisy, and several such curves would hide each other
_OVERLAID_SCORES = ("loss", "reward", "accuracy", "reward_accuracy", "exact_match", "correlation")
_MAX_LABELS = 20
_MAX_LABEL_CHARACTERS = 32
_LOG_SCALE_RATIO = 15  # the largest value over the median, above which an axis is logarithmic
_FINE_TICKS_RATIO = 200  # the largest value over the smallest, below which such an axis has ticks at 2 and 5 too

_STANDARD_TRAIN_METRICS = ("train/loss", "train/grad_norm", "train/tokens_per_second", "train/skipped")
_PANEL_TITLE_BY_SUFFIX = {
    "reward_margin": "Reward margin",
    "reward_accuracy": "Share ranked right",
    "/accuracy": "Accuracy",
    "_log_prob": "Log-probability of an answer",
    "_length": "Tokens of an answer",
    "truncated": "Share of samples truncated",
}

Scale = Literal["positive", "signed", "share"]
"""What a plot's values are. Only positive ones may get a log scale, which would hide a reward of 0 or less."""

_SAMPLING_PANELS: dict[str, tuple[str, Scale]] = {
    "no_signal": ("Share of groups with no signal", "share"),
    "group_std": ("Standard deviation of a group's rewards", "signed"),
    "completion_length": ("Tokens of a sample", "signed"),
    "truncated": ("Share of samples truncated", "share"),
    "entropy": ("Entropy, in nats a token", "signed"),
    "kl": ("KL divergence from the starting model", "positive"),
    "sampler_gap": ("Gap between sampler and trainer", "positive"),
    "clipped": ("Share of tokens clipped", "signed"),  # which is too small for an axis up to 1
}


class Panel(NamedTuple):
    """A plot of some metrics against the step."""

    title: str
    labels: dict[str, str]
    """The legend's label of each metric, or an empty one."""
    scale: Scale = "positive"


def _styled() -> AbstractContextManager[None]:
    """Return a context in which matplotlib uses `STYLE`."""
    return matplotlib.rc_context(STYLE)  # type: ignore[arg-type]


def main_panel(records: Sequence[Record]) -> Panel:
    """Return the panel that shows how a run goes, in training and on each validation set: its loss, or its reward."""
    if rewards.trains_on_rewards(records):
        return Panel("Reward", _labels_of_stages(records, "reward"), "signed")
    return Panel("Loss", _losses_by_unit(records)[0][1])


def _losses_by_unit(records: Sequence[Record]) -> list[tuple[str, dict[str, str]]]:
    """Return the losses' labels in groups that can share an axis, each with a title. Training's own group is first."""
    names = {name for record in records for name in record}

    def title_of(loss: str) -> str:
        prefix = loss.removesuffix("loss")
        if f"{prefix}accuracy_norm" in names:
            return "Loss of a right choice, summed over its tokens"
        return "Loss of a preference" if f"{prefix}reward_margin" in names else "Loss of a token"

    groups: dict[str, dict[str, str]] = {}
    for loss, label in _labels_of_stages(records, "loss").items():
        groups.setdefault(title_of(loss), {})[loss] = label
    return list(groups.items()) or [("Loss", {})]


def detail_panels(records: Sequence[Record]) -> list[Panel]:
    """Return the panels of the learning rates, gradient norm, speed and any other training metrics."""
    optimizer_panels = [
        Panel("Learning rate", {name: name.removeprefix("lr/") for name in _metric_names(records, "lr/")}),
        Panel("Gradient norm, before clipping", {"train/grad_norm": ""}),
        Panel("Tokens a second", {"train/tokens_per_second": ""}),
    ]
    other_metrics = [name for name in _metric_names(records, "train/") if name not in _STANDARD_TRAIN_METRICS]
    if rewards.trains_on_rewards(records):
        panels = _reward_panels(records, [name.removeprefix("train/") for name in other_metrics]) + optimizer_panels
    else:
        labels_by_title: dict[str, dict[str, str]] = {}
        for name in other_metrics:
            labels_by_title.setdefault(_panel_title(name), {})[name] = name.removeprefix("train/")
        panels = [Panel(title, labels) for title, labels in _losses_by_unit(records)[1:]]
        panels += optimizer_panels + [Panel(title, labels) for title, labels in labels_by_title.items()]
    return [panel for panel in panels if panel.labels]


def _reward_panels(records: Sequence[Record], scores: Sequence[str]) -> list[Panel]:
    """Return a panel for each of the `scores` that a run on rewards logs in training, without its main panel's."""
    functions = [score for score in scores if score.startswith("reward_")]
    titles: dict[str, tuple[str, Scale]] = {}
    if len(functions) > 1:
        titles = {score: (f"Reward: {score.removeprefix('reward_')}", "signed") for score in functions}
    titles |= {score: title for score, title in _SAMPLING_PANELS.items() if score in scores}
    titles |= {score: (score, "signed") for score in scores if score not in ("reward", *functions, *_SAMPLING_PANELS)}
    panels = [Panel(title, _labels_of_stages(records, score), scale) for score, (title, scale) in titles.items()]

    for title, labels in _losses_by_unit(records):
        real_losses = {
            name: label
            for name, label in labels.items()
            if not any(rewards.is_negated_reward(name, record) for record in records)
        }
        panels.append(Panel(f"{title}, on sets that are not sampled", real_losses))
    return panels


def _labels_of_stages(records: Sequence[Record], score: str) -> dict[str, str]:
    """Return the metrics that hold a score in training and for each validation set, with their labels."""
    labels = {f"train/{score}": "training"} if any(f"train/{score}" in record for record in records) else {}
    for name in _metric_names(records, "val/"):
        set_name, _, last_part = name.removeprefix("val/").rpartition("/")
        if set_name and last_part == score:
            labels[name] = f"validation: {set_name}"
    return labels


def panel_figure(records: Sequence[Record], panel: Panel, is_main: bool = False) -> Figure:
    """Draw a panel as a figure of its own, so that a page can arrange the panels for the width of its window."""
    with _styled():
        figure = Figure(figsize=(9, 4) if is_main else (4.5, 2.8), layout="constrained")
        plot_curves(figure.subplots(), records, panel.labels, panel.title, explain_marks=is_main, scale=panel.scale)
    return figure


def overlay_panels(histories: Mapping[str, Sequence[Record]]) -> list[Panel]:
    """Return a panel of one metric for each curve that several runs are compared by, with their names as its labels."""
    records = [record for history in histories.values() for record in history]
    main_score = "reward" if rewards.trains_on_rewards(records) else "loss"
    metrics = [f"train/{main_score}"]
    for name in _metric_names(records, "val/"):
        is_of_a_set = name.count("/") > 1 and not any(rewards.is_negated_reward(name, record) for record in records)
        if (is_of_a_set and name.rpartition("/")[2] in _OVERLAID_SCORES) or name == "val/drift":
            metrics.append(name)
    return [Panel(name, {name: ""}, "positive" if name.endswith(("loss", "drift")) else "signed") for name in metrics]


def overlay_figure(histories: Mapping[str, Sequence[Record]], panel: Panel) -> Figure:
    """Draw a panel's metric for each run, without the steps that a restart undid. Each run keeps its colour."""
    [name] = panel.labels
    with _styled():
        figure = Figure(figsize=(4.5, 3), layout="constrained")
        axes = figure.subplots()
        styles = itertools.cycle(itertools.product(("-", "--", ":"), _CURVE_COLORS))
        lines, values = {}, []
        for (run, records), (dashes, color) in zip(histories.items(), styles, strict=False):
            steps, curve = _points(_split_at_restarts(records)[0], name, _MAX_OVERLAID_POINTS)
            if len(steps):
                marker = "o" if name.startswith("val/") else ""
                [lines[run]] = axes.plot(steps, curve, dashes, color=color, linewidth=1.2, marker=marker, markersize=3)
                values += curve.tolist()

        _set_y_scale(axes, values, panel.scale)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(title=panel.title, xlabel="step")
        axes.legend(lines.values(), [run[-_MAX_LABEL_CHARACTERS:] for run in lines], fontsize=8)
    return figure


def _panel_title(metric: str) -> str:
    """Return the title of the panel that shows a metric which an objective or a callback has logged."""
    for suffix, title in _PANEL_TITLE_BY_SUFFIX.items():
        if metric.endswith(suffix):
            return title
    return "Other loss terms"


def sequence_figure(tasks: Sequence[str], scores: Sequence[Sequence[float]], metric: str) -> Figure:
    """Draw a task sequence's scores as a heat map, and beside it each task's score over time.

    `scores[n][t]` is the score on task `t` of the model after `n` tasks. The scale is from 0 to 1, or wider if the
    scores are, as rewards and log-probabilities may be.
    """
    matrix = np.array(scores, dtype=float).reshape(-1, len(tasks))  # (models, tasks)
    model_labels = ["start", *tasks][: len(matrix)]
    finite_scores = matrix[np.isfinite(matrix)]
    lowest, highest = finite_scores.min(initial=0), finite_scores.max(initial=1)
    span = highest - lowest
    with _styled():
        figure = Figure(figsize=(max(9, 1.1 * len(tasks)), max(3.6, 0.45 * len(tasks))), layout="constrained")
        heat_map, over_time = figure.subplots(1, 2)

        heat_map.imshow(matrix, cmap="Blues", vmin=lowest, vmax=highest, aspect="auto")
        for (num_trained, task_index), score in np.ndenumerate(matrix):
            is_just_trained = num_trained == task_index + 1
            weight = "bold" if is_just_trained else "normal"
            color = _text_color((score - lowest) / span)
            heat_map.text(task_index, num_trained, f"{score:.2f}", weight=weight, color=color, ha="center", va="center")
        _set_slanted_xticks(heat_map, tasks, degrees=25)
        heat_map.set_yticks(range(len(model_labels)), model_labels)
        heat_map.set(title=f"{metric} on each task", ylabel="after training on")
        heat_map.grid(False)

        lines = [over_time.plot(task_scores, marker="o", markersize=4)[0] for task_scores in matrix.T]
        _set_slanted_xticks(over_time, model_labels, degrees=25)
        over_time.set(title="Each task over time", xlabel="after training on")
        over_time.set_ylim(lowest - 0.03 * span, highest + 0.03 * span)
        over_time.legend(lines, tasks, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def confusion_figure(name: str, counts: Confusion) -> Figure:
    """Draw the confusion matrix of the set called `name`. Of many labels, it shows those with the most mistakes.

    `counts` has the number of rows for each pair of a target and an answer. An answer that is no label is None.
    """
    mistakes = Counter(dict.fromkeys(sorted(target for target, _ in counts), 0))
    mistakes.update(target for target, answer in counts.elements() if target != answer)
    labels = sorted(label for label, _ in mistakes.most_common(_MAX_LABELS))

    title = name
    columns = [*labels, "no label"]
    if len(labels) < len(mistakes):
        title += f": the {len(labels)} of {len(mistakes)} labels with the most mistakes"
        columns = [*labels, "another label", "no label"]
    matrix = _confusion_matrix(counts, labels, len(columns))
    shares = matrix / matrix.sum(1, keepdims=True)

    with _styled():
        figure = Figure(figsize=(9, 2.6 + 0.26 * len(labels)), layout="constrained")
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for target_index, column in np.argwhere(matrix):
            color = _text_color(shares[target_index, column])
            axes.text(column, target_index, str(matrix[target_index, column]), color=color, ha="center", va="center")
        _set_slanted_xticks(axes, [label[:_MAX_LABEL_CHARACTERS] for label in columns], degrees=35)
        axes.set_yticks(range(len(labels)), [label[:_MAX_LABEL_CHARACTERS] for label in labels])
        axes.set(title=title, xlabel="answer", ylabel="target")
        axes.grid(False)
    return figure


def _confusion_matrix(counts: Confusion, labels: list[str], num_columns: int) -> np.ndarray:
    """Return how often each of `labels`, as a target, got each answer, with the shape (labels, num_columns).

    The last column counts answers that are no label, and the one before it, if `labels` leaves some out, the answers
    with such a label.
    """
    matrix = np.zeros((len(labels), num_columns), dtype=int)
    for (target, answer), num_rows in counts.items():
        if target not in labels:
            continue
        if answer is None:
            column = -1
        elif answer in labels:
            column = labels.index(answer)
        else:
            column = -2
        matrix[labels.index(target), column] += num_rows
    return matrix


def _text_color(cell_value: float) -> str:
    """Return a colour that can be read on a heat map's cell with this value, from 0 to 1."""
    return "white" if cell_value > _DARK_CELL else "black"


def _set_slanted_xticks(axes: Axes, labels: Sequence[str], degrees: int) -> None:
    """Label the x positions 0, 1, 2 and so on, at a slant so that long labels don't overlap."""
    axes.set_xticks(range(len(labels)), labels, rotation=degrees, ha="right", rotation_mode="anchor")


def plot_curves(
    axes: Axes,
    records: Sequence[Record],
    labels: dict[str, str],
    title: str,
    explain_marks: bool = False,
    scale: Scale = "positive",
) -> None:
    """Plot logged metrics against the step, with marks for restarts and skipped steps.

    A restart rolls the run back to an earlier checkpoint. The steps that it undid are drawn as a faint curve.

    Args:
        axes: Where to draw.
        records: The run's history.
        labels: The metrics to plot, each with its label in the legend, or an empty one.
        title: The plot's title.
        explain_marks: Whether the legend explains the marks too.
        scale: What the values are.
    """
    max_points = _MAX_POINTS if scale == "positive" else _MAX_NOISY_POINTS
    kept, abandoned_courses, restart_steps = _split_at_restarts(records)
    for color, (name, label) in zip(itertools.cycle(_CURVE_COLORS), labels.items()):
        marker = "o" if name.startswith("val/") else ""
        style = {"color": color, "linewidth": 1.2, "marker": marker, "markersize": 3.5}
        axes.plot(*_points(kept, name, max_points), label=label or None, **style)  # type: ignore[arg-type]
        for course in abandoned_courses:
            axes.plot(*_points(course, name, max_points), alpha=0.3, **style)  # type: ignore[arg-type]

    for index, step in enumerate(restart_steps):
        label = "restart (the course it left is faint)" if explain_marks and index == 0 else ""
        axes.axvline(step, color=_RESTART_COLOR, linestyle="--", linewidth=1, label=label)
    if skipped_steps := [record["step"] for record in records if record.get("train/skipped")]:
        label = "skipped step" if explain_marks else ""
        just_above_axis = [0.02] * len(skipped_steps)  # as a share of the plot's height
        axes.plot(skipped_steps, just_above_axis, "kx", transform=axes.get_xaxis_transform(), label=label)

    _set_y_scale(axes, [record[name] for record in records for name in labels if name in record], scale)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=title, xlabel="step")
    legend_entries, _ = axes.get_legend_handles_labels()
    if legend_entries:
        axes.legend()


def _split_at_restarts(records: Sequence[Record]) -> tuple[list[Record], list[list[Record]], list[float]]:
    """Split a run's records into those that led to the final model and those that a restart (a roll-back) undid.

    Returns:
        The kept records, a list of the undone records for each restart, and the steps that the restarts went back to.
        Such a step is among both the kept and the undone records, so that their curves join.
    """
    attempts = [list(attempt) for _, attempt in itertools.groupby(records, lambda record: record.get("restarts", 0))]
    restart_steps = [attempt[0]["step"] - 1 for attempt in attempts[1:]]

    kept: list[Record] = []
    abandoned_courses = []
    for index, attempt in enumerate(attempts):
        later_restart_steps = restart_steps[index:]
        last_kept_step = min(later_restart_steps, default=math.inf)
        kept += [record for record in attempt if record["step"] <= last_kept_step]
        if later_restart_steps:
            abandoned_courses.append([record for record in attempt if record["step"] >= last_kept_step])
    return kept, abandoned_courses, restart_steps


def _set_y_scale(axes: Axes, values: list[float], scale: Scale) -> None:
    """Give the y axis plain tick labels, and a log scale if a spike among `values` would flatten the rest."""
    positive = [value for value in values if 0 < value < math.inf]
    if scale == "share":
        axes.set_ylim(-0.03, 1.03)
    elif scale == "positive" and positive and max(positive) > _LOG_SCALE_RATIO * np.median(positive):
        axes.set_yscale("log", nonpositive="mask")  # drift starts at 0
        has_fine_ticks = max(positive) < _FINE_TICKS_RATIO * min(positive)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if has_fine_ticks else (1,)))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _points(records: Sequence[Record], name: str, max_points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the steps and the values of the metric `name`, averaged over neighbours if there are too many to draw."""
    points = np.array([(record["step"], record[name]) for record in records if name in record]).reshape(-1, 2)
    if len(points) > max_points:
        points = np.array([neighbours.mean(0) for neighbours in np.array_split(points, max_points)])
    return points[:, 0], points[:, 1]


def _metric_names(records: Sequence[Record], prefix: str) -> list[str]:
    """Return the logged names that start with `prefix`, in the order of their first use."""
    return list(dict.fromkeys(name for record in records for name in record if name.startswith(prefix)))


def render(figure: Figure, file_format: str) -> bytes:
    """Return a figure as the bytes of an image file, such as a `png` or an `svg`."""
    buffer = io.BytesIO()
    with _styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # users' names may be in a script that the font lacks
        figure.savefig(buffer, format=file_format, dpi=120)
    return buffer.getvalue()
