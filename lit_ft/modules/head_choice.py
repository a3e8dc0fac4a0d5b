"""Deciding a classifier's outputs from its options, the head that it has, and the labels in the run's data."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.encoding.labels import as_number
from lit_ft.data.sets import MAX_LABELS, SequenceSet
from lit_ft.models.classifier.head import Problem, ScoreHead

_DECIMAL_COMMA = re.compile(r"-?[\d\s.]+,\d+")
_NAMES_SHOWN = 100
_FEWEST_ROWS_TO_DOUBT = 20  # with fewer, it may well be that most rows have a class of their own
_DESCRIPTIONS: dict[Problem, str] = {
    "single_label_classification": "a classifier of one class a row",
    "multi_label_classification": "a classifier of several classes a row",
    "regression": "a regressor",
    "reward": "a reward model",
}


@dataclass(frozen=True)
class HeadOptions:
    """The options `model.labels` and `model.problem_type`."""

    labels: tuple[str, ...]
    problem: Problem | None

    def applied_to(self, present: ScoreHead | None) -> ScoreHead | None:
        """Return the head that follows from the options and the present head alone, or None if data is needed."""
        has_classes = present is not None and not present.is_scalar
        problem = self.problem or (present.problem if present and (has_classes or not self.labels) else None)
        if problem in ("regression", "reward"):
            head = ScoreHead.scalar(problem)
        elif labels := self.labels or (present.labels if present and has_classes else ()):
            head = ScoreHead(problem or "single_label_classification", labels)
        else:
            return None
        return replace(head, reads_plain_text=bool(present and present.reads_plain_text))


def head_to_train(options: HeadOptions, present: ScoreHead | None, sets: Sequence[SequenceSet]) -> ScoreHead:
    """Return the head that can learn these sets. It has the present head's classes, and after them any new ones."""
    problem = _problem_of(options, present, sets)
    reads_plain_text = not any(data.summary.used_template for data in sets)
    if problem in ("regression", "reward"):
        return replace(ScoreHead.scalar(problem), reads_plain_text=reads_plain_text)

    kept = present.labels if present is not None and not present.is_scalar else ()
    labels = options.labels or (*kept, *_new_classes(options, kept, sets))
    if len(labels) < 2 and problem == "single_label_classification":
        raise UsageError(f"Every row has the label {labels[0]!r}, and a classifier needs two classes or more.")
    if not labels:
        raise UsageError("Every row's list of labels is empty, so there is no class to learn.")
    return ScoreHead(problem, labels, reads_plain_text)


def _problem_of(options: HeadOptions, present: ScoreHead | None, sets: Sequence[SequenceSet]) -> Problem:
    """Return what the sets teach. Whole numbers are classes, unless the options or the present head say otherwise."""
    if sets[0].kind == "pairs":
        if options.labels or options.problem:
            raise UsageError("Pairs make a reward model. Remove model.labels and model.problem_type.")
        return "reward"
    if options.problem is not None:
        return options.problem

    present_problem = present and present.problem
    if present_problem == "multi_label_classification" or any(data.summary.has_label_lists for data in sets):
        return "multi_label_classification"
    numbers = {label: as_number(label) for label in _label_counts(sets)}
    values = [number for number in numbers.values() if number is not None]
    has_fractions = not all(value.is_integer() for value in values)
    if options.labels or not (has_fractions or present_problem == "regression"):
        return "single_label_classification"
    # A few names among real values, such as `n/a`, are faults, and are reported as such.
    return "regression" if len(values) > len(numbers) / 2 else "single_label_classification"


def _new_classes(options: HeadOptions, kept: Sequence[str], sets: Sequence[SequenceSet]) -> list[str]:
    """Return the sets' classes that aren't `kept`: a `ClassLabel`'s in its own order, and then the others, sorted."""
    counts = _label_counts(sets)
    rows = sum(data.summary.rows for data in sets)
    are_numbers = all(as_number(label) is not None for label in counts)
    is_doubtful = options.problem is None and rows >= _FEWEST_ROWS_TO_DOUBT and len(counts) > counts.total() / 2
    if is_doubtful or len(counts) >= MAX_LABELS:
        way_out = "If they are values, set model.problem_type=regression" if are_numbers else "Check data.columns"
        raise UsageError(
            f"{rows:,} rows have {len(counts):,} different labels, such as {next(iter(counts))[:60]!r}. {way_out}. "
            f"If they are classes, and fewer than {MAX_LABELS:,}, say so with model.problem_type."
        )
    _refuse_numbers_for_names(kept, counts)
    are_surely_classes = any(data.summary.has_label_lists or data.summary.declared_labels for data in sets)
    if options.problem is None and not are_surely_classes:
        _refuse_garbled_numbers(sets)

    declared = [label for data in sets for label in data.summary.declared_labels]
    in_order = sorted(counts, key=as_number if are_numbers else None)  # type: ignore[arg-type]
    known = set(kept)
    return [label for label in dict.fromkeys([*declared, *in_order]) if label not in known]


