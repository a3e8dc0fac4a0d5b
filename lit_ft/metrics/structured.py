"""Scores for answers that are no prose: tool calls, JSON and labels. Each applies where the targets are of its kind."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lit_ft.common.batch import Prediction

MOST_LABELS, _LONGEST_LABEL = 200, 80
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)

Confusion = Counter[tuple[str, str | None]]
"""For each pair of a target and an answer, its rows. None is an answer that is no label."""


class StructuredScores:
    """The counts of one set. Those of several ranks can be added."""

    def __init__(self) -> None:
        self._hits, self._rows = Counter[str](), Counter[str]()
        self._pairs: Confusion | None = Counter()
        self._targets: set[str] = set()
        self._unread = False

    def update(self, row: Prediction) -> None:
        if row.target is None:
            return
        scores = _of_calls(row) if row.request.keys() & {"tools", "target_calls"} else _of_json(row)
        self._unread |= row.has_unread_calls
        self._hits.update({name: int(hit) for name, hit in scores.items()})
        self._rows.update(scores.keys())
        self._targets.add(target := (row.target_answer or "").strip())
        if scores or len(self._targets) > MOST_LABELS or len(target) > _LONGEST_LABEL:
            self._pairs, self._targets = None, set()
        elif self._pairs is not None:
            self._pairs[target, row.answer.strip()[: _LONGEST_LABEL + 1]] += 1

    @staticmethod
    def compute(parts: list["StructuredScores"]) -> dict[str, float]:
        if any(part._unread for part in parts):
            return {}
        hits, rows = (sum((getattr(part, name) for part in parts), Counter[str]()) for name in ("_hits", "_rows"))
        scores = {name: hits[name] / rows[name] for name in sorted(rows)}
        pairs = [part._pairs for part in parts if part._pairs is not None]
        counts = confusion(sum(pairs, Counter()).elements()) if len(pairs) == len(parts) else None
        return scores | (label_scores(counts) if counts else {})


def confusion(pairs: Iterable[tuple[str, str | None]]) -> Confusion | None:
    """From targets and answers, if the targets are a few short texts that mostly come more than once."""
    counts, labels = Counter(pairs), Counter[str]()
    for (target, _), rows in counts.items():
        labels[target] += rows
    if not 2 <= len(labels) <= min(MOST_LABELS, labels.total() / 2) or max(map(len, labels)) > _LONGEST_LABEL:
        return None
    return Counter((target, answer if answer in labels else None) for target, answer in counts.elements())


def label_scores(counts: Confusion) -> dict[str, float]:
    wanted, given = Counter[str](), Counter[str | None]()
    for (target, answer), rows in counts.items():
        wanted[target] += rows
        given[answer] += rows
    f1 = [2 * counts[label, label] / (rows + given[label]) for label, rows in sorted(wanted.items())]
    return {"macro_f1": sum(f1) / len(f1), "no_label": given[None] / counts.total()}


def _of_calls(row: Prediction) -> dict[str, bool]:
    wanted, found = row.request.get("target_calls", []), row.tool_calls
    if not wanted:
        return {"no_call_when_none_is_due": not found}
    offered = {tool.get("function", tool).get("name") for tool in row.request.get("tools", [])}
    is_valid = [isinstance(call["arguments"], dict) and (not offered or call["name"] in offered) for call in found]

    def agree(*keys: str) -> bool:  # parallel calls may come in any order
        ours, theirs = (sorted(_canonical([call.get(key) for key in keys]) for call in own) for own in (found, wanted))
        return ours == theirs

    return {
        "call_valid": bool(found) and all(is_valid),
        "call_function": agree("name"),
        "call_arguments": agree("name", "arguments"),
    }


def _of_json(row: Prediction) -> dict[str, bool]:
    if (wanted := _parsed(row.target_answer or "")) is None:
        return {}
    found = _parsed(row.answer)
    return {"json_valid": found is not None, "json_match": _canonical(found) == _canonical(wanted)}


def _parsed(text: str) -> dict[str, Any] | list[Any] | None:
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _canonical(value: Any) -> str:
    """Equal for any order of keys, and for 1 and 1.0. Python's own comparison would also take `true` for 1."""
    plain = json.loads(json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x)
    return json.dumps(plain, sort_keys=True)
