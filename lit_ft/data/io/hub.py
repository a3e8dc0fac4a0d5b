"""Load a data set from the Hub, or from a clone of one, with the cells that its files hold.

`datasets` guesses the types of a CSV or JSON file's columns, and so changes cells: `007` becomes 7, a 4 beside a 1.10
becomes 4.0, and `2024-05-01` gets a time of day. Where it may have, the files are read again without guessing.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeAlias

import pyarrow as pa

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.features import class_names
from lit_ft.data.io.json_files import VerbatimFloat, decode_line
from lit_ft.data.io.readers import file_kind, read_file

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

    AnyDataset: TypeAlias = Dataset | IterableDataset

ExactRows = Callable[[Any], Iterable[object]]
"""From a data set to the cells of its rows as its files hold them."""

_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")


@dataclass
class HubDataset:
    """A data set as the user has named it."""

    name: str
    config: str | None
    revision: str | None
    streaming: bool

    def load(self, split: str | None = None, **builder_options: object) -> Any:
        """Return one split or slice, or else a map from name to split."""
        import datasets

        if self.streaming:
            builder_options["streaming"] = True
        return datasets.load_dataset(self.name, self.config, split=split, revision=self.revision, **builder_options)

    def undo_guesses(self, dataset: "AnyDataset", split: str) -> "tuple[AnyDataset, ExactRows | None]":
        """Return the data set to read in place of a loaded split, and how to get its cells if not by iterating it."""
        if dataset.info.builder_name == "csv" and (columns := _guessed_csv_columns(dataset)):
            return self._read_csv_as_text(dataset, split, columns)
        if dataset.info.builder_name == "json" and dataset.features:
            guessed = [field.name for field in dataset.features.arrow_schema if _may_change_json(field.type)]
            if guessed:
                return self._read_json_files(dataset, split, guessed)
        return dataset, None

    def _read_csv_as_text(
        self, dataset: "AnyDataset", split: str, columns: dict[str, bool]
    ) -> "tuple[AnyDataset, ExactRows | None]":
        """Load a CSV data set again with some columns as text. `columns` says which of them pandas read as numbers."""
        number_columns = [column for column, has_numbers in columns.items() if has_numbers]
        try:
            as_text = self.load(split, converters=dict.fromkeys(columns, str), keep_default_na=False, na_values=[""])
        except ValueError:  # offline, with only the first form in the cache
            self._warn_of_guesses(columns)
            return dataset, None
        return as_text, lambda rows: (_restore_numbers(cells, number_columns) for cells in rows)

    def _read_json_files(
        self, dataset: "AnyDataset", split: str, guessed_columns: list[str]
    ) -> "tuple[AnyDataset, ExactRows | None]":
        """Have our own reader parse the files of a JSON data set, unless its card says how they are to be read."""
        import datasets

        try:
            with TemporaryDirectory() as empty_cache:  # from the real one, the builder would take the guessed features
                builder = datasets.load_dataset_builder(
                    self.name, self.config, revision=self.revision, cache_dir=empty_cache
                )
        except OSError:  # offline, where only the converted rows are at hand
            self._warn_of_guesses(guessed_columns)
            return dataset, None

        urls_by_split = builder.config.data_files
        has_own_types = builder.info.features or builder.config.field or builder.config.encoding != "utf-8"
        if has_own_types or any(file_kind(Path(url)) != "json" for urls in urls_by_split.values() for url in urls):
            return dataset, None

        if self.streaming:  # a stream has features only if its files have a row on each line
            lines = datasets.load_dataset(
                "text", data_files=urls_by_split, split=split, streaming=True, encoding="utf-8-sig"
            )
            return lines, lambda rows: (decode_line(row["text"]) for row in rows if row["text"].strip())

        sizes = {name: info.num_examples for name, info in dataset.info.splits.items()}
        slices = datasets.ReadInstruction.from_spec("+".join(sizes) if split == "all" else split).to_absolute(sizes)
        download = datasets.DownloadManager().download  # the files are in its cache by now
        files_and_bounds = [(download(list(urls_by_split[span.splitname])), span.from_, span.to) for span in slices]
        exact_rows = partial(_rows_of_files, files_and_bounds)

        # `datasets` also makes rows of what has other columns or none, such as an agent's trace or bare values.
        return dataset, exact_rows if _starts_alike(exact_rows(dataset), dataset) else None

    def _warn_of_guesses(self, columns: Iterable[str]) -> None:
        """Warn that the cells of some columns may not be what the files hold."""
        log.warning(
            f"The files of {self.name} can't be reached, so {', '.join(columns)} have the types that datasets guessed, "
            "which may rewrite numbers and dates. To avoid that, give a folder with a copy of the files."
        )


def _may_change_json(data_type: pa.DataType) -> bool:
    """Return whether JSON values may differ after they have been stored with a type that was guessed for them."""
    if data_type.num_fields:  # an object or a list
        return any(_may_change_json(data_type.field(index).type) for index in range(data_type.num_fields))
    return not (pa.types.is_string(data_type) or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type))


def _rows_of_files(files_and_bounds: list[tuple[list[str], int, int]], _dataset: object) -> Iterator[object]:
    """Yield the cells of some slices, each given as the files of a split, its first row and the row after its last."""
    for files, start, stop in files_and_bounds:
        rows = (row.cells for file in files for row in read_file(Path(file), columns={}))
        yield from itertools.islice(rows, start, stop)


def _starts_alike(rows: Iterator[object], dataset: "Dataset") -> bool:
    """Return whether the first of some rows can be read, and has only columns that the data set has."""
    try:
        cells = next(rows, None)
    except UsageError:
        return False
    return isinstance(cells, Mapping) and cells.keys() <= set(dataset.column_names)


def _guessed_csv_columns(dataset: "AnyDataset") -> dict[str, bool]:
    """Return the columns that pandas may have changed in reading a CSV file, each with whether it saw numbers there.

    It takes `007` for 7, `1.10` for 1.1 and `NA` for an empty cell.
    """
    features = dataset.features or {}
    flags = [column for column, feature in features.items() if getattr(feature, "dtype", None) == "bool"]
    kept_columns = {*class_names(features), *flags}
    first_row: Mapping[str, object] = next(iter(dataset), {})
    return {
        column: type(value) in (int, float)
        for column, value in first_row.items()
        if column not in kept_columns and type(value) in (str, int, float, type(None))
    }


def _restore_numbers(cells: Mapping[str, object], number_columns: Collection[str]) -> dict[str, object]:
    """Return the cells of a CSV row that was read as text, without empty ones, and with the numbers of some columns.

    A text becomes a number only if that is printed as the same text, so `007` stays a text.
    """
    restored = {column: cell for column, cell in cells.items() if cell not in ("", None)}
    for column in number_columns:
        cell = restored.get(column)
        if isinstance(cell, str) and (number := _JSON_NUMBER.fullmatch(cell)):
            restored[column] = VerbatimFloat(cell) if number["fraction"] else int(cell)
    return restored
