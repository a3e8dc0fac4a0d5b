"""A large checkpoint's tensors: each rank's flat ranges, in safetensors files of its own."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import sync
from lit_ft.parallel import Shard, StoredTensor

_FILE_BYTES = 2**30
_MARK = "lit_ft_tensor"


class Piece(NamedTuple):
    """Where a range of a flattened tensor is stored. In its file, it goes by the tensor's number."""

    tensor: int
    start: int
    size: int
    file: str
    checksum: int


def replaced(state: Any, change: Callable[[Any], Any]) -> Any:
    """Nested dicts and lists, with `change` applied to everything in them, from the outside in."""
    if (changed := change(state)) is not state:
        return changed
    if isinstance(state, dict):
        return {key: replaced(value, change) for key, value in state.items()}
    return [replaced(value, change) for value in state] if isinstance(state, list) else state


def without_shards(state: dict[str, Any], shape_of: Callable[[Any], torch.Size]) -> tuple[dict[str, Any], list[Shard]]:
    """A copy of the state with a numbered note in the place of each shard, and the shards."""
    shards: list[Shard] = []

    def change(value: Any) -> Any:
        if isinstance(value, Shard):
            shards.append(value)
            return {_MARK: len(shards) - 1, "shape": tuple(shape_of(value.parameter)), "dtype": value.values.dtype}
        return value.to("cpu", copy=True) if isinstance(value, Tensor) else value

    return replaced(state, change), shards


def write(folder: Path, rank: int, ranges: Iterable[tuple[int, int, Tensor]]) -> list[Piece]:
    """Store each tensor's number, start and values. It holds one file's worth at a time."""
    pieces, files, room = list[Piece](), (f"rank-{rank:05d}-{n:03d}.safetensors" for n in itertools.count()), 0
    waiting: dict[str, Tensor] = {}

    def flush() -> None:
        if waiting:
            save_file(waiting, folder / pieces[-1].file)
            sync(folder / pieces[-1].file)
            waiting.clear()

    for number, start, values in ranges:
        if room <= 0:
            flush()
            file, room = next(files), _FILE_BYTES
        waiting[str(number)], room = values.flatten(), room - values.nbytes
        pieces.append(Piece(number, start, values.numel(), file, _checksum(values)))
    flush()
    return pieces


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.flatten().view(torch.uint8).numpy().data)


def _read(folder: Path, piece: Piece) -> Tensor:
    try:
        with safe_open(folder / piece.file, "pt") as file:
            values = file.get_tensor(str(piece.tensor))
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{folder / piece.file} can't be read: {first_line(error)}.") from None
    if _checksum(values) != piece.checksum:
        raise UsageError(f"{folder / piece.file} is damaged: a checksum is wrong. Name an earlier checkpoint.")
    return values


def damage(folder: Path, pieces: list[Piece], most_values: int = 2**31) -> str | None:
    """Past `most_values`, only the files' headers and sizes are checked here, and the checksums as ranks read."""
    is_small = sum(piece.size for piece in pieces) <= most_values
    try:
        for file in {piece.file for piece in pieces}:
            with safe_open(folder / file, "pt"):
                pass
        for piece in pieces if is_small else ():
            _read(folder, piece)
    except (OSError, SafetensorError, UsageError):
        return "a part is missing, cut short or changed"
    return None


class InPieces(StoredTensor):
    def __init__(self, folder: Path, pieces: list[Piece], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._folder, self._pieces, self.shape, self.dtype = folder, pieces, torch.Size(shape), dtype

    def read(self, start: int, count: int) -> Tensor:
        parts = list(self._overlaps(start, start + count))
        if sum(map(len, parts)) != count:
            raise UsageError(f"{self._folder} is damaged: it lacks a part of a tensor.")
        return torch.cat([torch.empty(0, dtype=self.dtype), *parts])

    def _overlaps(self, start: int, stop: int) -> Iterator[Tensor]:
        for piece in self._pieces:
            if start < piece.start + piece.size and piece.start < stop:
                yield _read(self._folder, piece)[max(0, start - piece.start) : stop - piece.start]


def with_tensors(state: dict[str, Any], folder: Path, pieces: list[Piece]) -> dict[str, Any]:
    """The inverse of `without_shards`. Nothing is read yet."""
    own = {number: list(group) for number, group in itertools.groupby(sorted(pieces), lambda piece: piece.tensor)}

    def change(value: Any) -> Any:
        if isinstance(value, dict) and _MARK in value:
            return InPieces(folder, own.get(value[_MARK], []), value["shape"], value["dtype"])
        return value

    return replaced(state, change)
