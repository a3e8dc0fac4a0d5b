"""Encodes all the rows of a data set into the cache, or finds them there from an earlier run.

A row is encoded as one or more groups, each of them a single sequence or the several that a loss compares. The cache
has one Arrow record for each group. Beside those it keeps a `Summary`, whose notes say which rows were skipped or
changed, and a stamp of each image file: its size and modification time, by which a changed image is noticed.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa
from filelock import FileLock
from tqdm.auto import tqdm

import lit_ft
from lit_ft.common.batch import Group
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic
from lit_ft.data.encoding import store
from lit_ft.data.encoding.column_names import ANSWER_COLUMNS
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.encoded_row import EncodedRow, TooLong
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.images import check_image_markers, read_images
from lit_ft.data.encoding.kept_columns import all_cells, kept_cells
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.encoding.offered_tools import offer_tools
from lit_ft.data.encoding.store import EncodedSet
from lit_ft.data.encoding.values import Cells, VerbatimDict, VerbatimList, normalize_name
from lit_ft.data.encoding.workers import parallel_map
from lit_ft.data.io.images import FileStamps, file_stamp
from lit_ft.data.io.readers import Row
from lit_ft.data.io.sources import Source
from lit_ft.data.sets import Summary

T = TypeVar("T")

# A worker encodes a chunk of rows at a time. A chunk ends at this many rows, or once it has this many characters.
_CHUNK_ROWS = 500
_CHUNK_CHARACTERS = 2**21
_CACHE_KEY_LENGTH = 32
_MAX_LISTED_VALUES = 100  # if each row has keys of its own, a summary's list of columns would grow without end
_PROGRESS_DELAY_SECONDS = 2


@dataclass
class RowRefused(UsageError):
    """A row can't be used, and the options don't allow it to be skipped."""

    place: str
    """The row's file and number."""
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}. {self.advice}."

    def __reduce__(self) -> tuple[type["RowRefused"], tuple[str, str, str]]:
        """Let the error be pickled with its fields, so that it can come back from a worker process."""
        return RowRefused, (self.place, self.cause, self.advice)


class _EncodedChunk(NamedTuple):
    """What a worker returns for a chunk of rows."""

    records: pa.RecordBatch
    summary: Summary
    image_stamps: FileStamps


