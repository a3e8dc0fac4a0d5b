"""Finds the answers of a row that ranks or scores several of them, in the layouts of other tools.

A layout is an entry of `_LAYOUTS`. A *path* in it is a column, followed by steps with dots between them. A step is an
object's field, `*` for each element of a list, or `last` for its last one.
"""

import json
import math
from collections.abc import Callable
from typing import NamedTuple

from lit_ft.data.encoding.content_parts import get_field
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.values import Cells, normalize_name

_MERIT_OF_LABEL = {"preferred": 1, "non-preferred": 0}


class UnusableScores(RowError):
    """A row's scored answers give no pair. Its other columns may still be a prompt, or a dialogue to train on."""


class ScoredAnswer(NamedTuple):
    """One answer to a row's prompt."""

    cell: object
    """The answer as the row has it: a text, a turn or a list of turns."""
    merit: float
    """Higher is better."""
    column: str
    """The column that holds it."""


class _Layout(NamedTuple):
    """Where a tool keeps a row's answers and their scores, and what a score means."""

    answer_paths: tuple[str, ...]
    score_paths: tuple[str, ...]
    merit: Callable[[object, int], float]
    """From a score and its answer's position to a number for which higher is better."""


def _number(score: object) -> float:
    """Return a score as a number. A CSV file holds it as text."""
    try:
        number = float(score) if isinstance(score, int | float | str) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"an answer's score or rank must be a number, not {score!r}")
    return number


def _merit_of_label(label: object) -> float:
    """Return 1 for Amazon Nova's label of a better answer, and 0 for that of a worse one."""
    if normalize_name(label) not in _MERIT_OF_LABEL:
        raise RowError(f"preferenceLabel must be preferred or non-preferred, not {label!r}")
    return _MERIT_OF_LABEL[normalize_name(label)]


_LAYOUTS = (
    # Vertex AI
    _Layout(("completions.*.completion",), ("completions.*.score",), lambda score, _: _number(score)),
    # NeMo RL
    _Layout(("completions.*.completion",), ("completions.*.rank",), lambda rank, _: -_number(rank)),
    # Amazon Nova
    _Layout(
        ("messages.last.candidates.*.content",),
        ("messages.last.candidates.*.preferencelabel",),
        lambda label, _: _merit_of_label(label),
    ),
    # HelpSteer, whose one score says how much better the second answer is
    _Layout(("response1", "response2"), ("overall_preference",) * 2, lambda score, position: position * _number(score)),
    # LLaMA-Factory, which puts the best answer first
    _Layout(("output.*",), ("output.*",), lambda _, position: -position),
)


def take_scored_answers(cells: Cells) -> list[ScoredAnswer]:
    """Return a row's scored answers, or none if it has no layout of them. A turn that held them leaves the dialogue."""
    for layout in _LAYOUTS:
        column = layout.answer_paths[0].partition(".")[0]
        if not cells.has(column):
            continue
        answers = _values_at(cells, layout.answer_paths)
        scores = _values_at(cells, layout.score_paths)
        if all(answer is None for answer in answers) or all(score is None for score in scores):
            continue
        if column == "output" and not all(isinstance(answer, str) for answer in answers):
            continue  # one answer, as a list of messages
        try:
            merits = _merits(layout, answers, scores)
        except RowError as error:
            if column in ("messages", "output"):  # no other format could read the row either
                raise
            raise UnusableScores(str(error)) from None

        for path in (*layout.answer_paths, *layout.score_paths):
            cells.mark_read(path.partition(".")[0])
        if column == "messages":
            cells.replace(column, cells.nested(column)[:-1])
            answers = [{"role": "assistant", "content": content} for content in answers]
        columns = layout.answer_paths if len(layout.answer_paths) > 1 else [column] * len(answers)
        return list(map(ScoredAnswer, answers, merits, columns))
    return []


def _merits(layout: _Layout, answers: list[object], scores: list[object]) -> list[float]:
    """Return the merit of each answer, or raise a `RowError` if an answer or a score is missing or unusable."""
    if len(answers) < 2 or any(answer is None for answer in answers):
        raise RowError(f"an answer is missing at {' or '.join(layout.answer_paths)}, and a pair needs two")
    return [layout.merit(score, position) for position, score in enumerate(scores)]


def _values_at(cells: Cells, paths: tuple[str, ...]) -> list[object]:
    """Return the values at some paths in order, with None for each field that is missing."""
    all_values = []
    for path in paths:
        column, *steps = path.split(".")
        values = [cells.peek(column)]
        for step in steps:
            values = [child for value in values for child in _children(value, step)]
        all_values += values
    return all_values


def _children(value: object, step: str) -> list[object]:
    """Return the values that one step of a path leads to."""
    if step not in ("*", "last"):
        return [get_field(value, step)]

    if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV file
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return []
    if not isinstance(value, list | tuple):
        return []
    return list(value if step == "*" else value[-1:])