def _refuse_garbled_numbers(sets: Sequence[SequenceSet]) -> None:
    """Refuse to make a class of a label such as `2,5`, or of one such as `n/a` among labels that are mostly numbers."""
    places = {label: place for data in sets for label, place in data.summary.label_places.items()}
    names = [label for label in places if as_number(label) is None]
    are_most_numbers = len(names) < len(places) / 2
    for name in names:
        if are_most_numbers or _DECIMAL_COMMA.fullmatch(name):
            raise UsageError(
                f"{places[name]}: its label {name[:60]!r} is not written as a number. Fix the row, or if "
                "it is a class, set model.problem_type=single_label_classification."
            )


def _refuse_numbers_for_names(classes: Sequence[str], labels: Mapping[str, int]) -> None:
    """Refuse labels that may be the indices of a head's named classes, and may as well be classes of their own."""
    indices = {str(index) for index in range(len(classes))}
    if labels and labels.keys() <= indices and indices.isdisjoint(classes):
        raise UsageError(
            f"The labels are numbers, and the model's classes are {_listing(classes)}. "
            "List in model.labels what the numbers stand for, from 0 on."
        )


def _label_counts(sets: Sequence[SequenceSet]) -> Counter[str]:
    """Return the number of rows that have each label."""
    counts = Counter[str]()
    for data in sets:
        counts.update(data.summary.label_counts)
    return counts


def check_set(head: ScoreHead, data: SequenceSet, stage: str) -> None:
    """Refuse a set that a head can't score, and name the labels of a set that the head lacks."""
    is_of_pairs = data.kind == "pairs"
    may_differ = stage == "predict" and not is_of_pairs  # a reward model scores single answers too
    if is_of_pairs != (head.problem == "reward") and not may_differ:
        rows = "are pairs" if is_of_pairs else "have labels"
        raise UsageError(f"The model is {_DESCRIPTIONS[head.problem]}, and the rows of {data.name} {rows}.")

    places = data.summary.label_places
    if data.summary.has_label_lists and head.problem != "multi_label_classification":
        raise UsageError(f"The model is {_DESCRIPTIONS[head.problem]}, and {data.name} has lists of labels.")
    if head.is_scalar:
        if name := next((label for label in places if as_number(label) is None), None):
            raise UsageError(
                f"{places[name]}: its label {name[:60]!r} is no number, and the model predicts a value. "
                "Fix the row, or for classes set model.problem_type=single_label_classification."
            )
        return

    _refuse_numbers_for_names(head.labels, data.summary.label_counts)
    if unknown := [label for label in places if label not in head.index_of]:
        rows = format_count(sum(data.summary.label_counts[label] for label in unknown), "row")
        log.warning(
            f"{data.name} has labels that the model is not trained on: {_listing(unknown)} ({rows}, the first at "
            f"{places[unknown[0]]}). They count as mistakes, and not in the loss."
        )


def describe_head(head: ScoreHead, present: ScoreHead | None, sets: Sequence[SequenceSet]) -> str:
    """Return what a head is about to learn, with each class and its number of rows."""
    message = f"The model is {_DESCRIPTIONS[head.problem]}"
    kept = sum(source is not None for source in head.sources_in(present))
    if head.is_scalar:
        return f"{message}, {'whose head trains on' if kept else 'with a new head'}."

    counts = _label_counts(sets)
    message += f", with {len(head.labels):,} classes"
    if kept:
        message += f", of which it has {kept:,} already"
    message += f": {_listing([f'{label} ({counts[label]:,})' for label in head.labels])}."
    if len(head.labels) > 2 and all(as_number(label) is not None for label in head.labels):
        message += " To predict them as values, set model.problem_type=regression."
    return message


def _listing(names: Sequence[str]) -> str:
    """Return names with commas between them, and only the number of those after the first hundred."""
    others = f", and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + others