@dataclass
class DatasetEncoder:
    """Encodes data sets with one choice of options. Its fields are all that decides the tokens, besides the rows."""

    encoder: Encoder
    columns: Mapping[str, str]
    """The option `data.columns`, which maps our column names to the user's."""
    skip_bad_rows: bool
    prompts_only: bool
    """Whether the rows are encoded for generation alone, with no labels."""
    row_kind: str = "examples"
    """The kind of rows that the objective (the loss) takes, such as `examples` or `pairs`. See `Example.kind`."""
    is_scored: bool = False
    """Whether the set is a validation or test set, in which a row with `choices` is a question to score."""
    kept_columns: Sequence[str] = ()
    """The columns whose cells are stored with each row's tokens, as `Objective.columns` names them."""

    def load(self, source: Source, cache: Path) -> EncodedSet:
        """Return a source's rows as an encoded set in the folder `cache`, encoding them first if they aren't there."""
        try:
            return self._load_through_cache(source, cache)
        except RowRefused as error:
            if "bad_rows" in error.advice and self._first_rows_are_all_bad(source):
                error = replace(error, advice="Skipping won't help: no row of the first ones can be used")
            raise UsageError(str(error)) from None

    def encode_streaming_row(self, row: Row) -> tuple[list[Group], Summary]:
        """Encode one row of streaming data without the cache, and return its groups of sequences and its summary.

        A row that is skipped has no groups.
        """
        summary = Summary()
        encoded = self._encode_row(row, summary, image_stamps={})
        if encoded is None:
            return [], summary
        if summary.kinds == [self.row_kind]:
            return encoded.groups, summary

        error = RowError(f"model.objective takes {self.row_kind}, not {summary.kinds[0]}")
        if not self.skip_bad_rows:
            raise RowRefused(place_of(row), str(error), _advice_for(error))
        return [], Summary(notes=[("skipped", place_of(row), str(error))])

    def _first_rows_are_all_bad(self, source: Source) -> bool:
        """Return whether skipping bad rows would leave none of a source's first rows, as with wrong column names."""
        skipping = replace(self, skip_bad_rows=True)
        first_rows = itertools.islice(source.rows(self.columns), _CHUNK_ROWS)
        try:
            return all(skipping._encode_row(row, Summary(), image_stamps={}) is None for row in first_rows)
        except UsageError:
            return False

    def _load_through_cache(self, source: Source, cache: Path) -> EncodedSet:
        """Open a source's folder in the cache, after writing it if it is missing or if an image file has changed."""
        with suppress(OSError):  # the lock will fail too, and say why
            cache.mkdir(parents=True, exist_ok=True)
        writable_cache = cache if os.access(cache, os.W_OK) else None
        fingerprint = source.fingerprint(writable_cache)
        folder = cache / self._cache_key(source, fingerprint)

        try:
            # Of the processes that share this cache, the first encodes. The others wait here, and then read its result.
            with FileLock(f"{folder}.lock"):
                if not folder.exists() or _images_have_changed(folder):
                    self._write_cache_folder(source, fingerprint, folder)
        except OSError as error:
            raise UsageError(
                f"Can't write to the cache {cache}: {error.strerror or 'no room'}. Set data.cache_dir."
            ) from None
        return EncodedSet(source.name, folder)

    def _cache_key(self, source: Source, fingerprint: str) -> str:
        """Return a hash of the rows' fingerprint, the tokenizer and every option that decides how they are encoded."""
        encoder = self.encoder
        tokenizer = encoder.tokenizer
        fast_tokenizer = getattr(tokenizer, "backend_tokenizer", None)

        image_inputs = None
        if encoder.vision:
            # The folders count too, since they decide which file an image's relative path names.
            image_inputs = [encoder.vision.settings, str(Path.cwd()), [str(path.resolve()) for path in source.files]]

        key_inputs = [
            store.VERSION,
            lit_ft.__version__,
            fingerprint,
            [str(path) for path in source.files] or source.name,  # the stored notes quote these names
            fast_tokenizer.to_str() if fast_tokenizer else sorted(tokenizer.get_vocab().items()),
            tokenizer.special_tokens_map,
            [encoder.chat.template, list(encoder.stop_ids), source.whole_files],
            [encoder.max_length, encoder.window, encoder.long_rows, encoder.raw_completions],
            image_inputs,
            [self.columns, self.skip_bad_rows, self.prompts_only, self.row_kind, self.is_scored],
            list(self.kept_columns),
            repr(encoder.offered_tools),  # as text, since the order of a schema's keys counts
            *self._other_key_inputs(source),
        ]
        key_text = json.dumps(key_inputs, sort_keys=True, default=str)
        return hashlib.sha256(key_text.encode()).hexdigest()[:_CACHE_KEY_LENGTH]

    def _other_key_inputs(self, source: Source) -> list[object]:
        """Return whatever else decides the rows of a subclass."""
        return []

    def _write_cache_folder(self, source: Source, fingerprint: str, folder: Path) -> None:
        """Encode a source into a folder of the cache, which appears whole or not at all."""
        vision = self.encoder.vision
        summary = Summary(placeholder=vision.placeholder if vision else None)
        summary.source_digest = f"{fingerprint} {json.dumps(self.columns, sort_keys=True)}"
        image_stamps: FileStamps = {}
        with atomic(folder) as draft:
            store.write(draft, self._encode_source(source, summary, image_stamps), summary, image_stamps)

    def _encode_source(self, source: Source, summary: Summary, image_stamps: FileStamps) -> Iterator[pa.RecordBatch]:
        """Yield the records of a source's rows a chunk at a time, and fill in `summary` and `image_stamps` on the way.

        At the end, a `UsageError` is raised if the rows are of mixed kinds or if none of them can be used.
        """
        record_count = 0
        with tqdm(
            desc=f"Encoding {source.name}",
            total=source.estimate_rows(),
            unit=" rows",
            delay=_PROGRESS_DELAY_SECONDS,
            leave=False,
        ) as progress:
            for chunk in parallel_map(self._encode_chunk, _numbered_chunks(source.rows(self.columns))):
                _merge_summary(summary, chunk.summary)
                if chunk.summary.used_template:
                    _add_distinct(summary.template_tokens, self._template_tokens_in(chunk.records))
                image_stamps.update(chunk.image_stamps)
                record_count += len(chunk.records)
                progress.update(chunk.summary.rows)
                yield chunk.records

        origin = source.files[0] if len(source.files) == 1 else source.name
        if len(summary.kinds) > 1:
            raise UsageError(f"{origin} mixes {' and '.join(summary.kinds)}. Put each kind in a set of its own.")
        if record_count == 0 and summary.notes:
            _, place, cause = summary.notes[0]
            raise UsageError(f"{origin}: no row can be used. {place}: {cause}.")
        if record_count == 0:
            raise UsageError(f"{origin}: no rows.")

    def _template_tokens_in(self, records: pa.RecordBatch) -> set[int]:
        """Return the ids of the chat template's own tokens that occur in these records.

        A base model may never have been trained on them, in which case the run must train their embeddings.
        """
        token_ids = records["input_ids"].flatten().flatten().unique().to_pylist()
        return set(token_ids) & set(self.encoder.chat.markup_tokens.values())

    def _encode_chunk(self, numbered_rows: list[tuple[int, Row]]) -> _EncodedChunk:
        """Encode some rows, each given with its index in the source, as the records that the cache stores."""
        summary = Summary(rows=len(numbered_rows))
        image_stamps: FileStamps = {}
        encoded_rows = []
        for index, row in numbered_rows:
            encoded = self._encode_row(row, summary, image_stamps)
            if encoded is not None:
                encoded_rows.append((index, encoded))
        return _EncodedChunk(store.to_records(encoded_rows), summary, image_stamps)

    def _encode_row(self, row: Row, summary: Summary, image_stamps: FileStamps) -> EncodedRow | None:
        """Encode one row, and record in `summary` what became of it.

        A row that can't be used gives None if the options allow it to be skipped, and raises `RowRefused` otherwise.
        A row whose answers are all tied gives None too.
        """
        place = place_of(row)
        try:
            example, kept = self._read_example(row, summary)
            self._read_images(example, row, image_stamps)
            encoded = self._encode_example(example)
        except RowError as error:
            if not self._may_skip(error):
                raise RowRefused(place, str(error), _advice_for(error)) from None
            summary.notes.append(("skipped", place, str(error)))
            return None

        encoded.columns = kept
        for group in encoded.groups:
            for sequence in group:
                sequence.columns = kept

        summary.notes += [(action, place, cause) for action, cause in (*example.notes, *encoded.notes)]
        if not encoded.groups and encoded.prompt is None:
            return None  # a tie, of which a note tells

        self._note_example(example, row, summary)
        summary.used_template |= encoded.used_template
        _add_distinct(summary.columns, encoded.unused_fields)
        _add_distinct(summary.kinds, [self._kind_of(example)])
        return encoded

    def _note_example(self, example: Example, row: Row, summary: Summary) -> None:
        """Add to `summary` what a subclass counts of the rows that are used."""

    def _kind_of(self, example: Example) -> str:
        """Return the kind of row that an example is to the objective. If that takes prompts, any row with one is."""
        is_sampled = self.row_kind == "prompts" and not self.prompts_only
        return "prompts" if is_sampled and example.text is None else example.kind

    def _encode_example(self, example: Example) -> EncodedRow:
        """Encode an example to be answered, to be sampled from, or to be trained on as it is."""
        if self.prompts_only and self.row_kind == "prompts":  # rewards get the target that they get in training
            return replace(self.encoder.for_sampling(example), groups=[])
        if self.prompts_only:
            return self.encoder.for_generation(example)
        if self._kind_of(example) == "prompts":
            return self.encoder.for_sampling(example)
        return self.encoder.for_training(example)

    def _may_skip(self, error: RowError) -> bool:
        """Return whether the options allow a row with this error to be skipped.

        `data.long_rows` decides for a row that is too long. But if it says `cut`, the row couldn't be cut, and so
        counts as a bad row.
        """
        if isinstance(error, TooLong) and self.encoder.long_rows in ("skip", "error"):
            return self.encoder.long_rows == "skip"
        return self.skip_bad_rows

    def _read_example(self, row: Row, summary: Summary) -> tuple[Example, dict[str, object]]:
        """Return a row as an example, with the cells that are kept for the objective. Note its columns in `summary`."""
        named_cells = cells_by_name(row)
        if row.unlabelled and self.prompts_only:
            named_cells = {name: cell for name, cell in named_cells.items() if name not in row.unlabelled}
        takes_prompts = self.row_kind == "prompts"
        cells = Cells(named_cells, self.columns)
        if takes_prompts:
            _hide_structured_answers(cells)
        wanted = "examples" if takes_prompts else self.row_kind
        example = to_example(cells, wanted, self.is_scored, self.encoder.raw_completions)
        if example is None:
            raise _unknown_format_error(named_cells)
        for column in row.unlabelled:
            if normalize_name(column) in cells.read:
                raise RowError(f"its {column} is -1, which marks a row that has no label")
        if example.id == "":
            example.id = f"{Path(row.origin).name}:{row.number}"

        if takes_prompts:
            kept = all_cells(named_cells, image_cell=cells.get("images", "image"))
        else:
            kept = kept_cells(named_cells, self.kept_columns, cells.read)
        note_columns(summary, named_cells, cells, kept)
        if takes_prompts and self.encoder.offered_tools is not None and example.text is None:
            offer_tools(example, self.encoder.offered_tools, kept)
        return example, kept

    def _read_images(self, example: Example, row: Row, image_stamps: FileStamps) -> None:
        """Check and read an example's images, or refuse an example that has any if the model takes none."""
        vision = self.encoder.vision
        if vision is not None:
            check_image_markers(example, vision, self.encoder.tokenizer)
            read_images(example, vision, row.folder, place_of(row), image_stamps)
        elif example.images:
            raise RowError("has an image, which this model can't see (MultimodalLM can)")


