"""Encoded sets on disk: written once, then memory-mapped by every rank and every later run."""

import bisect
import hashlib
import itertools
import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lit_ft.common.batch import IGNORE, Encoded, Group, Query
from lit_ft.data.encoding.encode import EncodedRow
from lit_ft.data.io.pictures import Stamps
from lit_ft.data.sets import GroupInfo, SequenceSet, Summary
from lit_ft.processing.images import LazyImage

VERSION = 7
"""Part of the cache's key. Raise it when the schema or the meaning of a row's tokens changes."""

_TOKENS = pa.list_(pa.int32())
_PICTURE = {
    "path": pa.string(),
    "bytes": pa.large_binary(),
    "place": pa.string(),
    "key": pa.int64(),
    "tokens": pa.int32(),
}
_SCHEMA = pa.schema(
    {
        "row": pa.int32(),
        "length": pa.int32(),
        "trained": pa.int32(),
        "hash": pa.int64(),
        "id": pa.string(),
        "input_ids": pa.list_(_TOKENS),  # a record is a group
        "labels": pa.list_(_TOKENS),
        "roles": pa.list_(pa.string()),
        "fields": pa.large_string(),  # JSON, with an object for each sequence; null if none has any
        "columns": pa.large_string(),  # JSON; null unless the objective asks for cells
        "images": pa.list_(pa.struct(_PICTURE)),  # all of the row's, of which a sequence or a prompt has the first few
        # The rest is set on the last group of each row that generation can answer.
        "prompt_ids": _TOKENS,
        "prompt": pa.large_string(),
        "target": pa.large_string(),
        "request": pa.large_string(),
    }
)


def to_records(rows: Iterable[tuple[int, EncodedRow]]) -> pa.RecordBatch:
    records: list[dict[str, Any]] = []
    for number, row in rows:
        for group in row.groups or [[Encoded(row.prompt.id if row.prompt else "", [], [])]]:
            fields = [sequence.fields for sequence in group]
            records.append(
                {
                    "row": number,
                    "length": sum(len(sequence.input_ids) for sequence in group),
                    "trained": sum(len(sequence.labels) - sequence.labels.count(IGNORE) for sequence in group),
                    "hash": _hash(group, row.images),
                    "id": json.dumps(group[0].id),
                    "input_ids": [sequence.input_ids for sequence in group],
                    "labels": [sequence.labels for sequence in group],
                    "roles": [sequence.role for sequence in group],
                    "fields": json.dumps(fields) if any(fields) else None,
                    "columns": json.dumps(row.columns) if row.columns else None,
                    "images": [_stored(picture) for picture in row.images],
                }
            )
        if row.prompt is not None:
            records[-1].update(prompt_ids=row.prompt.input_ids, prompt=row.prompt_text, target=row.target)
            records[-1]["request"] = json.dumps(row.request, ensure_ascii=False, default=str) if row.request else None
    return pa.RecordBatch.from_pylist(records, schema=_SCHEMA)


def _hash(group: Group, images: list[LazyImage]) -> int:
    """Python's own, which for whole numbers is the same in every process."""
    return hash((*(tuple(sequence.input_ids) for sequence in group), *(picture.key for picture in images)))


def _stored(picture: LazyImage) -> dict[str, Any]:
    kind = "path" if isinstance(picture.source, str) else "bytes"
    return {kind: picture.source, "place": picture.location, "key": picture.key, "tokens": picture.tokens}


def stamps(folder: Path) -> Stamps:
    return json.loads((folder / "images.json").read_text(encoding="utf-8"))


