"""The checkpoint formats, which open under every strategy and world size.

Version 1 is one file of whole tensors. Version 2, for large state, is a folder: such a file with a note in the place of
each large tensor, and the `parts` that hold their values.
"""

import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from lit_ft.checkpoints import parts
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic

KEY = "lit_ft"
ONE_FILE, VERSION = 1, 2
INDEX = "index.ckpt"


def path_for(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}.ckpt"


def is_checkpoint(path: Path) -> bool:
    return path.is_file() or (path / INDEX).is_file()


def saved_steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in (folder / "checkpoints").glob("*.ckpt"))
    return sorted(int(name[1]) for name in names if name)


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    with atomic(path) as draft, draft.open("wb") as stream:
        torch.save(checkpoint, stream)


def damage(path: Path) -> str | None:
    """What is wrong with the file, if anything. `torch.load` ignores the checksums that `torch.save` writes."""
    if path.is_dir():
        return damage(path / INDEX) or parts.damage(path, _pieces(_read_file(path / INDEX)))
    try:
        with zipfile.ZipFile(path) as archive:
            return None if archive.testzip() is None else "a checksum is wrong"
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, NotImplementedError) as error:
        return first_line(error).lower()


def newest_whole(folder: Path, up_to: int | None = None) -> Path | None:
    """The newest checkpoint that is not damaged, at or before a step."""
    for step in reversed(saved_steps(folder)):
        if up_to is None or step <= up_to:
            path = path_for(folder, step)
            if (fault := damage(path)) is None:
                return path
            log.warning(f"{path} is damaged ({fault}), and is passed over.")
    return None


def locate(requested: str, folder: Path) -> Path | None:
    """The file that a `ckpt_path` means. `last` means none in a folder that has none yet."""
    if requested in ("last", "best"):
        last = newest_whole(folder)
        if requested == "last":
            return last
        best = read(last)[KEY]["best_step"] if last else None
        if best is None:
            raise UsageError(f"{folder} has no best checkpoint. That takes a fit with a validation set.")
        requested = str(path_for(folder, best))
    path = Path(requested).expanduser()
    if not is_checkpoint(path):
        raise UsageError(f"The checkpoint {path} does not exist, or is not a file.")
    if (fault := damage(path)) is not None:
        raise UsageError(f"{path} is damaged or is not a checkpoint ({fault}).")
    return path


def read(path: Path) -> dict[str, Any]:
    """Tensors are not loaded yet, so a rank reads only its own parts."""
    if not path.is_dir():
        return _read_file(path)
    index = _read_file(path / INDEX)
    return parts.with_tensors(index, path, _pieces(index))


def _pieces(index: dict[str, Any]) -> list[parts.Piece]:
    pieces = [parts.Piece(*piece) for piece in index[KEY]["pieces"]]
    return [piece._replace(file=Path(piece.file).name) for piece in pieces]


def _read_file(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UsageError(f"{path} holds Python objects, and reading those could run code. It is not loaded.") from None
    except (OSError, RuntimeError) as error:
        raise UsageError(f"Can't read {path}: {first_line(error)}. Every node must be able to read it.") from None
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise UsageError(f"{path} was not written by lit-ft.")
    if checkpoint[KEY]["version"] > VERSION:
        raise UsageError(f"{path} has format version {checkpoint[KEY]['version']}, from a newer lit-ft. Upgrade.")
    return checkpoint
