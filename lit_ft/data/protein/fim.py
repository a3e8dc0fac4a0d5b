"""Fill-in-the-middle, as in ProtMamba: spans are cut out of each protein and follow it, each after its mask."""

import itertools
from collections.abc import Sequence

import numpy as np

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.processing.proteins import CLS, EOS, FIRST_MASK, IDS, MAX_SPANS, UNK

Spans = list[tuple[int, int]]
"""The start and the stop of each, among a protein's residues."""
MOST_ADDED = 2 + 2 * MAX_SPANS
"""Tokens besides the residues: `<cls>`, `<eos>`, and each mask twice."""
_SHARE_OF_GAP = 0.2


def draw_spans(length: int, random: np.random.Generator) -> Spans:
    starts = sorted(random.choice(length, min(random.poisson(1), MAX_SPANS, length), replace=False).tolist())
    longest = [(start, int(_SHARE_OF_GAP * (end - start))) for start, end in itertools.pairwise([*starts, length])]
    return [(start, start + int(random.integers(1, most + 1))) for start, most in longest if most]


def arrange(residues: str, spans: Spans) -> list[tuple[int, int]]:
    """Each token with its position. Residues count from 1, and keep their position when they are moved."""
    placed = [(IDS.get(residue, UNK), position) for position, residue in enumerate(residues, 1)]
    kept, moved, at = [(CLS, 0)], [(EOS, 0)], 0
    for number, (start, stop) in enumerate(spans):
        mask = (FIRST_MASK + number, start + 1)
        kept += [*placed[at:start], mask]
        moved += [mask, *placed[start:stop]]
        at = stop
    return kept + placed[at:] + moved


def is_filled_in(ids: Sequence[int]) -> list[bool]:
    """What a FIM-only loss trains: the tokens after an `<eos>`, and every `<cls>`."""
    trained, after_end = [], False
    for token in ids:
        trained.append(after_end or token == CLS)
        after_end = token == EOS or (after_end and token != CLS)
    return trained


def concatenate(name: str, proteins: Sequence[tuple[str, Spans]], fim_only: bool) -> Encoded:
    placed = [(*pair, number) for number, protein in enumerate(proteins) for pair in arrange(*protein)]
    ids, positions, numbers = map(list, zip(*placed, strict=True))
    trained = is_filled_in(ids) if fim_only else [True] * len(ids)
    labels = [IGNORE] + [token if on else IGNORE for token, on in zip(ids[1:], trained[1:], strict=True)]
    return Encoded(name, ids, labels, {"position_ids": positions, "seq_position_ids": numbers})
