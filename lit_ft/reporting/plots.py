"""The curves of a run."""

import io
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from lit_ft.metrics.structured import Confusion
from lit_ft.reporting.history import Row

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
_MOST_POINTS, _MOST_LABELS = 1500, 20
_PANELS = {
    "reward_margin": "Reward margin",
    "reward_accuracy": "Share ranked right",
    "_log_prob": "Log-probability of an answer",
    "_length": "Tokens of an answer",
}


def loss_figure(rows: Sequence[Row]) -> Figure:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 4), layout="constrained")
        names = {"train/loss": "training"}
        names |= {n: f"validation: {n[4:-5]}" for n in _names(rows, "val/") if n.endswith("/loss") and n != "val/loss"}
        curves(figure.subplots(), rows, names, "Loss", explain_marks=True)
    return figure


def detail_figure(rows: Sequence[Row]) -> Figure:
    known = ("train/loss", "train/grad_norm", "train/tokens_per_second", "train/skipped")
    panels = {
        "Learning rate": {name: name.removeprefix("lr/") for name in _names(rows, "lr/")},
        "Gradient norm, before clipping": {"train/grad_norm": ""},
        "Tokens a second": {"train/tokens_per_second": ""},
    }
    for name in (name for name in _names(rows, "train/") if name not in known):
        title = next((title for end, title in _PANELS.items() if name.endswith(end)), "Other loss terms")
        panels.setdefault(title, {})[name] = name.removeprefix("train/")
    panels = {title: names for title, names in panels.items() if names}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 2.8 * math.ceil(len(panels) / 2)), layout="constrained")
        for index, (title, names) in enumerate(panels.items(), 1):
            curves(figure.add_subplot(math.ceil(len(panels) / 2), 2, index), rows, names, title)
    return figure


def sequence_figure(tasks: Sequence[str], scores: Sequence[Sequence[float]], metric: str) -> Figure:
    """The score matrix as a heat map, and each task's score over time."""
    matrix = np.array(scores, dtype=float).reshape(-1, len(tasks))
    stages = ["start", *tasks][: len(matrix)]
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(max(9, 1.1 * len(tasks)), max(3.6, 0.45 * len(tasks))), layout="constrained")
        heat, lines = figure.subplots(1, 2)
        heat.imshow(matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, task), value in np.ndenumerate(matrix):
            style: dict[str, Any] = {"color": "white" if value > 0.55 else "black", "ha": "center", "va": "center"}
            heat.text(task, row, f"{value:.2f}", weight="bold" if row == task + 1 else "normal", **style)
        heat.set_xticks(range(len(tasks)), tasks, **slanted)
        heat.set_yticks(range(len(stages)), stages)
        heat.set(title=f"{metric} on each task", ylabel="after training on")
        heat.grid(False)
        drawn = [lines.plot(column, marker="o", markersize=4)[0] for column in matrix.T]
        lines.set_xticks(range(len(stages)), stages, **slanted)
        lines.set(title="Each task over time", xlabel="after training on", ylim=(-0.03, 1.03))
        lines.legend(drawn, tasks, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def confusion_figure(name: str, counts: Confusion) -> Figure:
    """Of many labels, it shows those with the most mistakes."""
    mistakes = Counter(dict.fromkeys(sorted(target for target, _ in counts), 0))
    mistakes.update(target for target, answer in counts.elements() if target != answer)
    labels = sorted(label for label, _ in mistakes.most_common(_MOST_LABELS))
    columns = [*labels, *["another label"] * (len(labels) < len(mistakes)), "no label"]
    matrix = np.zeros((len(labels), len(columns)), dtype=int)
    for (target, answer), rows in counts.items():
        if target in labels:
            matrix[labels.index(target), labels.index(answer) if answer in labels else -1 - (answer is not None)] += (
                rows
            )
    shares = matrix / matrix.sum(1, keepdims=True)
    part = f": the {len(labels)} of {len(mistakes)} labels with the most mistakes" * (len(labels) < len(mistakes))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 2.6 + 0.26 * len(labels)), layout="constrained")
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for row, column in np.argwhere(matrix):
            color = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(matrix[row, column]), color=color, ha="center", va="center")
        axes.set_xticks(
            range(len(columns)), [one[:32] for one in columns], rotation=35, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(labels)), [label[:32] for label in labels])
        axes.set(title=name + part, xlabel="answer", ylabel="target")
        axes.grid(False)
    return figure


def curves(axes: Axes, rows: Sequence[Row], names: dict[str, str], title: str, explain_marks: bool = False) -> None:
    """A restart goes back in steps. The course that it left is drawn faintly, from where the two part."""
    attempts = [list(group) for _, group in itertools.groupby(rows, lambda row: row.get("restarts", 0))]
    returns = [attempt[0]["step"] - 1 for attempt in attempts[1:]]
    kept = [
        row
        for i, attempt in enumerate(attempts)
        for row in attempt
        if row["step"] <= min(returns[i:], default=math.inf)
    ]
    left = [[row for row in attempt if row["step"] >= min(returns[i:])] for i, attempt in enumerate(attempts[:-1])]
    for color, (name, label) in zip(itertools.cycle(f"C{i}" for i in (0, 1, 2, 4, 5, 6, 8, 9)), names.items()):
        style = {"color": color, "linewidth": 1.2, "marker": "o" if name.startswith("val/") else "", "markersize": 3.5}
        axes.plot(*_points(kept, name), label=label or None, **style)  # type: ignore[arg-type]
        for course in left:
            axes.plot(*_points(course, name), alpha=0.3, **style)  # type: ignore[arg-type]
    for index, step in enumerate(returns):
        label = "restart (the course it left is faint)" if explain_marks and not index else ""
        axes.axvline(step, color="C3", linestyle="--", linewidth=1, label=label)
    if skipped := [row["step"] for row in rows if row.get("train/skipped")]:
        label = "skipped step" if explain_marks else ""
        axes.plot(skipped, [0.02] * len(skipped), "kx", transform=axes.get_xaxis_transform(), label=label)
    values = [row[name] for row in rows for name in names if 0 < row.get(name, 0) < math.inf]
    if values and max(values) > 15 * np.median(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(values) < 200 * min(values) else (1,)))
        axes.yaxis.set_minor_formatter(FuncFormatter(lambda value, _: ""))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title=title, xlabel="step")
    if axes.get_legend_handles_labels()[0]:
        axes.legend()


def _points(rows: Sequence[Row], name: str) -> tuple[np.ndarray, np.ndarray]:
    points = np.array([(row["step"], row[name]) for row in rows if name in row]).reshape(-1, 2)
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, _MOST_POINTS)])
    return points[:, 0], points[:, 1]


def _names(rows: Sequence[Row], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name.startswith(prefix)))


def render(figure: Figure, kind: str) -> bytes:
    stream = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format=kind, dpi=120)
    return stream.getvalue()
