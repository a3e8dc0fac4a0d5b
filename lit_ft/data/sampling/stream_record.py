"""What a run learns of streaming data as it reads it: a hash of the rows so far, and notes on them.

Only a stream's first rows are encoded before training. Their summaries decide what `run.json` lists and whether the
export carries the chat template, so each later row is added to the summary of its set.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

from lit_ft.common.console import format_count, log
from lit_ft.data.io.readers import Row
from lit_ft.data.sets import Summary

Note = tuple[str, str, str]
"""An action such as `cut`, the row's place, and the cause."""

_FIRST_NOTES_LOGGED = 5
_MAX_KEPT_NOTES = 10_000  # every checkpoint holds them
_DIGEST_BYTES = 16


class StoredSummary(TypedDict):
    """What a checkpoint holds of the summary of a streamed set."""

    notes: list[Note]
    used_template: bool


class StreamRecord:
    """Keeps the summaries of streamed sets up to date, and logs what becomes of their rows.

    Args:
        summaries: The summary of each set's first rows, which is changed in place.
        set_of_origin: For each `Row.origin`, the index of its set.
        template_has_tokens: Whether the chat template has special tokens of its own.
    """

    def __init__(self, summaries: list[Summary], set_of_origin: Mapping[str, int], template_has_tokens: bool) -> None:
        self._summaries = summaries
        self._set_of_origin = set_of_origin
        self._template_has_tokens = template_has_tokens
        self._kept = {tuple(note) for summary in summaries for note in summary.notes}
        self._counts: Counter[str] = Counter()

    def add(self, row: Row, row_summary: Summary) -> None:
        """Add what became of one row."""
        summary = self._summaries[self._set_of_origin[row.origin]]
        if row_summary.used_template:
            self._warn_of_first_dialogue(row)
            summary.used_template = True
        for note in row_summary.notes:
            self._log(note)
            self._keep(note, summary)

    def state(self) -> list[StoredSummary]:
        """Return what a resumed run, which doesn't encode the earlier rows again, must know of them."""
        return [{"notes": list(summary.notes), "used_template": summary.used_template} for summary in self._summaries]

    def restore(self, state: list[StoredSummary]) -> None:
        """Add what an earlier run's `state` says."""
        for summary, stored in zip(self._summaries, state, strict=False):
            summary.used_template |= stored["used_template"]
            for action, place, cause in stored["notes"]:
                self._keep((action, place, cause), summary)

    def _warn_of_first_dialogue(self, row: Row) -> None:
        """Warn if the template comes into use only now, after an adapter has chosen the embeddings that it trains."""
        if self._template_has_tokens and not any(summary.used_template for summary in self._summaries):
            log.warning(
                f"{row.origin} row {row.number} is the stream's first dialogue. If the base model never learnt the "
                "chat template's tokens, a LoRA adapter trains them only if a dialogue is among a set's first rows."
            )

    def _log(self, note: Note) -> None:
        """Warn of the first few notes with each action, and then of the 10th, the 100th and so on."""
        action, place, cause = note
        self._counts[action] += 1
        so_far = self._counts[action]
        is_power_of_ten = str(so_far).rstrip("0") == "1"
        if so_far <= _FIRST_NOTES_LOGGED or is_power_of_ten:
            log.warning(f"{format_count(so_far, 'row')} {action} so far. {place}: {cause}.")

    def _keep(self, note: Note, summary: Summary) -> None:
        """Add a note to a summary, unless an earlier pass over the set has, or there are too many."""
        if note in self._kept or len(self._kept) >= _MAX_KEPT_NOTES:
            return
        self._kept.add(note)
        summary.notes.append(note)
        if len(self._kept) == _MAX_KEPT_NOTES:
            log.warning(f"run.json lists {_MAX_KEPT_NOTES:,} cut or skipped rows of the stream, and no later ones.")


def extend_digest(digest: str, row: Row) -> str:
    """Return the hash of some rows' cells and one more row's, given the `digest` of the former (empty for no rows)."""
    cells = json.dumps(row.cells, default=_stable_form, skipkeys=True)
    return hashlib.blake2b((digest + cells).encode(), digest_size=_DIGEST_BYTES).hexdigest()


def _stable_form(value: object) -> object:
    """Return what is hashed for a value that JSON can't hold. A `repr` won't do, since it may hold an address."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # an array or a tensor
        return value.tolist()
    return type(value).__name__
