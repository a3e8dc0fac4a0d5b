"""Writing files so that a crash or a full disk leaves the old one or the new one, never a part."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from lit_ft.common.errors import UsageError

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class NoRoom(UsageError, OSError):
    """The disk or the user's quota is full."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """torch, safetensors and tokenizers each report a full disk in their own way."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if cause := next((text for text in _NO_ROOM if text in f"{error} {error.__context__}"), None):
            raise NoRoom(f"Could not write {path}: {cause.lower()}. Make room.") from None
        raise


@contextmanager
def sole_writer(path: Path, lock_file: Path, way_out: str) -> Iterator[None]:
    """The system's lock, which ends with its process however that ends."""
    lock = FileLock(lock_file, timeout=0, thread_local=False)
    try:
        with writing(path):
            lock.acquire()
    except Timeout:
        raise UsageError(f"Another process is writing to {path}. Wait for it to end, or {way_out}.") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def draft_of(path: Path) -> Path:
    """Where `path` is written first. The name is fixed, so the next attempt replaces what a kill left."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or a folder, which becomes `path` if the block ends well."""
    draft = draft_of(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)
        try:
            yield draft
            publish(draft, path)
        finally:
            remove(draft)


def sync(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def publish(draft: Path, path: Path) -> None:
    for file in draft.rglob("*") if draft.is_dir() else [draft]:
        if file.is_file():
            sync(file)
    replaced = path.with_name(f".{path.name}.replaced")
    if path.is_dir() or (draft.is_dir() and path.exists()):  # a rename replaces only a file, by a file
        remove(replaced)
        path.rename(replaced)
    draft.replace(path)
    remove(replaced)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def file_name(name: str) -> str:
    """A user's name for something, as one file name on any system."""
    return "".join(c if c.isalnum() or c in " ._-+=,@()" else quote(c, safe="") for c in name)
