"""Reads the rows of a classifier or a reward model: something to score with its label, or a preference pair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_ft.common.batch import FieldValue
from lit_ft.data.encoding.column_names import ANSWER_COLUMNS
from lit_ft.data.encoding.encoded_row import EncodedRow
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.kept_columns import all_cells
from lit_ft.data.encoding.labels import Label, as_number, read_label
from lit_ft.data.encoding.prepare import DatasetEncoder, cells_by_name, note_columns, place_of
from lit_ft.data.encoding.values import Cells, normalize_name
from lit_ft.data.io.readers import Row
from lit_ft.data.io.sources import Source
from lit_ft.data.sets import Summary
from lit_ft.objectives.scores import names_in

_LABEL_COLUMNS = ("label", "labels")
_NO_LABEL = "it has no label. If that is in another column, say which, as in data.columns='{label: YOURS}'"


@dataclass
class ScoredRowsEncoder(DatasetEncoder):
    """Encodes data sets for a model with a score head. With `prompts_only`, a row needs no label."""

    listed_labels: Sequence[str] = ()
    """The option `model.labels`. A training row may have no other, and a whole number stands for one of them."""
    scores_answers: bool = False
    """Whether a completion is scored with its prompt, as by a reward model, and is not the row's label."""
    keeps_other_cells: bool = False

    def _other_key_inputs(self, source: Source) -> list[object]:
        options = [list(self.listed_labels), self.scores_answers, self.keeps_other_cells]
        return ["scored", *options, source.class_names()]

    def _read_example(self, row: Row, summary: Summary) -> tuple[Example, dict[str, object]]:
        named_cells = cells_by_name(row)
        cells = Cells(named_cells, self.columns)
        label_column = cells.first(_LABEL_COLUMNS)
        example, cells = self._read_without_label(named_cells, label_column)

        has_answer = not example.answers and _reads_answer(cells)
        if has_answer and not self.scores_answers:
            if label_column is not None:
                raise RowError(
                    "it has both a completion and a label. To score the two texts together, give them as messages. "
                    "To score the first alone, set data.columns='{text: YOURS}'"
                )
            label_column = cells.first(ANSWER_COLUMNS)
            example, cells = self._read_without_label(named_cells, label_column)

        if example.answers:
            example.fields = _margin_of(cells)
        elif (label := self._read_label(row, label_column, summary)) is not None:
            example.fields = {"label": label}
            cells.mark_read(str(label_column))
        elif not self.prompts_only:
            raise RowError(_NO_LABEL)

        if example.id == "":
            example.id = f"{Path(row.origin).name}:{row.number}"
        other_cells = {name: cell for name, cell in named_cells.items() if normalize_name(name) not in cells.read}
        kept = all_cells(other_cells, image_cell=None) if self.keeps_other_cells else {}
        note_columns(summary, named_cells, cells, kept)
        return example, kept

    def _read_without_label(self, named_cells: Mapping[str, object], label_column: str | None) -> tuple[Example, Cells]:
        """Return a row as an example in which its label has no part, with the cells that it was read from."""
        cells = Cells(named_cells, self.columns)
        # A `prediction` would be read as a reply. It is an earlier model's, and stays with the row's other cells.
        for name in (*_LABEL_COLUMNS, "kto_tag", "prediction"):
            cells.replace(name, None)
        if label_column is not None:
            cells.replace(label_column, None)
            cells.replace(cells.source_of(label_column), None)

        example = to_example(cells, "pairs", raw_prompts=self.encoder.raw_completions)
        if example is None:
            raise RowError(
                f"there is nothing to score in the columns {', '.join(map(str, named_cells)) or '(none)'}. "
                "Say which is which, as in data.columns='{text: YOURS, label: YOURS}'"
            )
        return example, cells

    def _read_label(self, row: Row, column: str | None, summary: Summary) -> Label | None:
        """Return a row's label, or None if it has none. The names of a `ClassLabel` column are noted in `summary`."""
        if column is None:
            return None
        cells = Cells(cells_by_name(row), self.columns)
        user_column = cells.source_of(column)
        if user_column in map(normalize_name, row.unlabelled):
            if self.prompts_only:
                return None
            raise RowError(f"its {user_column} is -1, which marks a row that has no label")

        cell = cells.peek(column)
        declared = next((names for name, names in row.classes.items() if normalize_name(name) == user_column), None)
        if declared:
            summary.declared_labels = declared
            cell = _with_class_names(cell, declared)
        label = read_label(cell, self.listed_labels)

        is_trained = not (self.is_scored or self.prompts_only)
        if label is not None and self.listed_labels and is_trained:
            for name in names_in(label):
                if name not in self.listed_labels:
                    raise RowError(f"its label {name!r} is not among model.labels")
        return label

    def _encode_example(self, example: Example) -> EncodedRow:
        encoded = self.encoder.for_training(example)
        for group in encoded.groups:
            for sequence in group:
                sequence.fields = example.fields
        return encoded

    def _note_example(self, example: Example, row: Row, summary: Summary) -> None:
        label = example.fields.get("label")
        if label is None:
            return
        summary.has_label_lists |= isinstance(label, list)
        for name in names_in(label):
            summary.count_label(name, 1, place_of(row))

    def _kind_of(self, example: Example) -> str:
        return "pairs" if example.answers else "labels"


def _reads_answer(cells: Cells) -> bool:
    """Return whether a row's format has read a completion beside its prompt."""
    column = cells.first(ANSWER_COLUMNS)
    return column is not None and cells.source_of(column) in cells.read


def _with_class_names(cell: object, names: list[str]) -> object:
    """Return the cell of a `ClassLabel` column, or of a list of them, with each number replaced by its class's name."""
    if isinstance(cell, list):
        return [_with_class_names(entry, names) for entry in cell]
    return names[cell] if isinstance(cell, int) and 0 <= cell < len(names) else cell


def _margin_of(cells: Cells) -> dict[str, FieldValue]:
    """Return a pair's own `margin` as a field for the loss, if it has one."""
    text = (cells.text("margin") or "").strip()
    if not text:
        return {}
    margin = as_number(text)
    if margin is None:
        raise RowError(f"margin must be a number, not {text!r}")
    return {"margin": margin}
