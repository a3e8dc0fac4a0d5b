"""Sequences with their trained tokens marked, for a terminal or a notebook."""

import html
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.common.console import count, printable
from lit_ft.data.sets import SequenceSet
from lit_ft.processing.images import LazyImage

_LONGEST_STRETCH = 600
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,40}>)\1{2,}")


@dataclass(repr=False)
class Preview:
    sets: Mapping[str, list[SequenceSet]]
    tokenizer: PreTrainedTokenizerBase
    examples: int

    def text(self, color: bool = False) -> str:
        return self._render(str, "\x1b[32m⟦{}⟧\x1b[0m".format if color else "⟦{}⟧".format)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        def show(picture: LazyImage) -> str:
            return f'<img src="{picture.thumbnail()}" alt="{html.escape(picture.name)}">\n'

        marked = self._render(html.escape, '<span style="background: #2a52; color: #292">⟦{}⟧</span>'.format, show)
        return f'<pre style="white-space: pre-wrap">{marked}</pre>'

    def _render(
        self, escape: Callable[[str], str], mark: Callable[[str], str], show: Callable[[LazyImage], str] | None = None
    ) -> str:
        def safe(text: str) -> str:
            return escape(printable(text))

        def example(sequence: Encoded) -> str:
            trained = sum(label != IGNORE for label in sequence.labels)
            fields = [f"{key}={value}" for key, value in sequence.fields.items() if isinstance(value, int | float)]
            name = ", ".join(filter(None, [str(sequence.id), sequence.role, *fields]))
            title = safe(f"── {name}: {len(sequence.input_ids)} tokens, {trained} trained\n")
            images = (show(p) if show else safe(f"[{p.name}: {count(p.tokens, 'token')}]\n") for p in sequence.images)
            body = (mark(safe(text)) if on else safe(text) for on, text in self._stretches(sequence))
            return "".join([title, *images, *body])

        parts = [f"Trained tokens are {mark('marked like this')}."]
        for stage, sets in self.sets.items():
            for data in sets:
                parts.append(safe(f"══ {stage} set {data.name}" + _lengths(data)))
                for index in range(min(self.examples if stage == "train" else 1, len(data))):
                    parts += map(example, data.group(index) if data.lengths[index] else [data.query(index, 0)[1]])
                notes = [
                    f"{place}: {'skipped: ' * (kind == 'skipped')}{why}" for kind, place, why in data.summary.notes
                ]
                parts += [safe("\n".join(notes))] if notes else []
        return "\n\n".join(parts)

    def _stretches(self, sequence: Encoded) -> list[tuple[bool, str]]:
        stretches = []
        pairs = zip(sequence.input_ids, sequence.labels, strict=True)
        for trained, group in itertools.groupby(pairs, lambda pair: pair[1] != IGNORE):
            text = self.tokenizer.decode([token for token, _ in group], clean_up_tokenization_spaces=False)
            if sequence.images:
                text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text)
            if len(text) > _LONGEST_STRETCH + 100:
                half = _LONGEST_STRETCH // 2
                text = f"{text[:half]} […{len(text) - 2 * half:,} characters not shown…] {text[-half:]}"
            stretches.append((trained, text))
        return stretches


def _lengths(data: SequenceSet) -> str:
    if not data.lengths.any():
        return ""
    shortest, median, high, longest = np.percentile(data.lengths, [0, 50, 95, 100], method="nearest")
    return f": lengths from {shortest:,} to {longest:,}, median {median:,}, 95% up to {high:,}"