def place_of(row: Row) -> str:
    """Return a row's place as messages give it, such as `train.jsonl row 41`."""
    return f"{row.origin} row {row.number}"


def cells_by_name(row: Row) -> Mapping[str, object]:
    """Return a row's cells by column name, or raise a `RowError` if it has none. A bare dialogue is its `messages`."""
    if isinstance(row.cells, RowError):
        raise row.cells  # the reader could not parse this row
    if is_dialogue(row.cells):
        return {"messages": row.cells}
    if not isinstance(row.cells, Mapping):
        raise RowError(f"must be an object with named fields, not {type(row.cells).__name__}")
    return row.cells


def note_columns(summary: Summary, named_cells: Mapping[str, object], cells: Cells, kept: Iterable[str]) -> None:
    """Add to a summary the columns that a row has, and those that were read, kept or mapped."""
    _add_distinct(summary.columns, [normalize_name(name) for name, value in named_cells.items() if value is not None])
    _add_distinct(summary.used_columns, [*cells.read, *map(normalize_name, kept)])
    _add_distinct(summary.mapped_columns, cells.mapped)


def _hide_structured_answers(cells: Cells) -> None:
    """Keep a list or an object from being read as the row's reply. Beside a prompt, it is data for a reward."""
    for name in ANSWER_COLUMNS:
        cell = cells.peek(name)
        has_text = isinstance(cell, VerbatimDict | VerbatimList)
        if isinstance(cell, list | Mapping) and not (has_text or is_dialogue(cell)):
            cells.replace(name, None)


