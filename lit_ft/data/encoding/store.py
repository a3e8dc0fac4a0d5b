"""Stores encoded data sets in the cache, where one process writes each and every rank and later run memory-maps it.

A set's folder has `tokens.arrow`, with a record for each group of sequences; `summary.json`, with what became of the
rows; and `images.json`, with a stamp of each image file: its size and modification time.

A group is a single sequence, or the several of one row that a loss compares. An image's key is a hash of its bytes, and
its placeholder tokens are those whose embeddings its features replace.
"""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_ft.common.batch import IGNORE, Encoded, Group, Query
from lit_ft.data.encoding.encoded_row import EncodedRow
from lit_ft.data.encoding.kept_columns import with_images
from lit_ft.data.io.images import FileStamps
from lit_ft.data.sets import GroupInfo, SequenceSet, Summary
from lit_ft.processing.images import LazyImage

VERSION = 11
"""The version of the format, which is in the cache's key. Raise it when the schema or a row's tokens change."""

_TOKEN_IDS = pa.list_(pa.int32())
_IMAGE = pa.struct(
    {
        "path": pa.string(),  # an image has either a path or bytes
        "bytes": pa.large_binary(),
        "place": pa.string(),  # the row's file and number, for messages
        "key": pa.int64(),
        "tokens": pa.int32(),  # how many placeholder tokens it has
    }
)
_SCHEMA = pa.schema(
    {
        "row": pa.int32(),  # the index of the row that the group comes from
        "length": pa.int32(),  # the tokens of all the group's sequences
        "trained": pa.int32(),  # how many of those have a label
        "hash": pa.int64(),  # see `_hash_group`
        "id": pa.string(),  # JSON, so that a number stays a number
        "input_ids": pa.list_(_TOKEN_IDS),  # (sequences, tokens)
        "labels": pa.list_(_TOKEN_IDS),  # (sequences, tokens)
        "roles": pa.list_(pa.string()),  # (sequences,): `chosen`, `rejected` or empty
        "fields": pa.large_string(),  # JSON, with each sequence's values for the loss; null if none has any
        "texts": pa.list_(pa.large_string()),  # (sequences,): what a classifier reads; null for other models
        "columns": pa.large_string(),  # JSON of the row's cells that the objective asks for; null if there are none
        "images": pa.list_(_IMAGE),  # all of the row's, of which a sequence or a prompt has the first few
        # The rest is set on the last group of each row that generation can answer.
        "prompt_ids": _TOKEN_IDS,
        "prompt": pa.large_string(),
        "target": pa.large_string(),
        "request": pa.large_string(),
        "text": pa.large_string(),  # the prompt before any template, where a reward function may need it
    }
)
_DIGESTED_ARRAYS = 4  # see `_digested_arrays`


def to_records(rows: Iterable[tuple[int, EncodedRow]]) -> pa.RecordBatch:
    """Convert encoded rows, each with its index in the source, to Arrow records: one for each group of sequences."""
    records = []
    for row_index, row in rows:
        groups = row.groups
        if not groups:
            # A row that is only a prompt still needs a record, which gets one empty sequence.
            row_id = row.prompt.id if row.prompt else ""
            groups = [[Encoded(row_id, [], [])]]
        records += [_record_of_group(group, row, row_index) for group in groups]

        if row.prompt is not None:
            query = row.as_query(row.prompt.id)
            records[-1].update(
                prompt_ids=row.prompt.input_ids,
                prompt=query.prompt,
                target=query.target,
                request=query.request,
                text=query.text,
            )
    return pa.RecordBatch.from_pylist(records, schema=_SCHEMA)


def _record_of_group(group: Group, row: EncodedRow, row_index: int) -> dict[str, object]:
    """Return the record of one of a row's groups, without the columns for generation."""
    fields = [sequence.fields for sequence in group]
    return {
        "row": row_index,
        "length": sum(len(sequence.input_ids) for sequence in group),
        "trained": sum(len(sequence.labels) - sequence.labels.count(IGNORE) for sequence in group),
        "hash": _hash_group(group, row.images),
        "id": json.dumps(group[0].id),
        "input_ids": [sequence.input_ids for sequence in group],
        "labels": [sequence.labels for sequence in group],
        "roles": [sequence.role for sequence in group],
        "fields": json.dumps(fields) if any(fields) else None,
        "texts": None if group[0].text is None else [sequence.text for sequence in group],
        "columns": json.dumps(row.columns) if row.columns else None,
        "images": [_image_record(image) for image in row.images],
    }


