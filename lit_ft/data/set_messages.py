"""What the log says of a set once it is encoded: its size, its changed rows, and labels that go unused."""

from lit_ft.common.console import format_count, log
from lit_ft.data.encoding.extra_columns import LABELLED_BAD
from lit_ft.data.sets import SequenceSet, Summary

_NOTES_LOGGED = 5


def describe_set(data: SequenceSet, stage: str, is_stream: bool, trains_tokens: bool = True) -> str:
    """Return a set's size, its unused columns and its changed rows. Of a stream, `data` is only the first rows."""
    message = f"{stage} set {data.name}: "
    if is_stream:
        message += "a stream that begins with "
    message += format_count(data.row_count, "row")
    if len(data) != data.row_count:
        message += f" in {format_count(len(data), 'sequence')}"
    if data.kind == "prompts":
        message += f", {format_count(int(data.lengths.sum()), 'token')} of prompts"
    elif not trains_tokens:
        message += f", {format_count(int(data.lengths.sum()), 'token')}"
    elif stage != "predict":
        message += f", {format_count(int(data.lengths.sum()), 'token')}, {data.trained.sum():,} trained"
    if unused := _unused_columns(data.summary):
        message += f" (columns not used: {', '.join(unused)})"
    return message + _describe_notes(data.summary)


def warn_of_unused_labels(data: SequenceSet) -> None:
    """Warn if a training set has labels that were probably meant to be trained, or to mark bad answers."""
    if "text" in data.summary.used_columns and "label" in _unused_columns(data.summary):
        log.warning(
            f"The rows of {data.name} are trained as plain text, and their label is not. To train the model "
            "to answer with it, set data.columns='{prompt: text, completion: label}'. For a classifier, use "
            "--model SequenceClassifier."
        )
    if bad_rows := sum(action == LABELLED_BAD for action, _, _ in data.summary.notes):
        log.warning(
            f"{data.name} has {format_count(bad_rows, 'row')} whose label is false or 0, and every answer is "
            "trained as a good one. If that label marks a bad answer, set model.objective to KTO, or remove "
            "those rows."
        )


def _unused_columns(summary: Summary) -> list[str]:
    """Return the columns of a set that nothing has read."""
    return [name for name in summary.columns if name not in summary.used_columns]


def _describe_notes(summary: Summary) -> str:
    """Return indented lines that count a set's cut, skipped or otherwise changed rows, and list the first few."""
    causes_by_action: dict[str, dict[str, str]] = {}
    for action, place, cause in summary.notes:
        causes_by_action.setdefault(action, {})[place] = cause

    text = ""
    for action, cause_by_place in causes_by_action.items():
        text += f"\n  {format_count(len(cause_by_place), 'row')} {action}:"
        for place, cause in list(cause_by_place.items())[:_NOTES_LOGGED]:
            text += f"\n    {place}: {cause}"
        if len(cause_by_place) > _NOTES_LOGGED:
            text += f"\n    and {len(cause_by_place) - _NOTES_LOGGED:,} more, which `lit-ft preview` lists"
    return text
