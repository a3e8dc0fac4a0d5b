"""Families of proteins as sets of sequences: to train on, to score, or to fill in."""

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


class FamilySet(SequenceSet):
    """Which homologues share a sequence is drawn once, so every epoch has the same number of steps."""

    def __init__(
        self, name: str, families: Families, summary: Summary, max_length: int, seed: int, fim_only: bool, redraws: bool
    ) -> None:
        self.families, self._seed, self._fim_only, self._redraws = families, seed, fim_only, redraws
        self._groups = [
            (f"{family}:{number}", group)
            for index, (family, members) in enumerate(families.items())
            for number, group in enumerate(_groups(members, max_length, np.random.default_rng([seed, index])), 1)
        ]
        digest = hashlib.sha256(repr([[group for _, group in self._groups], fim_only]).encode()).hexdigest()
        sequences = (self._draw(record, 0) for record in range(len(self._groups)))
        lengths, trained = np.array([(len(s.labels), len(s.labels) - s.labels.count(IGNORE)) for s in sequences]).T
        summary = dataclasses.replace(summary, digest=digest)
        super().__init__(name, summary, np.arange(len(lengths)), lengths, trained, np.zeros(len(lengths), dtype=bool))

    def group(self, index: int, epoch: int = 0) -> Group:
        return [self._draw(int(self._records[index]), epoch if self._redraws else 0)]

    def _draw(self, record: int, epoch: int) -> Encoded:
        (name, group), random = self._groups[record], np.random.default_rng([self._seed, epoch, record, 1])
        drawn = [(group[i], fim.draw_spans(len(group[i]), random)) for i in random.permutation(len(group))]
        return fim.concatenate(name, drawn, self._fim_only)

    @property
    def row_count(self) -> int:
        return sum(len(self._groups[record][1]) for record in self._records)


def _groups(members: list[Protein], max_length: int, random: np.random.Generator) -> Iterator[list[str]]:
    group: list[str] = []
    room = max_length
    for index in random.permutation(len(members)):
        size = len(members[index].residues) + fim.MOST_ADDED
        if size > room:
            yield group
            group, room = [], max_length
        group.append(members[index].residues)
        room -= size
    if group:
        yield group


def blanks_of(residues: str) -> fim.Spans:
    return [match.span() for match in re.finditer(f"[{BLANK}]+", residues)]


class InfillSet(SequenceSet):
    """Each protein that has blanks, after as many of its file's whole proteins as fit."""

    def __init__(self, name: str, families: Families, summary: Summary, max_length: int) -> None:
        self._max_length = max_length
        self._context = {
            family: [p.residues for p in own if BLANK not in p.residues] for family, own in families.items()
        }
        self._asked = [(family, p) for family, own in families.items() for p in own if BLANK in p.residues]
        none = np.zeros(len(self._asked), dtype=int)
        super().__init__(name, summary, np.arange(len(none)), none, none, none == 0)

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        family, protein = self._asked[self._records[index]]
        room, context = self._max_length - len(protein.residues) - fim.MOST_ADDED, []
        for residues in self._context[family]:
            if (room := room - len(residues) - 2) < 0:
                break
            context.append((residues, fim.Spans()))
        # Files list the nearest homologues first, and those go next to the protein.
        prompt = fim.concatenate(protein.name, [*context[::-1], (protein.residues, blanks_of(protein.residues))], True)
        own = len(prompt.input_ids) - prompt.input_ids[::-1].index(proteins.EOS)
        prompt.labels = [
            proteins.BLANK if at >= own and token == proteins.UNK else IGNORE
            for at, token in enumerate(prompt.input_ids)
        ]
        return Query(number, protein.name, protein.residues, None), prompt
