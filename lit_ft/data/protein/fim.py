"""Fill-in-the-middle (FIM) for proteins, as in ProtMamba.

Spans are cut out of a protein and replaced by numbered masks. They follow its `<eos>`, each after its mask again. With
the span `KT`, the protein `MKTA` becomes `<cls> M <mask-1> A <eos> <mask-1> K T`.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.processing.proteins import CLS, EOS, FIRST_MASK, IDS, MAX_SPANS, UNK

Spans = list[tuple[int, int]]
"""The start and stop index of each span among a protein's residues, in order."""
MAX_ADDED_TOKENS = 2 + 2 * MAX_SPANS
"""The most tokens that a protein takes besides its residues: `<cls>`, `<eos>`, and each mask twice."""
_MAX_SHARE_OF_GAP = 0.2


def draw_spans(length: int, rng: np.random.Generator) -> Spans:
    """Draw random spans, about one on average, for a protein of `length` residues.

    A span takes at most a fifth of the gap from its start to the next span's start, or to the protein's end.
    """
    num_starts = min(rng.poisson(1), MAX_SPANS, length)
    starts = sorted(rng.choice(length, num_starts, replace=False).tolist())

    spans = []
    for start, gap_end in itertools.pairwise([*starts, length]):
        max_span_length = int(_MAX_SHARE_OF_GAP * (gap_end - start))
        if max_span_length > 0:
            spans.append((start, start + int(rng.integers(1, max_span_length + 1))))
    return spans


def move_spans_to_end(residues: str, spans: Spans) -> list[tuple[int, int]]:
    """Return the (token id, position) pairs of one protein, with its spans masked and moved behind its `<eos>`.

    Residues count from 1 and keep their position when they are moved. A mask has that of its span's first residue.
    """
    tokens = [(IDS.get(residue, UNK), position) for position, residue in enumerate(residues, 1)]
    masked_protein = [(CLS, 0)]
    moved_spans = [(EOS, 0)]
    previous_stop = 0
    for span_index, (start, stop) in enumerate(spans):
        mask = (FIRST_MASK + span_index, start + 1)
        masked_protein += [*tokens[previous_stop:start], mask]
        moved_spans += [mask, *tokens[start:stop]]
        previous_stop = stop
    return masked_protein + tokens[previous_stop:] + moved_spans


def is_filled_in(ids: Sequence[int]) -> list[bool]:
    """Return for each token whether a FIM-only loss trains it: those after a protein's `<eos>`, and every `<cls>`."""
    is_trained = []
    after_eos = False
    for token in ids:
        is_trained.append(after_eos or token == CLS)
        if token == EOS:
            after_eos = True
        elif token == CLS:
            after_eos = False
    return is_trained


def encode_proteins(name: str, proteins: Sequence[tuple[str, Spans]], fim_only: bool) -> Encoded:
    """Encode proteins, each given as its residues and its spans, as one sequence called `name`.

    The sequence's extras give each token its position within its protein, and the index of that protein. With
    `fim_only`, only the filled-in tokens have labels.
    """
    ids: list[int] = []
    positions: list[int] = []
    protein_indices: list[int] = []
    for protein_index, (residues, spans) in enumerate(proteins):
        protein_ids, protein_positions = zip(*move_spans_to_end(residues, spans), strict=True)
        ids += protein_ids
        positions += protein_positions
        protein_indices += [protein_index] * len(protein_ids)

    if fim_only:
        labels = [token if is_trained else IGNORE for token, is_trained in zip(ids, is_filled_in(ids), strict=True)]
    else:
        labels = list(ids)
    labels[0] = IGNORE  # nothing comes before the first token to predict it from
    return Encoded(name, ids, labels, {"position_ids": positions, "seq_position_ids": protein_indices})
