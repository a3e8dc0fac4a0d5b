"""A source to an encoded set, through the cache."""

import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock
from tqdm.auto import tqdm

import lit_ft
from lit_ft.common.batch import Group
from lit_ft.common.console import count
from lit_ft.common.errors import UsageError
from lit_ft.common.files import atomic
from lit_ft.data.encoding import store
from lit_ft.data.encoding.encode import EncodedRow, Encoder, TooLong
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.kept_columns import kept_cells
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.encoding.store import EncodedSet
from lit_ft.data.encoding.values import Cells, normal_name
from lit_ft.data.encoding.workers import parallel_map
from lit_ft.data.io.pictures import Stamps, read_picture, stamp
from lit_ft.data.io.readers import Row
from lit_ft.data.io.sources import Source
from lit_ft.data.sets import Summary
from lit_ft.processing.images import MARKER

_CHUNK, _CHUNK_CHARACTERS = 500, 2**21


def default_cache() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LIT_FT_CACHE") or base / "lit_ft")


@dataclass
class RowRefused(UsageError):
    place: str
    cause: str
    way_out: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}. {self.way_out}."

    def __reduce__(self) -> tuple[Any, ...]:
        return RowRefused, (self.place, self.cause, self.way_out)


@dataclass
class Preparation:
    """Everything besides the rows that decides a set's tokens."""

    encoder: Encoder
    columns: Mapping[str, str]
    skip_bad_rows: bool
    prompts_only: bool
    rows: str = "examples"
    is_scored: bool = False
    """Whether it is a validation or test set, in which a row with `choices` is a question to score."""
    kept_columns: Sequence[str] = ()
    """The columns whose cells are stored with each row's tokens, as `Objective.columns` names them."""

    def load(self, source: Source, cache: Path) -> EncodedSet:
        try:
            return self._load(source, cache)
        except RowRefused as error:
            lenient, first = replace(self, skip_bad_rows=True), itertools.islice(source.rows(self.columns), _CHUNK)
            with suppress(UsageError):
                if "bad_rows" in error.way_out and not any(lenient._encode_row(row, Summary(), {}) for row in first):
                    error = RowRefused(
                        error.place, error.cause, "Skipping won't help: no row of the first ones can be used"
                    )
            raise UsageError(str(error)) from None

    def _load(self, source: Source, cache: Path) -> EncodedSet:
        vision = self.encoder.vision
        with suppress(OSError):  # the lock will fail too, and say why
            cache.mkdir(parents=True, exist_ok=True)
        folder = cache / self._key(source, cache if os.access(cache, os.W_OK) else None)
        try:
            # The first process of a node or a shared folder encodes; the others wait here and then read.
            with FileLock(f"{folder}.lock"):
                if not folder.exists() or any(stamp(path) != then for path, then in store.stamps(folder).items()):
                    summary = Summary(placeholder=vision.placeholder if vision else None)
                    stamps: Stamps = {}
                    with atomic(folder) as draft:
                        store.write(draft, self._encode(source, summary, stamps), summary, stamps)
        except OSError as error:
            raise UsageError(
                f"Can't write to the cache {cache}: {error.strerror or 'no room'}. Set data.cache_dir."
            ) from None
        return EncodedSet(source.name, folder)

    def groups(self, row: Row) -> tuple[list[Group], list[tuple[str, str, str]]]:
        """One row by itself, past the cache, and the notes on it."""
        encoded = self._encode_row(row, summary := Summary(), {})
        if encoded and summary.kinds != [self.rows]:
            raise UsageError(f"{row.origin} row {row.number}: model.objective takes {self.rows}, and this row is none.")
        return encoded.groups if encoded else [], summary.notes

    def _key(self, source: Source, cache: Path | None) -> str:
        encoder, tokenizer = self.encoder, self.encoder.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        parts = [
            store.VERSION,
            lit_ft.__version__,
            source.fingerprint(cache),
            [str(path) for path in source.files] or source.name,  # messages quote them
            backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
            tokenizer.special_tokens_map,
            [encoder.chat.template, list(encoder.stop_ids), source.whole_files],
            [encoder.max_length, encoder.window, encoder.long_rows, encoder.raw_pairs],
            encoder.vision and [encoder.vision.settings, str(Path.cwd()), [str(p.resolve()) for p in source.files]],
            [self.columns, self.skip_bad_rows, self.prompts_only, self.rows, self.is_scored],
            list(self.kept_columns),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]

    def _encode(self, source: Source, summary: Summary, stamps: Stamps) -> Iterator[pa.RecordBatch]:
        usable = 0
        with tqdm(
            desc=f"Encoding {source.name}", total=source.estimate_rows(), unit=" rows", delay=2, leave=False
        ) as bar:
            for batch, part, own in parallel_map(self._encode_chunk, _chunks(source.rows(self.columns))):
                summary.rows += part.rows
                summary.notes += part.notes
                summary.used_template |= part.used_template
                for name in ("columns", "used_columns", "mapped_columns", "kinds"):
                    _extend(getattr(summary, name), getattr(part, name))
                if part.used_template:
                    ids = batch["input_ids"].flatten().flatten().unique().to_pylist()
                    _extend(summary.template_tokens, {*ids} & {*self.encoder.chat.written_tokens.values()})
                stamps.update(own)
                usable += len(batch)
                bar.update(part.rows)
                yield batch
        origin = source.files[0] if len(source.files) == 1 else source.name
        if len(summary.kinds) > 1:
            raise UsageError(f"{origin} mixes {' and '.join(summary.kinds)}. Put each kind in a set of its own.")
        if not usable:
            why = "no row can be used. {1}: {2}".format(*summary.notes[0]) if summary.notes else "no rows"
            raise UsageError(f"{origin}: {why}.")

    def _encode_chunk(self, chunk: list[tuple[int, Row]]) -> tuple[pa.RecordBatch, Summary, Stamps]:
        summary, stamps = Summary(rows=len(chunk)), Stamps()
        encoded = [(index, self._encode_row(row, summary, stamps)) for index, row in chunk]
        return store.to_records((index, row) for index, row in encoded if row is not None), summary, stamps

    def _encode_row(self, row: Row, summary: Summary, stamps: Stamps) -> EncodedRow | None:
        place = f"{row.origin} row {row.number}"
        encode: Callable[[Example], EncodedRow] = (
            self.encoder.for_generation if self.prompts_only else self.encoder.for_training
        )
        try:
            example, kept = self._example(row, summary, stamps)
            encoded = encode(example)
        except RowError as error:
            too_long = isinstance(error, TooLong)
            if too_long and self.encoder.long_rows == "skip":
                pass
            elif not self.skip_bad_rows or (too_long and self.encoder.long_rows == "error"):
                fix = (
                    "Raise data.max_length, or set data.long_rows" if too_long else "Fix the row, or set data.bad_rows"
                )
                raise RowRefused(place, str(error), f"{fix}=skip") from None
            summary.notes.append(("skipped", place, str(error)))
            return None
        encoded.columns = kept
        for sequence in itertools.chain.from_iterable(encoded.groups):
            sequence.columns = kept
        summary.notes += [(action, place, cause) for action, cause in encoded.notes]
        summary.used_template |= encoded.used_template
        _extend(summary.columns, encoded.unused)
        return encoded

    def _example(self, row: Row, summary: Summary, stamps: Stamps) -> tuple[Example, dict[str, object]]:
        """Return a row as an example, and the cells that are kept for the objective."""
        if isinstance(row.cells, RowError):
            raise row.cells
        if is_dialogue(row.cells):
            row = row._replace(cells={"messages": row.cells})
        if not isinstance(row.cells, Mapping):
            raise RowError(f"must be an object with named fields, not {type(row.cells).__name__}")
        cells = Cells(row.cells, self.columns)
        example = to_example(cells, self.rows, self.is_scored)
        if example is None:
            found = ", ".join(f"{key} (null)" if value is None else str(key) for key, value in row.cells.items())
            raise RowError(
                f"no known format has the columns {found or '(none)'}. "
                "Say which is which, as in data.columns='{prompt: YOURS, completion: YOURS}'"
            )
        _extend(summary.columns, [str(key).strip().lower() for key, value in row.cells.items() if value is not None])
        kept = kept_cells(row.cells, self.kept_columns, cells.read)
        _extend(summary.used_columns, [*cells.read, *map(normal_name, kept)])
        _extend(summary.mapped_columns, cells.mapped)
        _extend(summary.kinds, [example.kind])
        if example.id == "":
            example.id = f"{Path(row.origin).name}:{row.number}"
        self._read_images(example, row, stamps)
        return example, kept

    def _read_images(self, example: Example, row: Row, stamps: Stamps) -> None:
        vision = self.encoder.vision
        if vision is None:
            if example.images:
                raise RowError("has an image, which this model can't see (MultimodalLM can)")
            return
        texts = [example.text or "", *(message["content"] for message in example.messages)]
        if (markers := sum(text.count(MARKER) for text in texts)) != len(example.images):
            raise RowError(f"has {count(len(example.images), 'image')} and {count(markers, f'{MARKER} marker')}")
        if any(MARKER in message["content"] for message in example.messages if message["role"] == "assistant"):
            raise RowError("has an image in a reply, and only text can be trained")
        for token in {vision.marker, self.encoder.tokenizer.convert_ids_to_tokens(vision.placeholder)} - {MARKER}:
            if any(token in text for text in texts):
                raise RowError(f"has the model's own {token} in its text; write {MARKER} for an image")
        place = f"{row.origin} row {row.number}"
        read = [read_picture(image, row.folder, place, vision, stamps) for image in example.images]
        example.images, example.image_texts = [picture for picture, _ in read], [text for _, text in read]


def _chunks(rows: Iterator[Row]) -> Iterator[list[tuple[int, Row]]]:
    chunk, size = [], 0
    for index, row in enumerate(rows):
        chunk.append((index, row))
        size += row.size
        if len(chunk) == _CHUNK or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _extend(names: list[Any], more: Iterable[Any]) -> None:
    if len(names) < 100:  # rows keyed by data, not by column, would grow the list without end
        names.extend(name for name in dict.fromkeys(more) if name not in names)
