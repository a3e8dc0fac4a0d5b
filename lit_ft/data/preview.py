"""Sequences with their trained tokens marked, for a terminal or a notebook."""

import html
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.common.console import escape_control_characters, format_count
from lit_ft.data.sets import SequenceSet
from lit_ft.processing.images import LazyImage

_SHOWN_CHARACTERS = 600
_MIN_HIDDEN_CHARACTERS = 100
_REPEATED_TOKEN = re.compile(r"(<[^<>]{1,40}>)\1{2,}")


@dataclass(frozen=True)
class _Style:
    """How a preview is written: as plain text, with a terminal's colours, or as HTML."""

    trained_format: str
    """A format string that marks trained text."""
    escape: Callable[[str], str] = str
    shows_thumbnails: bool = False

    def plain(self, text: str) -> str:
        """Return text in a form that is safe to show."""
        return self.escape(escape_control_characters(text))

    def trained(self, text: str) -> str:
        """Return text in a form that is safe to show, marked as trained."""
        return self.trained_format.format(self.plain(text))

    def image(self, image: LazyImage) -> str:
        """Return a line that stands for an image."""
        if self.shows_thumbnails:
            return f'<img src="{image.thumbnail()}" alt="{html.escape(image.name)}">\n'
        return self.plain(f"[{image.name}: {format_count(image.tokens, 'token')}]\n")


_PLAIN = _Style("⟦{}⟧")
_COLORED = _Style("\x1b[32m⟦{}⟧\x1b[0m")
_HTML = _Style('<span style="background: #2a52; color: #292">⟦{}⟧</span>', html.escape, shows_thumbnails=True)


@dataclass(repr=False)
class Preview:
    """The first sequences of each set with their trained tokens marked, and the rows that were cut or skipped."""

    sets: Mapping[str, list[SequenceSet]]
    """The sets of each stage."""
    tokenizer: PreTrainedTokenizerBase
    examples: int
    """How many examples are shown of each training set. A preference pair counts as one. Other sets show one."""

    def text(self, color: bool = False) -> str:
        """Return the preview as text, with a terminal's colour codes if `color` is set."""
        return self._render(_COLORED if color else _PLAIN)

    def __repr__(self) -> str:
        """Return the preview as plain text."""
        return self.text()

    def _repr_html_(self) -> str:
        """Return the preview as HTML with thumbnails of its images, which is what a notebook shows."""
        return f'<pre style="white-space: pre-wrap">{self._render(_HTML)}</pre>'

    def _render(self, style: _Style) -> str:
        """Return the whole preview in one style."""
        paragraphs = [f"Trained tokens are {style.trained('marked like this')}."]
        for stage, sets in self.sets.items():
            for data in sets:
                paragraphs += self._render_set(stage, data, style)
        return "\n\n".join(paragraphs)

    def _render_set(self, stage: str, data: SequenceSet, style: _Style) -> Iterator[str]:
        """Yield the paragraphs of one set: its heading, its first sequences and the notes on its rows."""
        yield style.plain(f"══ {stage} set {data.name}{_describe_lengths(data)}")

        shown_groups = self.examples if stage == "train" else 1
        for index in range(min(shown_groups, len(data))):
            is_only_a_prompt = not data.lengths[index]
            sequences = [data.query(index, 0)[1]] if is_only_a_prompt else data.group(index)
            for sequence in sequences:
                yield self._render_sequence(sequence, style)

        notes = [
            f"{place}: skipped: {cause}" if action == "skipped" else f"{place}: {cause}"
            for action, place, cause in data.summary.notes
        ]
        if notes:
            yield style.plain("\n".join(notes))

    def _render_sequence(self, sequence: Encoded, style: _Style) -> str:
        """Return a sequence's title, its images and its text with the trained tokens marked."""
        pieces = [style.plain(_title(sequence))]
        pieces += [style.image(image) for image in sequence.images]
        for is_trained, text in self._spans(sequence):
            pieces.append(style.trained(text) if is_trained else style.plain(text))
        return "".join(pieces)

    def _spans(self, sequence: Encoded) -> Iterator[tuple[bool, str]]:
        """Yield each run of trained or untrained tokens: whether it is trained, and its text, shortened if long."""
        tokens_and_labels = zip(sequence.input_ids, sequence.labels, strict=True)
        for is_trained, span in itertools.groupby(tokens_and_labels, lambda pair: pair[1] != IGNORE):
            text = self.tokenizer.decode([token for token, _ in span], clean_up_tokenization_spaces=False)
            if sequence.images:
                text = _count_repeated_tokens(text)
            yield is_trained, _without_long_middle(text)


def _title(sequence: Encoded) -> str:
    """Return a sequence's heading: its id, any role such as `chosen`, its numeric fields and its counts of tokens."""
    names = [str(sequence.id)]
    if sequence.role:
        names.append(sequence.role)
    names += [f"{name}={value}" for name, value in sequence.fields.items() if isinstance(value, int | float)]

    trained = sum(label != IGNORE for label in sequence.labels)
    return f"── {', '.join(names)}: {len(sequence.input_ids)} tokens, {trained} trained\n"


def _count_repeated_tokens(text: str) -> str:
    """Replace each run of one special token, such as those that stand for an image, with `<token>×count`."""
    return _REPEATED_TOKEN.sub(lambda match: f"{match[1]}×{len(match[0]) // len(match[1])}", text)


def _without_long_middle(text: str) -> str:
    """Return a long text with a note in place of its middle, and a short one as it is."""
    hidden = len(text) - _SHOWN_CHARACTERS
    if hidden <= _MIN_HIDDEN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} […{hidden:,} characters not shown…] {text[-half:]}"


def _describe_lengths(data: SequenceSet) -> str:
    """Return the end of a set's heading, with the spread of its lengths. A set of prompts alone has none."""
    if not data.lengths.any():
        return ""
    shortest, median, high, longest = np.percentile(data.lengths, [0, 50, 95, 100], method="nearest")
    return f": lengths from {shortest:,} to {longest:,}, median {median:,}, 95% up to {high:,}"
