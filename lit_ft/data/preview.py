"""Sequences with their trained tokens marked, and a prompt's scored samples, for a terminal or a notebook."""

import html
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.common.console import escape_control_characters, format_count
from lit_ft.data.sets import SequenceSet
from lit_ft.processing.images import LazyImage
from lit_ft.reporting.rewards import ShownGroup, advice_without_signal, format_reward, rank_samples, rewards_differ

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


class NoSamples(NamedTuple):
    """Stands in a preview for the samples of a model that this machine can't run."""

    reason: str


@dataclass(repr=False)
class Preview:
    """The first sequences of each set with their trained tokens marked, and the rows that were cut or skipped."""

    sets: Mapping[str, list[SequenceSet]]
    """The sets of each stage."""
    tokenizer: PreTrainedTokenizerBase
    examples: int
    """How many examples are shown of each training set. A preference pair counts as one. Other sets show one."""
    group: ShownGroup | NoSamples | None = None
    """The scored samples of one prompt, if the objective trains on rewards."""
    trains_tokens: bool = True
    """Whether the model learns tokens, and not a score for each sequence."""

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
        if any(data.kind == "prompts" for data in self.sets["train"]):
            paragraphs[0] += " A prompt has none, since the model is trained on its own samples."
        if not self.trains_tokens:
            paragraphs = ["Each sequence is scored as a whole."]
        for stage, sets in self.sets.items():
            for data in sets:
                paragraphs += self._render_set(stage, data, style)
        if self.group is not None:
            paragraphs.append(_render_group(self.group, style))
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
            pieces.append(style.trained(text) if is_trained and self.trains_tokens else style.plain(text))
        return "".join(pieces)

    def _spans(self, sequence: Encoded) -> Iterator[tuple[bool, str]]:
        """Yield each run of trained or untrained tokens: whether it is trained, and its text, shortened if long."""
        tokens_and_labels = zip(sequence.input_ids, sequence.labels, strict=True)
        for is_trained, span in itertools.groupby(tokens_and_labels, lambda pair: pair[1] != IGNORE):
            text = self.tokenizer.decode([token for token, _ in span], clean_up_tokenization_spaces=False)
            if sequence.images:
                text = _count_repeated_tokens(text)
            yield is_trained, _without_long_middle(text)


def group_text(group: ShownGroup | NoSamples, color: bool) -> str:
    """Return the end of a preview's text, with a terminal's colour codes if `color` is set."""
    return _render_group(group, _COLORED if color else _PLAIN)


def _render_group(group: ShownGroup | NoSamples, style: _Style) -> str:
    """Return a prompt's samples from the best to the worst, each with its rewards, and what they would teach."""
    if isinstance(group, NoSamples):
        return style.plain(f"══ no samples\n{group.reason}")

    heading = f"══ {format_count(len(group['samples']), 'sample')} of {group['id']}"
    if group["target"] is not None:
        heading += f"\ntarget: {_without_long_middle(group['target'])}"
    paragraphs = [style.plain(heading)]

    for sample, times in rank_samples(group):
        by_function = ", ".join(f"{name} {format_reward(value)}" for name, value in sample["rewards"].items())
        facts = [f"reward {format_reward(sample['reward'])} ({by_function})", f"advantage {sample['advantage']:+.2f}"]
        if sample["truncated"]:
            facts.append("truncated")
        if times > 1:
            facts.append(f"sampled {times} times")
        extras = "".join(f"\n{name}: {_without_long_middle(value)}" for name, value in sample["extras"].items())
        text = style.trained(_without_long_middle(sample["text"]))
        paragraphs.append(style.plain(f"── {', '.join(facts)}\n") + text + style.plain(extras))
    return "\n\n".join([*paragraphs, style.plain(_describe_signal(group))])


def _describe_signal(group: ShownGroup) -> str:
    """Return what training would learn from a group, and what to try if that is nothing."""
    if rewards_differ(group):
        return "The rewards differ, so training makes the samples with an advantage above 0 more likely."

    samples = group["samples"]
    metrics = {"truncated": sum(sample["truncated"] for sample in samples) / len(samples)}
    if known := [sample["reward"] for sample in samples if sample["reward"] is not None]:
        metrics["reward"] = known[0]  # they are all the same
    return (
        "This group has no signal: no sample has a higher reward than another, so it teaches nothing. "
        f"That matters only if most prompts are like it. {advice_without_signal(metrics)}"
    )


def _title(sequence: Encoded) -> str:
    """Return a sequence's heading: its id, any role such as `chosen`, its numeric fields and its counts of tokens."""
    names = [str(sequence.id)]
    if sequence.role:
        names.append(sequence.role)
    names += [f"{name}={value}" for name, value in sequence.fields.items() if isinstance(value, int | float)]
    if sequence.text is not None:
        label = f", label={sequence.fields['label']}" if "label" in sequence.fields else ""
        return f"── {', '.join(names)}{label}: {len(sequence.input_ids)} tokens\n"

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