def _unknown_format_error(cells: Mapping[str, object]) -> RowError:
    """Return the error for a row whose columns fit no format, which lists those columns."""
    column_names = ", ".join(f"{name} (null)" if value is None else str(name) for name, value in cells.items())
    return RowError(
        f"no known format has the columns {column_names or '(none)'}. "
        "Say which is which, as in data.columns='{prompt: YOURS, completion: YOURS}'"
    )


def _advice_for(error: RowError) -> str:
    """Return what the user can do about a row that was refused with this error."""
    if isinstance(error, TooLong):
        return "Raise data.max_length, or set data.long_rows=skip"
    return "Fix the row, or set data.bad_rows=skip"


def _images_have_changed(folder: Path) -> bool:
    """Return whether any image file of a cached set has changed since the set was encoded."""
    return any(file_stamp(path) != stored_stamp for path, stored_stamp in store.read_image_stamps(folder).items())


def _numbered_chunks(rows: Iterator[Row]) -> Iterator[list[tuple[int, Row]]]:
    """Yield the rows, each with its index, in chunks that are bounded in rows and in characters."""
    chunk = []
    characters = 0
    for index, row in enumerate(rows):
        chunk.append((index, row))
        characters += row.size
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _merge_summary(total: Summary, chunk: Summary) -> None:
    """Add the summary of a chunk of rows to that of the whole set."""
    total.rows += chunk.rows
    total.notes += chunk.notes
    total.used_template |= chunk.used_template
    _add_distinct(total.columns, chunk.columns)
    _add_distinct(total.used_columns, chunk.used_columns)
    _add_distinct(total.mapped_columns, chunk.mapped_columns)
    _add_distinct(total.kinds, chunk.kinds)
    total.has_label_lists |= chunk.has_label_lists
    total.declared_labels = total.declared_labels or chunk.declared_labels
    for label, rows in chunk.label_counts.items():
        total.count_label(label, rows, chunk.label_places[label])


def _add_distinct(values: list[T], new_values: Iterable[T]) -> None:
    """Append the new values that a summary's list doesn't have yet, unless the list is long already."""
    if len(values) < _MAX_LISTED_VALUES:
        values.extend(value for value in dict.fromkeys(new_values) if value not in values)