def _hash_group(group: Group, images: list[LazyImage]) -> int:
    """Return a hash of a group's token ids and images, by which equal rows are recognised.

    Python's own hash serves, since for tuples of integers it is the same in every process.
    """
    token_ids = [tuple(sequence.input_ids) for sequence in group]
    image_keys = [image.key for image in images]
    return hash((*token_ids, *image_keys))


def _image_record(image: LazyImage) -> dict[str, object]:
    """Return an image as an entry of the `images` column: its path or its bytes, and what is known of it."""
    source_field = "path" if isinstance(image.source, str) else "bytes"
    return {source_field: image.source, "place": image.location, "key": image.key, "tokens": image.tokens}


def read_image_stamps(folder: Path) -> FileStamps:
    """Return the stamp that each image file of a cached set had when the set was encoded."""
    return json.loads((folder / "images.json").read_text(encoding="utf-8"))


def write(folder: Path, batches: Iterable[pa.RecordBatch], summary: Summary, image_stamps: FileStamps) -> None:
    """Write an encoded set to a new folder, and set `summary.digest` to a hash of its tokens, labels and images.

    `summary` and `image_stamps` are read only after `batches` is used up, so one generator can produce all three.
    """
    folder.mkdir()
    # Each array has a running hash of its own, so that the result doesn't depend on where the batches were split.
    digests = [hashlib.sha256() for _ in range(_DIGESTED_ARRAYS)]
    with pa.ipc.new_file(str(folder / "tokens.arrow"), _SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)
            for digest, array in zip(digests, _digested_arrays(batch), strict=True):
                digest.update(array.to_numpy().tobytes())

    summary.digest = hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()
    (folder / "images.json").write_text(json.dumps(image_stamps), encoding="utf-8")
    (folder / "summary.json").write_text(json.dumps(asdict(summary)), encoding="utf-8")


def _digested_arrays(batch: pa.RecordBatch) -> list[pa.Array]:
    """Return the flat arrays that a set's digest covers: the groups' lengths, token ids, labels and image keys."""
    return [
        batch["length"],
        batch["input_ids"].flatten().flatten(),
        batch["labels"].flatten().flatten(),
        batch["images"].flatten().field("key"),
    ]


