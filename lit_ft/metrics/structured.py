"""Scores for answers that aren't prose: tool calls, JSON and class labels.

No option turns these scores on. Each is reported for any dataset whose targets (reference answers) are of its kind.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from lit_ft.common.batch import Prediction
from lit_ft.metrics.intervals import values_of_macro_f1

# Targets count as class labels only if there are at most this many different ones, each of at most this length.
_MAX_LABELS = 200
_MAX_LABEL_LENGTH = 80
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)

Confusion = Counter[tuple[str, str | None]]
"""A confusion matrix: the number of rows for each `(target, answer)`. An answer that is no label is None."""


class StructuredScores:
    """Counts, on one rank, how well the predictions for one dataset match targets that are calls, JSON or labels."""

    def __init__(self) -> None:
        self._hits_by_score: dict[str, dict[int, bool]] = defaultdict(dict)
        """Whether each row to which a score applies is right, by the row's number."""
        self._label_pairs: dict[int, tuple[str, str]] | None = {}
        """Each row's target and answer, or None once the targets have turned out not to be labels."""
        self._distinct_targets: set[str] = set()
        self._has_unparsed_calls = False

    def update(self, row: Prediction) -> None:
        """Count one row's prediction, unless the row has no target."""
        if row.target is None:
            return

        scores = score_structure(row)
        self._has_unparsed_calls |= row.has_unread_calls
        for name, is_hit in scores.items():
            self._hits_by_score[name][row.number] = is_hit

        target = (row.target_answer or "").strip()
        self._distinct_targets.add(target)
        if scores or len(self._distinct_targets) > _MAX_LABELS or len(target) > _MAX_LABEL_LENGTH:
            self._label_pairs = None
            self._distinct_targets = set()
        elif self._label_pairs is not None:
            answer = row.answer.strip()[: _MAX_LABEL_LENGTH + 1]  # enough to tell it from every label
            self._label_pairs[row.number] = (target, answer)

    @staticmethod
    def measure(ranks: list["StructuredScores"]) -> dict[str, np.ndarray]:
        """Join the rows of all the ranks, and return the row values of each score that applies.

        If a target's own tool calls couldn't be parsed, the template's format of calls is unknown, so no score is
        returned.
        """
        if any(rank._has_unparsed_calls for rank in ranks):
            return {}

        scores = {}
        for name in sorted({name for rank in ranks for name in rank._hits_by_score}):
            hits = sorted(hit for rank in ranks for hit in rank._hits_by_score[name].items())
            scores[name] = np.array([is_hit for _, is_hit in hits], dtype=float)

        if any(rank._label_pairs is None for rank in ranks):
            return scores
        pairs = [pair for _, pair in sorted(row for rank in ranks for row in (rank._label_pairs or {}).items())]
        if confusion(pairs):
            labels = {target for target, _ in pairs}
            answers, targets = [[answer] for _, answer in pairs], [[target] for target, _ in pairs]
            scores["macro_f1"] = values_of_macro_f1(answers, targets, labels)
            scores["no_label"] = np.array([answer not in labels for _, answer in pairs], dtype=float)
        return scores


def confusion(pairs: Iterable[tuple[str, str | None]]) -> Confusion | None:
    """Return the confusion matrix of `(target, answer)` pairs, or None if the targets don't look like class labels.

    Targets look like labels if they are a few distinct short texts, which on average occur at least twice.
    """
    pair_counts = Counter(pairs)
    rows_by_label = Counter[str]()
    for (target, _), rows in pair_counts.items():
        rows_by_label[target] += rows

    max_labels = min(_MAX_LABELS, rows_by_label.total() / 2)
    if not 2 <= len(rows_by_label) <= max_labels or max(map(len, rows_by_label)) > _MAX_LABEL_LENGTH:
        return None
    return Counter((target, answer if answer in rows_by_label else None) for target, answer in pair_counts.elements())


def score_structure(row: Prediction) -> dict[str, bool]:
    """Return those scores of tool calls or of JSON that apply to a row which has a target."""
    involves_tools = "tools" in row.request or "target_calls" in row.request
    return _score_tool_calls(row) if involves_tools else _score_json(row)


def _score_tool_calls(row: Prediction) -> dict[str, bool]:
    """Return whether a row's predicted calls are well formed, call the target's functions and have its arguments.

    If the target makes no call, the only score is whether the prediction makes none either.
    """
    predicted_calls = row.tool_calls
    target_calls = row.request.get("target_calls", [])
    if not target_calls:
        return {"no_call_when_none_is_due": not predicted_calls}

    offered_names = {tool.get("function", tool).get("name") for tool in row.request.get("tools", [])}

    def is_valid(call: Mapping[str, object]) -> bool:
        return isinstance(call["arguments"], dict) and (not offered_names or call["name"] in offered_names)

    def agree_on(*keys: str) -> bool:
        return _comparable_calls(predicted_calls, keys) == _comparable_calls(target_calls, keys)

    return {
        "call_valid": bool(predicted_calls) and all(is_valid(call) for call in predicted_calls),
        "call_function": agree_on("name"),
        "call_arguments": agree_on("name", "arguments"),
    }


def _comparable_calls(calls: Iterable[Mapping[str, object]], keys: tuple[str, ...]) -> list[str]:
    """Return these fields of each call as canonical JSON, sorted because parallel calls may come in any order."""
    return sorted(_canonical_json([call.get(key) for key in keys]) for call in calls)


def _score_json(row: Prediction) -> dict[str, bool]:
    """Return whether a row's answer is JSON and whether it equals the target, or nothing if the target isn't JSON."""
    target = parse_json_answer(row.target_answer or "")
    if target is None:
        return {}

    answer = parse_json_answer(row.answer)
    return {"json_valid": answer is not None, "json_match": _canonical_json(answer) == _canonical_json(target)}


def parse_json_answer(text: str) -> dict[str, object] | list[object] | None:
    """Return the JSON object or array that a text is, perhaps inside a Markdown code fence, or else None."""
    fenced = _CODE_FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _canonical_json(value: object) -> str:
    """Return a value as JSON text that is the same for any order of keys, and for 1 and 1.0.

    Comparing the values themselves would not do, since Python takes `true` to equal 1.
    """
    normalized = json.loads(json.dumps(value), parse_float=_parse_number)
    return json.dumps(normalized, sort_keys=True)


def _parse_number(text: str) -> int | float:
    """Parse a decimal number, as an int if it is whole."""
    number = float(text)
    return int(number) if number.is_integer() else number
