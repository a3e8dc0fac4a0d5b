"""The data module for families of proteins."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from lit_ft.common.batch import BLANK, Encoded, Tensors
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.base import HasInputSpec, PlannedData
from lit_ft.data.protein import fim
from lit_ft.data.protein.families import Families, FamilySet, InfillSet, blanks_of
from lit_ft.data.protein.fasta import Protein, find_families, read_family
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.processing import proteins


class ProteinData(PlannedData):
    """Homologous proteins, concatenated, with spans moved to each one's end: fill-in-the-middle.

    Args:
        train: An A3M or FASTA file, a folder or glob of them, a list of those, or a map from name to one. A file is
            one family.
        val: Validation sets, given like `train`. Each is scored twice, as `<set>_all` and `<set>_fim`.
        test: Test sets, scored in the same way.
        predict: Files in which some proteins have a `?` for each residue that is to be filled in. A file's other
            proteins are their context.
        train_on: Train `all` tokens, or only those that are filled in.
        batch_size: Sequences per device and micro-batch.
        eval_batch_size: The same for validation, testing and infilling.
        max_length: The most tokens in a sequence of homologues.
        shuffle: Whether each epoch has an order of its own.
        val_split: A share (below 1) or a number of each training set's proteins or families to hold out.
        hold_out: Which of the two `val_split` counts.
        eval_size: The most sequences of each validation set that are scored: a seeded sample.
        long_rows: What to do with a protein that doesn't fit `max_length`. Cut and skipped ones are listed.
        bad_rows: What to do with a record that is empty or has other characters than residues and gaps.
        seed: Decides the order, the spans and the split. The default is the run's seed.
        num_workers: Processes that collate batches ahead of the model.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        train_on: Literal["all", "fim"] = "all",
        batch_size: int = 8,
        eval_batch_size: int | None = None,
        max_length: int = 2048,
        shuffle: bool = True,
        val_split: int | float | None = None,
        hold_out: Literal["proteins", "families"] = "proteins",
        eval_size: int | None = None,
        long_rows: Literal["cut", "skip", "error"] = "cut",
        bad_rows: Literal["error", "skip"] = "error",
        seed: int | None = None,
        num_workers: int = 0,
    ) -> None:
        super().__init__(locals())
        check_choice("data.train_on", train_on, ("all", "fim"))
        check_choice("data.hold_out", hold_out, ("proteins", "families"))
        if max_length <= fim.MOST_ADDED:
            raise UsageError(f"data.max_length must be above {fim.MOST_ADDED}, which a protein's masks may take.")
        self.train_on, self.hold_out = train_on, hold_out
        self.max_length: int = max_length
        self.test_collator = _with_choices

    def connect(self, model: HasInputSpec, default_tokenizer: str | None = proteins.NAME) -> None:
        tokenizer = model.input_spec(default_tokenizer).tokenizer
        if tokenizer.convert_ids_to_tokens(list(range(min(len(tokenizer), len(proteins.TOKENS))))) != proteins.TOKENS:
            raise UsageError("ProteinData needs a model of its own vocabulary. Set model.tokenizer=protein.")
        super().connect(model)

    def read(self, given: Any, stage: str) -> list[SequenceSet]:
        sets: list[SequenceSet] = []
        for name, files in find_families(given, stage).items():
            summary = Summary()
            read = {_family_name(path, files): self._read_family(path, summary, stage == "predict") for path in files}
            if not (families := {family: members for family, members in read.items() if members}):
                raise UsageError(f"{files[0]}: no protein can be used.")
            if stage == "predict":
                sets.append(InfillSet(name, families, summary, self.max_length))
                if not len(sets[-1]):
                    raise UsageError(f"{files[0]}: nothing to fill in. Write a {BLANK} for each unknown residue.")
            else:
                sets += self._sets(name, families, summary, scored=stage in ("val", "test"))
        return sets

    def _read_family(self, path: Path, summary: Summary, asks: bool) -> list[Protein]:
        members, most = [], self.max_length - fim.MOST_ADDED
        for protein, fault in read_family(path):
            summary.rows += 1
            blanks, option, action = blanks_of(protein.residues), "bad_rows", self.bad_rows
            if blanks and not asks:
                fault = fault or f"a {BLANK} is for predict; write X for an unknown residue"
            elif len(blanks) > proteins.MAX_SPANS:
                fault = fault or f"{len(blanks)} spans, and a protein has {proteins.MAX_SPANS} at most"
            if fault is None and len(protein.residues) > most:
                fault, option = f"{len(protein.residues):,} residues, and data.max_length leaves {most:,}", "long_rows"
                action = "error" if blanks and self.long_rows == "cut" else self.long_rows
            if fault is None or action == "cut":
                members.append(protein._replace(residues=protein.residues[:most]))
            if fault is not None and action == "error":
                raise UsageError(f"{protein.place}: {fault}. Fix that, or set data.{option}=skip.")
            if fault is not None:
                summary.notes.append(
                    ("skipped", protein.place, fault) if action == "skip" else ("cut", protein.place, f"cut: {fault}")
                )
        if not summary.rows:
            raise UsageError(f"{path}: no proteins.")
        return members

    def _sets(self, name: str, families: Families, summary: Summary, scored: bool) -> list[SequenceSet]:
        options: dict[str, Any] = {"max_length": self.max_length, "seed": self.seed, "redraws": not scored}
        if not scored:
            return [FamilySet(name, families, summary, fim_only=self.train_on == "fim", **options)]
        whole = FamilySet(f"{name}_all", families, summary, fim_only=False, **options)
        filled = FamilySet(f"{name}_fim", families, Summary(), fim_only=True, **options)
        (whole if self.train_on == "fim" else filled).in_overall_loss = False
        return [whole, filled]

    def split(self, data: SequenceSet) -> tuple[SequenceSet, list[SequenceSet]]:
        assert isinstance(data, FamilySet)

        def unit(family: str, protein: Protein) -> str:
            """Equal proteins go to the same side."""
            return family if self.hold_out == "families" else protein.residues

        units = list(dict.fromkeys(unit(family, p) for family, members in data.families.items() for p in members))
        count = self.held_out_count(len(units), f"{self.hold_out} of {data.name}")
        held = {units[index] for index in np.random.default_rng(self.seed).permutation(len(units))[:count]}
        kept, held_out = (
            {
                f: own
                for f, members in data.families.items()
                if (own := [p for p in members if (unit(f, p) in held) is side])
            }
            for side in (False, True)
        )
        [train] = self._sets(data.name, kept, data.summary, scored=False)
        return train, self._sets(data.name, held_out, Summary(), scored=True)


def _family_name(path: Path, files: list[Path]) -> str:
    return path.name if files[0].parent == path.parent else str(path)


def _with_choices(sequences: list[Encoded], pad_id: int) -> Tensors:
    return {**pad_right(sequences, pad_id), "choices": tuple(proteins.IDS[residue] for residue in proteins.AMINO_ACIDS)}
