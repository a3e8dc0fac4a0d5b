"""The data module for families of proteins."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from lit_ft.common.batch import BLANK, Encoded, Tensors
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.base import PlannedData
from lit_ft.data.protein import fim
from lit_ft.data.protein.families import Families, FamilySet, InfillSet, find_blanks
from lit_ft.data.protein.fasta import Protein, find_families, read_family
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.data.staged import HasInputSpec
from lit_ft.processing import proteins


class ProteinData(PlannedData):
    """A data module for fill-in-the-middle training on families of proteins.

    Each sequence concatenates homologous proteins, and random spans of each protein are moved to its end.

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
        if max_length <= fim.MAX_ADDED_TOKENS:
            raise UsageError(f"data.max_length must be above {fim.MAX_ADDED_TOKENS}, which a protein's masks may take.")
        self.train_on = train_on
        self.hold_out = hold_out
        self.max_length: int = max_length
        self.test_collator = _collate_with_amino_acid_choices

    def connect(self, model: HasInputSpec, default_tokenizer: str | None = proteins.NAME) -> None:
        """Attach this data to `model`, after checking that its vocabulary starts with the protein tokens.

        `default_tokenizer` is for a model that has no tokenizer of its own.
        """
        tokenizer = model.input_spec(default_tokenizer).tokenizer
        first_ids = list(range(min(len(tokenizer), len(proteins.TOKENS))))
        if tokenizer.convert_ids_to_tokens(first_ids) != proteins.TOKENS:
            raise UsageError("ProteinData needs a model of its own vocabulary. Set model.tokenizer=protein.")
        super().connect(model)

    def read(self, sources: object, stage: str) -> list[SequenceSet]:
        """Read and check the protein files that the data option of `stage` names, and return their sets."""
        is_prediction = stage == "predict"
        sets: list[SequenceSet] = []
        for name, files in find_families(sources, stage).items():
            summary = Summary()
            all_families = {
                _family_name(path, files): self._read_family(path, summary, allow_blanks=is_prediction)
                for path in files
            }
            families = {family: members for family, members in all_families.items() if members}
            if not families:
                raise UsageError(f"{files[0]}: no protein can be used.")

            if is_prediction:
                infill_set = InfillSet(name, families, summary, self.max_length)
                if len(infill_set) == 0:
                    raise UsageError(f"{files[0]}: nothing to fill in. Write a {BLANK} for each unknown residue.")
                sets.append(infill_set)
            elif stage in ("val", "test"):
                sets += self._build_scored_sets(name, families, summary)
            else:
                sets.append(self._build_training_set(name, families, summary))
        return sets

    def _read_family(self, path: Path, summary: Summary, allow_blanks: bool) -> list[Protein]:
        """Return the usable proteins of a file. `summary` counts its records, and notes those cut or skipped."""
        max_residues = self.max_length - fim.MAX_ADDED_TOKENS
        members = []
        for protein, record_fault in read_family(path):
            summary.rows += 1
            blanks = find_blanks(protein.residues)
            if fault := record_fault or _find_blank_fault(blanks, allow_blanks):
                _skip_or_refuse(protein, fault, "bad_rows", self.bad_rows, summary)
            elif len(protein.residues) <= max_residues:
                members.append(protein)
            else:
                fault = f"{len(protein.residues):,} residues, and data.max_length leaves {max_residues:,}"
                if self.long_rows == "cut" and not blanks:  # a protein that is to be filled in must stay whole
                    members.append(protein._replace(residues=protein.residues[:max_residues]))
                    summary.notes.append(("cut", protein.place, f"cut: {fault}"))
                else:
                    _skip_or_refuse(protein, fault, "long_rows", self.long_rows, summary)

        if not summary.rows:
            raise UsageError(f"{path}: no proteins.")
        return members

    def _build_training_set(self, name: str, families: Families, summary: Summary) -> FamilySet:
        """Return the families as a set that draws new spans in each epoch, with the labels that `train_on` asks for."""
        fim_only = self.train_on == "fim"
        return FamilySet(name, families, summary, self.max_length, self.seed, fim_only, redraw_each_epoch=True)

    def _build_scored_sets(self, name: str, families: Families, summary: Summary) -> list[SequenceSet]:
        """Return two sets with the same fixed spans: one scores all tokens, and one only those that are filled in.

        The one that matches `train_on` counts in the loss over all sets.
        """
        all_tokens = FamilySet(
            f"{name}_all", families, summary, self.max_length, self.seed, fim_only=False, redraw_each_epoch=False
        )
        filled_in = FamilySet(
            f"{name}_fim", families, Summary(), self.max_length, self.seed, fim_only=True, redraw_each_epoch=False
        )
        second_view = all_tokens if self.train_on == "fim" else filled_in
        second_view.in_overall_loss = False
        return [all_tokens, filled_in]

    def split(self, data: SequenceSet) -> tuple[SequenceSet, list[SequenceSet]]:
        """Hold `val_split` proteins or families out of a training set, and return the rest and the validation sets."""
        assert isinstance(data, FamilySet)
        keys = [self._split_key(family, protein) for family, members in data.families.items() for protein in members]
        distinct_keys = list(dict.fromkeys(keys))
        num_held_out = self.held_out_count(len(distinct_keys), f"{self.hold_out} of {data.name}")
        shuffled = np.random.default_rng(self.seed).permutation(len(distinct_keys))
        held_out_keys = {distinct_keys[index] for index in shuffled[:num_held_out]}

        train_families: Families = {}
        val_families: Families = {}
        for family, members in data.families.items():
            for protein in members:
                side = val_families if self._split_key(family, protein) in held_out_keys else train_families
                side.setdefault(family, []).append(protein)

        train_set = self._build_training_set(data.name, train_families, data.summary)
        return train_set, self._build_scored_sets(data.name, val_families, Summary())

    def _split_key(self, family: str, protein: Protein) -> str:
        """Return a protein's family or its residues, as a key. The split keeps proteins with the same key together."""
        return family if self.hold_out == "families" else protein.residues


def _find_blank_fault(blanks: fim.Spans, allow_blanks: bool) -> str | None:
    """Return what is wrong with a protein's runs of `?`, if anything."""
    if blanks and not allow_blanks:
        return f"a {BLANK} is for predict; write X for an unknown residue"
    if len(blanks) > proteins.MAX_SPANS:
        return f"{len(blanks)} spans, and a protein has {proteins.MAX_SPANS} at most"
    return None


def _skip_or_refuse(protein: Protein, fault: str, option: str, option_value: str, summary: Summary) -> None:
    """Note an unusable protein as skipped if `data.<option>` is set to `skip`, and raise a `UsageError` otherwise."""
    if option_value != "skip":
        raise UsageError(f"{protein.place}: {fault}. Fix that, or set data.{option}=skip.")
    summary.notes.append(("skipped", protein.place, fault))


def _family_name(path: Path, files: list[Path]) -> str:
    """Return the name of the family in `path`: the file's name, or its path if it is not beside the set's first."""
    return path.name if files[0].parent == path.parent else str(path)


def _collate_with_amino_acid_choices(sequences: list[Encoded], pad_id: int) -> Tensors:
    """Pad sequences into a batch, and add `choices`: the ids of the 20 amino acids.

    This collates the prompts for prediction, so that no other token is generated for a `?`.
    """
    choices = tuple(proteins.IDS[residue] for residue in proteins.AMINO_ACIDS)
    return {**pad_right(sequences, pad_id), "choices": choices}
