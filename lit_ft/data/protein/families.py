"""Families of proteins as sets of token sequences: to train on, to score, or to fill in.

A *span* is a run of residues that is cut out of a protein and moved behind its `<eos>`, where the model fills it in;
see `fim.py`. Spans are random in training and scoring. For prediction they are the *blanks*, which the user marks with
`?`.
"""

import dataclasses
import hashlib
import re
from collections.abc import Iterator

import numpy as np

from lit_ft.common.batch import BLANK, IGNORE, Encoded, Group, Query
from lit_ft.data.protein import fim
from lit_ft.data.protein.fasta import Protein
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.processing import proteins

Families = dict[str, list[Protein]]
"""The homologous proteins of each family, by the family's name."""

_CLS_AND_EOS = 2  # the tokens that a protein without spans takes besides its residues


class FamilySet(SequenceSet):
    """A set in which each sequence concatenates homologues of one family, with random spans to fill in.

    Which homologues share a sequence is drawn once, so that every epoch has the same number of steps.

    Args:
        name: The set's name.
        families: The proteins, each of which fits `max_length` by itself.
        summary: What became of the files' records.
        max_length: The most tokens in a sequence.
        seed: Decides which homologues share a sequence, their order and their spans.
        fim_only: Whether only the filled-in tokens have labels.
        redraw_each_epoch: Whether each epoch has a new order and new spans. Sets that are scored keep theirs.
    """

    def __init__(
        self,
        name: str,
        families: Families,
        summary: Summary,
        max_length: int,
        seed: int,
        fim_only: bool,
        redraw_each_epoch: bool,
    ) -> None:
        self.families = families
        self._seed = seed
        self._fim_only = fim_only
        self._redraw_each_epoch = redraw_each_epoch

        self._sequence_names: list[str] = []
        self._homologues: list[list[str]] = []  # for each sequence, the residues of its proteins
        for family_index, (family, members) in enumerate(families.items()):
            rng = np.random.default_rng([seed, family_index])
            for number, homologues in enumerate(_pack_homologues(members, max_length, rng), 1):
                self._sequence_names.append(f"{family}:{number}")
                self._homologues.append(homologues)

        num_sequences = len(self._homologues)
        lengths = []
        num_trained_tokens = []
        for record in range(num_sequences):
            labels = self._draw_sequence(record, epoch=0).labels
            lengths.append(len(labels))
            num_trained_tokens.append(len(labels) - labels.count(IGNORE))

        digest = hashlib.sha256(repr([self._homologues, fim_only]).encode()).hexdigest()
        summary = dataclasses.replace(summary, digest=digest)
        has_query = np.zeros(num_sequences, dtype=bool)
        rows = np.arange(num_sequences)
        super().__init__(name, summary, rows, np.array(lengths), np.array(num_trained_tokens), has_query)

    def group(self, index: int, epoch: int = 0) -> Group:
        """Return the sequence at `index` as it is drawn for `epoch`, as a group of one."""
        return [self._draw_sequence(int(self._records[index]), epoch if self._redraw_each_epoch else 0)]

    def _draw_sequence(self, record: int, epoch: int) -> Encoded:
        """Encode the homologues of sequence number `record`, in an order and with spans that follow from the seed."""
        homologues = self._homologues[record]
        rng = np.random.default_rng([self._seed, epoch, record, 1])
        shuffled = [homologues[index] for index in rng.permutation(len(homologues))]
        with_spans = [(residues, fim.draw_spans(len(residues), rng)) for residues in shuffled]
        return fim.encode_proteins(self._sequence_names[record], with_spans, self._fim_only)

    @property
    def row_count(self) -> int:
        """The number of proteins in the set, each of which is a row of the user's data."""
        return sum(len(self._homologues[record]) for record in self._records)


def _pack_homologues(members: list[Protein], max_length: int, rng: np.random.Generator) -> Iterator[list[str]]:
    """Shuffle a family, and yield its proteins' residues in lists that fit `max_length` whatever spans they get."""
    homologues: list[str] = []
    tokens_left = max_length
    for index in rng.permutation(len(members)):
        residues = members[index].residues
        num_tokens = len(residues) + fim.MAX_ADDED_TOKENS
        if num_tokens > tokens_left:
            yield homologues
            homologues = []
            tokens_left = max_length
        homologues.append(residues)
        tokens_left -= num_tokens
    if homologues:
        yield homologues


def find_blanks(residues: str) -> fim.Spans:
    """Return the span of each run of `?`, which stands for residues that are to be filled in."""
    return [match.span() for match in re.finditer(f"[{BLANK}]+", residues)]


class InfillSet(SequenceSet):
    """A set of prompts for prediction: each protein that has blanks, after as many complete homologues as fit."""

    def __init__(self, name: str, families: Families, summary: Summary, max_length: int) -> None:
        self._max_length = max_length
        self._complete_homologues: dict[str, list[str]] = {}
        self._proteins_to_fill: list[tuple[str, Protein]] = []  # each with the name of its family
        for family, members in families.items():
            self._complete_homologues[family] = [member.residues for member in members if BLANK not in member.residues]
            self._proteins_to_fill += [(family, member) for member in members if BLANK in member.residues]

        num_queries = len(self._proteins_to_fill)
        no_tokens = np.zeros(num_queries, dtype=int)  # nothing here is trained on or scored
        has_query = np.ones(num_queries, dtype=bool)
        super().__init__(name, summary, np.arange(num_queries), no_tokens, no_tokens, has_query)

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        """Return the protein at `index` as a `Query` for generation, and its prompt, whose labels mark the blanks.

        `number` becomes `Query.number`, the query's index in the set.
        """
        family, protein = self._proteins_to_fill[self._records[index]]
        tokens_left = self._max_length - len(protein.residues) - fim.MAX_ADDED_TOKENS
        context = []
        for residues in self._complete_homologues[family]:
            tokens_left -= len(residues) + _CLS_AND_EOS
            if tokens_left < 0:
                break
            context.append((residues, fim.Spans()))
        context.reverse()  # files list the nearest homologues first, and those go next to the protein

        blanked_protein = (protein.residues, find_blanks(protein.residues))
        prompt = fim.encode_proteins(protein.name, [*context, blanked_protein], fim_only=True)

        # A `?` is encoded as `<unk>`, and the blanks have been moved behind the last `<eos>`.
        first_moved = len(prompt.input_ids) - prompt.input_ids[::-1].index(proteins.EOS)
        prompt.labels = [
            proteins.BLANK if position >= first_moved and token == proteins.UNK else IGNORE
            for position, token in enumerate(prompt.input_ids)
        ]
        return Query(number, protein.name, protein.residues, None), prompt
