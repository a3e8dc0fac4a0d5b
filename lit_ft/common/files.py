"""Writes files so that a crash or a full disk leaves the old file or the new one, and never half of one."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from lit_ft.common.errors import UsageError

_NO_ROOM_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_SAFE_PUNCTUATION = " ._-+=,@()"


class DiskFullError(UsageError, OSError):
    """The error for a write that failed because the disk or the user's quota is full."""


@contextmanager
def reporting_full_disk(path: Path) -> Iterator[None]:
    """Turn any library's error for a full disk, within the block, into a `DiskFullError` that names `path`.

    torch, safetensors and tokenizers each raise a type of their own, so the error is recognised by its message.
    """
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        error_text = f"{error} {error.__context__}"
        for message in _NO_ROOM_MESSAGES:
            if message in error_text:
                raise DiskFullError(f"Could not write {path}: {message.lower()}. Make room.") from None
        raise


@contextmanager
def write_lock(path: Path, lock_file: Path, way_out: str) -> Iterator[None]:
    """Hold a lock for writing to `path` within the block, or raise a `UsageError` if another process has it.

    The lock is the operating system's, so it ends with its process however that ends. `way_out` tells the user what
    to do instead of waiting.
    """
    lock = FileLock(lock_file, timeout=0, thread_local=False)
    try:
        with reporting_full_disk(path):
            lock.acquire()
    except Timeout:
        raise UsageError(f"Another process is writing to {path}. Wait for it to end, or {way_out}.") from None
    try:
        yield
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()


def draft_path(path: Path) -> Path:
    """Return the hidden path beside `path` where its contents are written first.

    The name is fixed, so the next attempt replaces what a killed process has left.
    """
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path to write a file or a folder to, which becomes `path` if the block ends without an error."""
    draft = draft_path(path)
    with reporting_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)
        try:
            yield draft
            publish(draft, path)
        finally:
            remove(draft)


def sync(file: Path) -> None:
    """Flush a file from the operating system's cache to the disk."""
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


def publish(draft: Path, path: Path) -> None:
    """Flush a finished draft, a file or a folder, to the disk, and rename it to `path` in place of what is there."""
    entries = draft.rglob("*") if draft.is_dir() else [draft]
    for entry in entries:
        if entry.is_file():
            sync(entry)

    # A rename can replace only a file by a file. In any other case the old contents are moved aside first.
    set_aside = path.with_name(f".{path.name}.replaced")
    if path.is_dir() or (draft.is_dir() and path.exists()):
        remove(set_aside)
        path.rename(set_aside)
    draft.replace(path)
    remove(set_aside)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically, with its line endings as they are."""
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def safe_file_name(name: str) -> str:
    """Turn a name that the user chose into one file name on any system, by percent-encoding unsafe characters."""
    return "".join(char if char.isalnum() or char in _SAFE_PUNCTUATION else quote(char, safe="") for char in name)
