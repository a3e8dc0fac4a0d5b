"""Hashes that tell one model's weights from another's.

A digest of files covers every byte, because a change to one row of an embedding matrix makes another model. It costs
nothing for files from the Hub, whose hashes are known. Other files are read once, and their hashes are cached.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lit_ft.common.errors import as_usage_error
from lit_ft.common.files import write_text
from lit_ft.common.remote import default_cache

_VALUES_PER_TENSOR = 64
_READERS = 16
_PROGRESS_DELAY_SECONDS = 2
_MIN_CACHED_BYTES = 2**26
"""A smaller file is hashed each time. It could be rewritten within one tick of the file system's clock."""


def weights_files(name: str, revision: str | None) -> list[Path]:
    """Return the safetensors files that a folder or a Hub id is loaded from, which are downloaded if need be."""
    with suppress(OSError, ValueError):
        return [Path(str(cached_file(name, SAFE_WEIGHTS_NAME, revision=revision)))]
    with suppress(OSError, ValueError, KeyError):
        index = Path(str(cached_file(name, SAFE_WEIGHTS_INDEX_NAME, revision=revision)))
        file_names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [Path(str(cached_file(name, file_name, revision=revision))) for file_name in file_names]
    return []


def digest_of_files(files: Sequence[Path]) -> str | None:
    """Return a hash of the contents of some files, whatever their names and order, or None if there are none."""
    if not files:
        return None
    with ThreadPoolExecutor(_READERS) as readers:
        hashes = readers.map(_sha256_of, files)
        progress = tqdm(hashes, "Hashing weights", len(files), leave=False, unit="file", delay=_PROGRESS_DELAY_SECONDS)
        return hashlib.sha256(" ".join(sorted(progress)).encode()).hexdigest()[:16]


def digest_of_values(state_dict: Mapping[str, object]) -> str:
    """Return a hash of evenly spaced values of each tensor in a state dict. Sharded tensors are left out."""
    digest = hashlib.sha256()
    for tensor in state_dict.values():
        if isinstance(tensor, Tensor) and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
            stride = 1 + tensor.numel() // _VALUES_PER_TENSOR
            digest.update(str(tensor.flatten()[::stride].tolist()).encode())
    return digest.hexdigest()[:16]


def _sha256_of(path: Path) -> str:
    """Return a file's SHA-256, and read the file only if that is not known yet."""
    if path.is_symlink():  # the Hub's cache links to blobs that are named by their SHA-256
        blob = path.readlink()
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name

    with as_usage_error(f"Can't read {path}"):
        if path.stat().st_size >= _MIN_CACHED_BYTES:
            with suppress(OSError):  # the cache may be read-only
                return _cached_sha256(path)
        return _read_sha256(path)


def _cached_sha256(path: Path) -> str:
    """Return a file's SHA-256 from the cache, in which it is valid until the file is next written to."""
    status = path.stat()
    version = ascii([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    entry = default_cache() / "digests" / hashlib.sha256(version.encode()).hexdigest()
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):  # one rank reads the file, and the others wait for its result
        if not entry.exists():
            write_text(entry, _read_sha256(path))
        return entry.read_text(encoding="utf-8")


def _read_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