class EncodedSet(SequenceSet):
    """A data set whose groups of sequences are read on demand from a memory-mapped folder of the cache.

    An `index` counts the groups of this set, which may be a selection of the file's records.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.folder = folder
        self._map_file()

        summary = Summary(**json.loads((folder / "summary.json").read_text(encoding="utf-8")))
        row_indices = self._whole_column("row")
        lengths = self._whole_column("length")
        trained_tokens = self._whole_column("trained")
        has_prompt = [batch["prompt_ids"].is_valid().to_numpy(zero_copy_only=False) for batch in self._batches]
        super().__init__(name, summary, row_indices, lengths, trained_tokens, np.concatenate(has_prompt))

    def __getstate__(self) -> dict[str, object]:
        """Pickle the set without its records, so that a worker maps the file again rather than receive a copy."""
        return {**self.__dict__, "_batches": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._map_file()

    def hashes(self) -> np.ndarray:
        """Return a hash of each group's token ids and images, as an array of shape (groups,)."""
        return self._whole_column("hash")[self._records]

    @property
    def has_targets(self) -> bool:
        """Whether any row of the whole set has an answer that a generated one can be compared with."""
        return any(batch["target"].null_count < len(batch) for batch in self._batches)

    @cached_property
    def roles_digest(self) -> str | None:
        """A hash of the roles and fields of the whole set's sequences, or None if they have none."""
        has_fields = any(batch["fields"].null_count < len(batch) for batch in self._batches)
        if self.kind == "examples" and not has_fields:
            return None

        # Each column has a running hash of its own, so that the result doesn't depend on where the batches were split.
        roles = hashlib.sha256()
        fields = hashlib.sha256()
        for batch in self._batches:
            is_chosen = pc.equal(batch["roles"].flatten(), "chosen")
            roles.update(is_chosen.to_numpy(zero_copy_only=False).tobytes())
            if has_fields:
                fields.update("".join(f"{cell}\n" for cell in batch["fields"].to_pylist()).encode())
        return roles.hexdigest() + fields.hexdigest()

    def group_info(self, index: int, epoch: int = 0) -> GroupInfo:
        """Return a group's tokens and counts, by which a step's groups are divided among the ranks.

        Every rank asks this of every group, so a single sequence without images is not copied out of the file.
        `epoch` is for sets that draw their sequences anew, which this one doesn't.
        """
        if self.kind != "examples" or self.summary.placeholder is not None:
            return super().group_info(index, epoch)
        token_ids = self._arrow_value(index, "input_ids")[0].values.to_numpy()  # (tokens,), a view of the file
        return GroupInfo(token_ids, [int(self.trained[index])], [""], partial(self.group, index))

    def group(self, index: int, epoch: int = 0) -> Group:
        """Read the sequences of one group. They are the same in every epoch, so `epoch` is unused."""
        row_id = json.loads(self._value(index, "id"))
        kept_columns = self._kept_columns(index)
        input_ids = self._value(index, "input_ids")
        labels = self._value(index, "labels")
        roles = self._value(index, "roles")
        sequences = [
            Encoded(row_id, sequence_ids, sequence_labels, role=role, columns=kept_columns)
            for sequence_ids, sequence_labels, role in zip(input_ids, labels, roles, strict=True)
        ]

        fields = self._value(index, "fields")
        if fields is not None:
            for sequence, sequence_fields in zip(sequences, json.loads(fields), strict=True):
                sequence.fields = sequence_fields

        for sequence, text in zip(sequences, self._value(index, "texts") or (), strict=False):
            sequence.text = text
        for sequence in sequences:
            self._attach_images(sequence, index)
        if self.kind == "prompts":
            sequences[0].query = self._query(index, 0)
        return sequences

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        """Return a group's row as a `Query`, a row for generation to answer, together with its tokenized prompt.

        Args:
            index: A group for which `has_query` is true.
            number: The row's index among the set's queries. It is only copied to `Query.number`.
        """
        query = self._query(index, number)
        prompt_ids = self._value(index, "prompt_ids")
        prompt = Encoded(query.id, prompt_ids, [IGNORE] * len(prompt_ids), columns=self._kept_columns(index))
        self._attach_images(prompt, index)
        return query, prompt

    def _query(self, index: int, number: int) -> Query:
        """Read the texts of a group's prompt and target."""
        texts = {name: self._value(index, name) for name in ("prompt", "target", "request", "text")}
        return Query(number, json.loads(self._value(index, "id")), **texts)

    def _map_file(self) -> None:
        """Memory-map the record batches of `tokens.arrow`, and note the record at which each begins."""
        reader = pa.ipc.open_file(pa.memory_map(str(self.folder / "tokens.arrow")))
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._batch_starts = list(itertools.accumulate((len(batch) for batch in self._batches), initial=0))

    def _whole_column(self, column: str) -> np.ndarray:
        """Return a column of numbers for all the records of the file, whether or not this set selects them."""
        return np.concatenate([batch[column].to_numpy() for batch in self._batches])

    def _arrow_value(self, index: int, column: str) -> pa.Scalar:
        """Return one column of a group's record, without copying it out of the file."""
        record = int(self._records[index])
        batch_index = bisect.bisect_right(self._batch_starts, record) - 1
        return self._batches[batch_index][column][record - self._batch_starts[batch_index]]

    def _value(self, index: int, column: str) -> Any:
        """Return one column of a group's record as a Python value."""
        return self._arrow_value(index, column).as_py()

    def _kept_columns(self, index: int) -> dict[str, object]:
        """Return the cells of a group's row that were stored for the objective."""
        stored = self._value(index, "columns")
        return {} if stored is None else json.loads(stored)

    def _attach_images(self, sequence: Encoded, index: int) -> None:
        """Give a sequence those of its row's images that it has placeholder tokens for, and `extras["image_keys"]`.

        `image_keys` has an image's key at each of that image's tokens, and 0 elsewhere. A text model needs neither.
        """
        if self.summary.placeholder is None:
            return

        image_keys = np.zeros(len(sequence.input_ids), dtype=np.int64)
        unfilled_positions = np.flatnonzero(np.array(sequence.input_ids) == self.summary.placeholder)
        for record in self._value(index, "images"):
            if len(unfilled_positions) == 0:
                break
            source = record["path"] or record["bytes"]
            token_count = record["tokens"]
            sequence.images.append(LazyImage(source, record["place"], record["key"], token_count))
            image_keys[unfilled_positions[:token_count]] = record["key"]
            unfilled_positions = unfilled_positions[token_count:]
        sequence.extras["image_keys"] = image_keys.tolist()
        sequence.columns = with_images(sequence.columns, sequence.images)
