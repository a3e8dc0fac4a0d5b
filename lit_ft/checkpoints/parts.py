"""Stores a large checkpoint's tensors in pieces, which each rank writes to safetensors files of its own.

A piece is one contiguous range of a flattened tensor. Any range can be put together from the pieces again, so a
checkpoint opens under any strategy and world size.

The checkpoint's index is its nested state with a placeholder where each such tensor was: a small dict of the tensor's
number, shape and dtype. A `Shard` is the part of a tensor that one rank holds.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import sync
from lit_ft.parallel import Shard, StoredTensor

NestedState = dict[str, Any]
"""A checkpoint's contents, or a section of them: nested dicts and lists of tensors and plain values."""

_FILE_BYTES = 2**30
"""Once a file has reached this size, the next piece starts another."""
_MAX_VALUES_TO_VERIFY = 2**31
_PLACEHOLDER_KEY = "lit_ft_tensor"


class TensorRange(NamedTuple):
    """Values that are to be written: those of tensor number `tensor`, from the flat offset `start` on."""

    tensor: int
    start: int
    values: Tensor


class Piece(NamedTuple):
    """A record of where a range of a flattened tensor is stored."""

    tensor: int
    """The tensor's number, which is also the piece's key in its file."""
    start: int
    """The offset of the piece in the flattened tensor. This and `size` count values, not bytes."""
    size: int
    file: str
    checksum: int


def map_nested(state: object, change: Callable[[object], object]) -> Any:
    """Return a copy of nested dicts and lists, with `change` applied to every value from the outside in.

    A dict or a list that `change` returns unchanged is descended into.
    """
    replacement = change(state)
    if replacement is not state:
        return replacement
    if isinstance(state, dict):
        return {key: map_nested(value, change) for key, value in state.items()}
    if isinstance(state, list):
        return [map_nested(value, change) for value in state]
    return state


def extract_shards(
    state: NestedState, whole_shape_of: Callable[[nn.Parameter], torch.Size]
) -> tuple[NestedState, list[Shard]]:
    """Split state into an index, with a numbered placeholder for each `Shard`, and the shards in that order.

    Other tensors stay in the index, as copies on the CPU. `whole_shape_of` gives a parameter's shape before sharding.
    """
    shards: list[Shard] = []

    def to_index_entry(value: object) -> object:
        if isinstance(value, Shard):
            number = len(shards)
            shards.append(value)
            shape = tuple(whole_shape_of(value.parameter))
            return {_PLACEHOLDER_KEY: number, "shape": shape, "dtype": value.values.dtype}
        if isinstance(value, Tensor):
            return value.to("cpu", copy=True)
        return value

    return map_nested(state, to_index_entry), shards


def insert_lazy_tensors(index: NestedState, folder: Path, pieces: list[Piece]) -> NestedState:
    """Return the index with a `TensorInPieces` for each placeholder that `extract_shards` left. Nothing is read yet."""
    pieces_of: dict[int, list[Piece]] = {}
    for piece in sorted(pieces):
        pieces_of.setdefault(piece.tensor, []).append(piece)

    def to_lazy_tensor(value: object) -> object:
        if isinstance(value, dict) and _PLACEHOLDER_KEY in value:
            tensor_pieces = pieces_of.get(value[_PLACEHOLDER_KEY], [])
            return TensorInPieces(folder, tensor_pieces, value["shape"], value["dtype"])
        return value

    return map_nested(index, to_lazy_tensor)


def write(folder: Path, rank: int, ranges: Iterable[TensorRange]) -> list[Piece]:
    """Write a rank's ranges to files of its own, and return where each is stored.

    Only one file's worth of values is held at a time.
    """
    file_names = (f"rank-{rank:05d}-{number:03d}.safetensors" for number in itertools.count())
    pieces: list[Piece] = []
    unwritten: dict[str, Tensor] = {}

    def flush() -> None:
        """Write the values that have been collected for the current file."""
        if unwritten:
            path = folder / pieces[-1].file
            save_file(unwritten, path)
            sync(path)
            unwritten.clear()

    bytes_left = 0
    for tensor_number, start, values in ranges:
        if bytes_left <= 0:
            flush()
            file_name = next(file_names)
            bytes_left = _FILE_BYTES
        unwritten[str(tensor_number)] = values.flatten()
        bytes_left -= values.nbytes
        pieces.append(Piece(tensor_number, start, values.numel(), file_name, _checksum(values)))
    flush()
    return pieces


def _checksum(values: Tensor) -> int:
    """Compute the CRC-32 of a CPU tensor's bytes."""
    return zlib.crc32(values.flatten().view(torch.uint8).numpy().data)


def _read_piece(folder: Path, piece: Piece) -> Tensor:
    """Read a piece's flat values, and refuse them if their checksum is wrong."""
    path = folder / piece.file
    try:
        with safe_open(path, "pt") as file:
            values = file.get_tensor(str(piece.tensor))
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None
    if _checksum(values) != piece.checksum:
        raise UsageError(f"{path} is damaged: a checksum is wrong. Name an earlier checkpoint.")
    return values


def find_damage(folder: Path, pieces: list[Piece]) -> str | None:
    """Return what is wrong with the files that hold the pieces, or None if they are intact.

    Of a very large checkpoint only the files' headers and sizes are checked here, and the checksums as ranks read.
    """
    verifies_checksums = sum(piece.size for piece in pieces) <= _MAX_VALUES_TO_VERIFY
    try:
        for file_name in {piece.file for piece in pieces}:
            with safe_open(folder / file_name, "pt"):  # opening checks the header against the file's size
                pass
        if verifies_checksums:
            for piece in pieces:
                _read_piece(folder, piece)
    except (OSError, SafetensorError, UsageError):
        return "a part is missing, cut short or changed"
    return None


class TensorInPieces(StoredTensor):
    """A tensor that lies on disk in pieces, sorted by their start, and of which any flat range can be read."""

    def __init__(self, folder: Path, pieces: list[Piece], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._folder = folder
        self._pieces = pieces
        self.shape = torch.Size(shape)
        self.dtype = dtype

    def read(self, start: int, count: int) -> Tensor:
        """Read `count` values of the flattened tensor from the offset `start` on, shaped `(count,)`."""
        overlaps = list(self._read_overlaps(start, start + count))
        if sum(map(len, overlaps)) != count:
            raise UsageError(f"{self._folder} is damaged: it lacks a part of a tensor.")
        return torch.cat([torch.empty(0, dtype=self.dtype), *overlaps])  # `cat` refuses an empty list

    def _read_overlaps(self, start: int, stop: int) -> Iterator[Tensor]:
        """Yield, in order, the values that each piece has within the flat range from `start` to `stop`."""
        for piece in self._pieces:
            if start < piece.start + piece.size and piece.start < stop:
                yield _read_piece(self._folder, piece)[max(0, start - piece.start) : stop - piece.start]
