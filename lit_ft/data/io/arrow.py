"""Read Parquet and Arrow files as rows, without decompressing much at once."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from lit_ft.data.io.json_files import decode_cell
from lit_ft.data.io.text import MAX_ROW_CHARACTERS, row_too_long_error

JsonFields = bool | dict[str, "JsonFields"]
"""Where a value has Arrow's JSON type: in itself, nowhere, or in some of its fields. A list is like its elements."""

_BATCH_ROWS = 256
_BATCH_BYTES = 2**26
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS  # UTF-8 takes up to four bytes for a character
_HIGH_COMPRESSION_RATIO = 50
_FILE_FORMAT_SIGNATURE = b"ARROW1"


def parquet_rows(path: Path) -> Iterator[object]:
    """Yield each row of a Parquet file as a dict without nulls.

    A small file can hold huge values, so each row group's own sizes decide how many rows are decompressed at once.
    """
    import pyarrow.parquet as parquet

    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    rows_before = 0
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        columns = [group.column(index) for index in range(group.num_columns)]
        unpacked_bytes = sum(column.total_uncompressed_size for column in columns)
        packed_bytes = sum(column.total_compressed_size for column in columns)
        num_rows = max(1, group.num_rows)

        if unpacked_bytes / num_rows > _MAX_ROW_BYTES:
            first_row = rows_before + 1
            suspects = first_row if num_rows == 1 else f"{first_row} or one of the next {num_rows - 1:,}"
            raise row_too_long_error(path, suspects)

        # In a group that compresses very well, any single row may hold most of the bytes.
        is_highly_compressed = unpacked_bytes > _HIGH_COMPRESSION_RATIO * packed_bytes
        bytes_per_row = unpacked_bytes if is_highly_compressed else unpacked_bytes // num_rows
        batch_size = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, bytes_per_row)))
        yield from _batches_to_rows(file.iter_batches(batch_size, row_groups=[group_index]), path, rows_before)
        rows_before += group.num_rows


def arrow_rows(path: Path) -> Iterator[object]:
    """Yield each row of an Arrow file as a dict without nulls.

    The file may be in Arrow's streaming format, which `datasets` saves, or in its file format.
    """
    with pa.memory_map(str(path)) as file:
        if file.read_at(len(_FILE_FORMAT_SIGNATURE), 0) == _FILE_FORMAT_SIGNATURE:
            reader = pa.ipc.open_file(file)
            yield from _batches_to_rows(map(reader.get_batch, range(reader.num_record_batches)), path)
        else:
            yield from _batches_to_rows(pa.ipc.open_stream(file), path)


def read_schema(path: Path, is_parquet: bool) -> pa.Schema:
    """Return the schema of a Parquet or Arrow file."""
    if is_parquet:
        import pyarrow.parquet as parquet

        return parquet.read_schema(path)
    with pa.memory_map(str(path)) as file:
        is_file_format = file.read_at(len(_FILE_FORMAT_SIGNATURE), 0) == _FILE_FORMAT_SIGNATURE
        return (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(file).schema


def _batches_to_rows(batches: Iterable[pa.RecordBatch], path: Path, rows_before: int = 0) -> Iterator[object]:
    """Yield the rows of record batches as dicts. Those of a large batch are checked and converted one at a time.

    `rows_before` is the number of the file's rows that precede the batches, for the row number in an error.
    """
    for batch in batches:
        in_json = json_fields(pa.struct(batch.schema))
        chunk_size = _BATCH_ROWS if batch.nbytes < _BATCH_BYTES else 1
        for start in range(0, len(batch), chunk_size):
            chunk = batch.slice(start, chunk_size)
            if chunk_size == 1 and chunk.nbytes > _MAX_ROW_BYTES:
                raise row_too_long_error(path, rows_before + 1)
            yield from (plain_value(cells, in_json) for cells in chunk.to_pylist())
            rows_before += len(chunk)


def json_fields(data_type: pa.DataType) -> JsonFields:
    """Return where values of an Arrow type hold JSON text, which is how `datasets` stores a column of mixed types."""
    if pa.types.is_struct(data_type):
        fields = {field.name: json_fields(field.type) for field in data_type}
        return fields if any(fields.values()) else False
    if hasattr(data_type, "value_field"):  # any kind of list
        return json_fields(data_type.value_type)
    return isinstance(data_type, pa.JsonType)


def plain_value(value: object, in_json: JsonFields, is_decoded: bool = False) -> object:
    """Return a value from Arrow as a JSON file would hold it: with JSON text decoded, and no field that is None.

    Arrow gives every row the fields of all rows. Left in, the nulls would reach the prompt in tool definitions. Those
    inside JSON text are the user's own, and stay. `is_decoded` says that `datasets` has decoded that text already.
    """
    if isinstance(value, list):
        return [plain_value(element, in_json, is_decoded) for element in value]
    if in_json is True:
        return decode_cell(value) if isinstance(value, str) and not is_decoded else value
    if isinstance(value, Mapping):
        fields = in_json or {}
        return {
            key: plain_value(field, fields.get(key, False), is_decoded)
            for key, field in value.items()
            if field is not None
        }
    return value
