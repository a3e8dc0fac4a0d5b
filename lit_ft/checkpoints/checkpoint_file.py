"""Finds, checks, reads and writes checkpoints, whose two formats open under every strategy and world size.

Version 1 is one file of whole tensors. Version 2, for large state, is a folder. Its index is a file like version 1's,
in which each large tensor is replaced by its number, shape and dtype. The safetensors files beside the index hold those
tensors in pieces, which are contiguous ranges of their flattened values.
"""

import pickle
import re
import zipfile
import zlib
from pathlib import Path

import torch

from lit_ft.checkpoints import parts
from lit_ft.checkpoints.parts import NestedState
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic
from lit_ft.common.remote import local_path

METADATA_KEY = "lit_ft"
"""The key of lit-ft's own section in Lightning's checkpoint dict."""
ONE_FILE_VERSION = 1
"""The format version of a checkpoint that is a single file."""
VERSION = 2
"""The newest format version, which is that of a checkpoint that is a folder."""
INDEX = "index.ckpt"
"""The name of the index file in a checkpoint that is a folder."""


def path_for(folder: Path, step: int) -> Path:
    """Return where the checkpoint of a step lies in a run's folder."""
    return folder / "checkpoints" / f"step-{step:08d}.ckpt"


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a file, or a folder with an index. Its contents are not checked."""
    return path.is_file() or (path / INDEX).is_file()


def saved_steps(folder: Path) -> list[int]:
    """Return the steps that have a checkpoint in a run's folder, in ascending order."""
    matches = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in (folder / "checkpoints").glob("*.ckpt"))
    return sorted(int(match[1]) for match in matches if match)


def write(path: Path, checkpoint: NestedState) -> None:
    """Write a one-file checkpoint, or a folder's index, atomically."""
    with atomic(path) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)


def find_damage(path: Path) -> str | None:
    """Return what is wrong with a checkpoint, or None if it is intact.

    `torch.save` writes a zip archive with checksums, but `torch.load` ignores them, so they are tested here.
    """
    if path.is_dir():
        return find_damage(path / INDEX) or parts.find_damage(path, _listed_pieces(_read_file(path / INDEX)))
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() is None else "a checksum is wrong"
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, NotImplementedError) as error:
        return first_line(error).lower()


def newest_intact(folder: Path, up_to: int | None = None) -> Path | None:
    """Return a run's newest undamaged checkpoint at or before the step `up_to`, and warn of those passed over."""
    for step in reversed(saved_steps(folder)):
        if up_to is not None and step > up_to:
            continue
        path = path_for(folder, step)
        damage = find_damage(path)
        if damage is None:
            return path
        log.warning(f"{path} is damaged ({damage}), and is passed over.")
    return None


def locate(requested: str, folder: Path) -> Path | None:
    """Return the undamaged checkpoint that a `ckpt_path` means: a path, a URL, or the `last` or `best` of a run.

    The result is None only for `last` in a folder that has no checkpoint yet, so that such a run starts afresh.
    """
    if requested == "last":
        return newest_intact(folder)
    if requested == "best":
        requested = str(path_for(folder, _best_step(folder)))

    path = local_path(requested, "ckpt_path")
    if not is_checkpoint(path):
        raise UsageError(f"The checkpoint {path} does not exist, or is not a file.")
    damage = find_damage(path)
    if damage is not None:
        raise UsageError(f"{path} is damaged or is not a checkpoint ({damage}).")
    return path


def _best_step(folder: Path) -> int:
    """Return the step with the best validation score, as a run's newest checkpoint records it."""
    newest = newest_intact(folder)
    best_step = read(newest)[METADATA_KEY]["best_step"] if newest else None
    if best_step is None:
        raise UsageError(f"{folder} has no best checkpoint. That takes a fit with a validation set.")
    return best_step


def read(path: Path) -> NestedState:
    """Open a checkpoint of either format. Tensors are loaded lazily, so a rank reads only its own shards."""
    if not path.is_dir():
        return _read_file(path)
    index = _read_file(path / INDEX)
    return parts.insert_lazy_tensors(index, path, _listed_pieces(index))


def _listed_pieces(index: NestedState) -> list[parts.Piece]:
    """Return the pieces that an index lists, with bare file names, so that none can point out of the folder."""
    pieces = [parts.Piece(*fields) for fields in index[METADATA_KEY]["pieces"]]
    return [piece._replace(file=Path(piece.file).name) for piece in pieces]


def _read_file(path: Path) -> NestedState:
    """Memory-map a file that `write` wrote, and refuse one that is not lit-ft's, is too new, or could run code."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(f"{path} holds Python objects, and reading those could run code. It is not loaded.") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Can't read {path}: {first_line(error)}. Every node must be able to read it.") from None
    return checked(checkpoint, path)


def checked(checkpoint: object, path: Path | str) -> NestedState:
    """Return what was loaded from `path`, unless it is not lit-ft's checkpoint or is too new."""
    if not isinstance(checkpoint, dict) or METADATA_KEY not in checkpoint:
        raise UsageError(f"{path} was not written by lit-ft.")
    version = checkpoint[METADATA_KEY]["version"]
    if version > VERSION:
        raise UsageError(f"{path} has format version {version}, from a newer lit-ft. Upgrade.")
    return checkpoint
