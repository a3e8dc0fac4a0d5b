"""Parquet and Arrow files as rows."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from lit_ft.data.io.text import MAX_ROW_CHARACTERS, too_long

_BATCH_ROWS, _BATCH_BYTES = 256, 2**26
_MOST_BYTES = 4 * MAX_ROW_CHARACTERS  # what UTF-8 may take for so many


def parquet_rows(path: Path) -> Iterator[Any]:
    """A small file can hold huge values, so each row group's own figures decide how much is unpacked at once."""
    import pyarrow.parquet as parquet

    file, before = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False), 0
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        columns = [group.column(index) for index in range(group.num_columns)]
        size, rows = sum(column.total_uncompressed_size for column in columns), max(1, group.num_rows)
        if size / rows > _MOST_BYTES:
            raise too_long(path, before + 1 if rows == 1 else f"{before + 1} or one of the next {rows - 1:,}")
        is_dense = size > 50 * sum(column.total_compressed_size for column in columns)
        batch = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, size if is_dense else size // rows)))
        yield from _rows(file.iter_batches(batch, row_groups=[number]), path, before)
        before += group.num_rows


def arrow_rows(path: Path) -> Iterator[Any]:
    """In the stream format, which `datasets` saves, or in the file format."""
    with pa.memory_map(str(path)) as source:
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source)
            yield from _rows(map(reader.get_batch, range(reader.num_record_batches)), path)
        else:
            yield from _rows(pa.ipc.open_stream(source), path)


def _rows(batches: Iterable[pa.RecordBatch], path: Path, before: int = 0) -> Iterator[Any]:
    for batch in batches:
        step = _BATCH_ROWS if batch.nbytes < _BATCH_BYTES else 1
        for part in (batch.slice(start, step) for start in range(0, len(batch), step)):
            if step == 1 and part.nbytes > _MOST_BYTES:
                raise too_long(path, before + 1)
            yield from map(without_nulls, part.to_pylist())
            before += len(part)


def without_nulls(value: Any) -> Any:
    """Arrow gives every row the fields of all rows. Left in, the nulls would reach the prompt in tool definitions."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
