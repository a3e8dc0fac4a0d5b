"""The rewards that have a name. Each scores one prediction, and gives None for a row that it doesn't apply to."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from lit_ft.common.batch import Prediction
from lit_ft.metrics.structured import parse_json_answer, score_structure
from lit_ft.metrics.text import BoxAccuracy, ExactMatch, RougeL, TextMetric

_CACHED_TARGETS = 1024


class BuiltInReward(NamedTuple):
    """A score of a single prediction."""

    score: Callable[[Prediction], float | None]
    needs_target: bool = True
    package: str | None = None
    """An optional package that it needs."""


def _compare_texts(metric: TextMetric, row: Prediction) -> float | None:
    """Return a text metric's score of the answer, which has no reasoning, against the target's."""
    if row.target_answer is None or not metric.applies_to(row.target_answer):
        return None
    return metric.score(row.answer_with_calls, row.target_answer)


def _compare_structures(name: str, row: Prediction) -> float | None:
    """Return one of the scores of tool calls or of JSON. Calls that can't be parsed even in the target get none."""
    if row.target is None or row.has_unread_calls:
        return None
    return score_structure(row).get(name)


def _is_json(row: Prediction) -> float | None:
    """Return whether the answer is a JSON object or array, unless the row has a target that is none."""
    if row.target is None:
        return parse_json_answer(row.answer) is not None
    return _compare_structures("json_valid", row)


def _compare_maths(row: Prediction) -> float | None:
    """Return whether the answer's final result equals the target's, or None if the target has none."""
    from math_verify import parse, verify

    target = _parse_maths_target(row.target_answer) if row.target_answer else None
    return verify(target, parse(row.answer)) if target else None


@lru_cache(_CACHED_TARGETS)
def _parse_maths_target(target: str) -> list[object]:
    r"""Parse a target's final result: what follows GSM8K's `####`, a bare formula such as `2\sqrt{3}`, or a text's."""
    from math_verify import parse

    result = target.rpartition("####")[2].strip()
    # Outside `$…$` only numbers are found, so `2\sqrt{3}` would be read as 2.
    is_text = any(mark in result for mark in ("$", "\\boxed", "\\(", "\\[", "\n")) or _has_words(result)
    return parse(result if is_text else f"\\boxed{{{result}}}")


def _has_words(text: str) -> bool:
    """Return whether a text has a word between spaces, as a sentence does and a formula doesn't."""
    words = text.split()
    return len(words) > 1 and any(word.isalpha() and len(word) > 1 for word in words)


_STRUCTURE_SCORES = ("json_match", "call_valid", "call_function", "call_arguments", "no_call_when_none_is_due")

BUILT_IN_REWARDS = {
    "exact_match": BuiltInReward(partial(_compare_texts, ExactMatch())),
    "rouge_l": BuiltInReward(partial(_compare_texts, RougeL())),
    "box_accuracy": BuiltInReward(partial(_compare_texts, BoxAccuracy())),
    "json_valid": BuiltInReward(_is_json, needs_target=False),
    **{name: BuiltInReward(partial(_compare_structures, name)) for name in _STRUCTURE_SCORES},
    "math": BuiltInReward(_compare_maths, package="math_verify"),
}
