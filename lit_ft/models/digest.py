"""Tell one model's stored weights from another's, quickly enough to do so whenever a checkpoint is opened."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import extract_commit_hash

from lit_ft.common.errors import as_usage_error

_SAMPLES_PER_TENSOR = 4
_SAMPLE_BYTES = 4096
_VALUES_PER_TENSOR = 64
_READERS = 16  # on a network drive, the time goes into waiting for each small read
_HEADER_LENGTH_BYTES = 8


def hub_commit(name: str, revision: str | None) -> str | None:
    """Return the commit that a revision of a Hub model stands for, or None for a folder or an unreachable model."""
    if name and not Path(name).exists():
        with suppress(OSError, ValueError):
            return extract_commit_hash(cached_file(name, "config.json", revision=revision), None)
    return None


def weights_files(name: str, revision: str | None) -> list[Path]:
    """Return the safetensors files that a folder or a Hub id is loaded from, which are downloaded if need be."""
    with suppress(OSError, ValueError):
        return [Path(str(cached_file(name, SAFE_WEIGHTS_NAME, revision=revision)))]
    with suppress(OSError, ValueError, KeyError):
        index = Path(str(cached_file(name, SAFE_WEIGHTS_INDEX_NAME, revision=revision)))
        file_names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [Path(str(cached_file(name, file_name, revision=revision))) for file_name in file_names]
    return []


def digest_of_tensors(files: Sequence[Path]) -> str | None:
    """Return a hash of the name, type, shape and sampled values of every tensor in some safetensors files.

    It doesn't depend on how the tensors are divided among the files. It is None if there are no files.
    """
    if not files:
        return None
    with ThreadPoolExecutor(_READERS) as readers:
        tensor_hashes = [tensor_hash for of_file in readers.map(_hash_tensors, files) for tensor_hash in of_file]
    return hashlib.sha256(b"".join(sorted(tensor_hashes))).hexdigest()[:16]


def digest_of_values(state_dict: Mapping[str, object]) -> str:
    """Return a hash of evenly spaced values of each tensor in a state dict. Sharded tensors are left out."""
    digest = hashlib.sha256()
    for tensor in state_dict.values():
        if isinstance(tensor, Tensor) and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
            stride = 1 + tensor.numel() // _VALUES_PER_TENSOR
            digest.update(str(tensor.flatten()[::stride].tolist()).encode())
    return digest.hexdigest()[:16]


def _hash_tensors(path: Path) -> list[bytes]:
    """Return a hash for each tensor that a safetensors file's header lists."""
    hashes = []
    with as_usage_error(f"Can't read {path}"), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        if header_bytes > path.stat().st_size:
            raise ValueError("it is not a safetensors file")
        header = json.loads(file.read(header_bytes))
        header.pop("__metadata__", None)

        for name, entry in header.items():
            start, end = (_HEADER_LENGTH_BYTES + header_bytes + offset for offset in entry["data_offsets"])
            description = json.dumps([name, entry["dtype"], entry["shape"]]).encode()
            hashes.append(hashlib.sha256(description + _sample(file, start, end)).digest())
    return hashes


def _sample(file: BinaryIO, start: int, end: int) -> bytes:
    """Return a range of a file if it is short, or else evenly spaced pieces of it that include both its ends."""
    if end - start <= _SAMPLES_PER_TENSOR * _SAMPLE_BYTES:
        file.seek(start)
        return file.read(end - start)

    pieces = []
    for number in range(_SAMPLES_PER_TENSOR):
        file.seek(start + (end - start - _SAMPLE_BYTES) * number // (_SAMPLES_PER_TENSOR - 1))
        pieces.append(file.read(_SAMPLE_BYTES))
    return b"".join(pieces)