def write(folder: Path, batches: Iterable[pa.RecordBatch], summary: Summary, images: Stamps) -> None:
    """`summary` and `images` are read after `batches` is used up, so all can be made together."""
    folder.mkdir()
    with pa.ipc.new_file(str(folder / "tokens.arrow"), _SCHEMA) as writer:
        digests = [hashlib.sha256() for _ in range(4)]
        for batch in batches:
            writer.write_batch(batch)
            keys = batch["images"].flatten().field("key")
            columns = batch["length"], batch["input_ids"].flatten().flatten(), batch["labels"].flatten().flatten(), keys
            for digest, column in zip(digests, columns, strict=True):
                digest.update(column.to_numpy().tobytes())
    summary.digest = hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()
    (folder / "images.json").write_text(json.dumps(images), encoding="utf-8")
    (folder / "summary.json").write_text(json.dumps(asdict(summary)), encoding="utf-8")


class EncodedSet(SequenceSet):
    def __init__(self, name: str, folder: Path) -> None:
        self.folder = folder
        self._open()
        rows, lengths, trained = (
            np.concatenate([batch[column].to_numpy() for batch in self._batches])
            for column in ("row", "length", "trained")
        )
        valid = [batch["prompt_ids"].is_valid().to_numpy(zero_copy_only=False) for batch in self._batches]
        summary = Summary(**json.loads((folder / "summary.json").read_text(encoding="utf-8")))
        super().__init__(name, summary, rows, lengths, trained, np.concatenate(valid))

    def _open(self) -> None:
        reader = pa.ipc.open_file(pa.memory_map(str(self.folder / "tokens.arrow")))
        self._batches = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = list(itertools.accumulate((len(batch) for batch in self._batches), initial=0))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_batches": None}  # a worker maps the file again, rather than receive a copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()

    def _record(self, index: int, *columns: str) -> list[Any]:
        return [self._cell(index, column).as_py() for column in columns]

    def _cell(self, index: int, column: str) -> Any:
        record = int(self._records[index])
        batch = bisect.bisect_right(self._starts, record) - 1
        return self._batches[batch][column][record - self._starts[batch]]

    def hashes(self) -> np.ndarray:
        return np.concatenate([batch["hash"].to_numpy() for batch in self._batches])[self._records]

    def group_info(self, index: int, epoch: int = 0) -> GroupInfo:
        if self.kind != "examples" or self.summary.placeholder is not None:
            return super().group_info(index, epoch)
        tokens = self._cell(index, "input_ids")[0].values.to_numpy()  # a view of the file
        return GroupInfo(tokens, [int(self.trained[index])], [""], partial(self.group, index))

    def group(self, index: int, epoch: int = 0) -> Group:
        row_id, fields, *per_sequence = self._record(index, "id", "fields", "input_ids", "labels", "roles")
        columns = self._kept_columns(index)
        sequences = [
            Encoded(json.loads(row_id), ids, labels, role=role, columns=columns)
            for ids, labels, role in zip(*per_sequence, strict=True)
        ]
        if fields is not None:
            for sequence, sequence_fields in zip(sequences, json.loads(fields), strict=True):
                sequence.fields = sequence_fields
        return [self._with_images(sequence, index) for sequence in sequences]

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        row_id, ids, *texts = self._record(index, "id", "prompt_ids", "prompt", "target", "request")
        prompt = self._with_images(Encoded(json.loads(row_id), ids, [IGNORE] * len(ids)), index)
        prompt.columns = self._kept_columns(index)
        return Query(number, prompt.id, *texts), prompt

    def _kept_columns(self, index: int) -> dict[str, object]:
        """Return the cells of a group's row that were stored for the objective."""
        [stored] = self._record(index, "columns")
        return {} if stored is None else json.loads(stored)

    def _with_images(self, sequence: Encoded, index: int) -> Encoded:
        if self.summary.placeholder is None:
            return sequence
        keys = np.zeros(len(sequence.input_ids), dtype=np.int64)
        places = np.flatnonzero(np.array(sequence.input_ids) == self.summary.placeholder)
        for stored in self._record(index, "images")[0]:
            if len(places):
                sequence.images.append(
                    LazyImage(stored.pop("path") or stored["bytes"], stored["place"], stored["key"], stored["tokens"])
                )
                keys[places[: stored["tokens"]]], places = stored["key"], places[stored["tokens"] :]
        sequence.extras["image_keys"] = keys.tolist()
        return sequence
