"""Copies the files at a URL that fsspec knows, such as `s3://` or `hf://`, into the cache, where they are read from."""

import glob
import hashlib
import os
import posixpath
import shutil
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from fsspec import AbstractFileSystem, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from tqdm.auto import tqdm

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic, remove

RemoteFiles = dict[str, Mapping[str, object]]
"""What fsspec's `info` says of each file, by the path of its copy within a download."""

_VERSION_FIELDS = {"etag", "blob_id", "xet_hash", "content-md5", "digest", "mtime", "lastmodified", "last-modified"}
"""The fields of fsspec's `info`, in lower case, by which file systems tell one version of a file from another."""
_KEY_LENGTH = 32
_PROGRESS_DELAY_SECONDS = 2


def default_cache() -> Path:
    """Return the default folder for encoded data and downloads: `$LIT_FT_CACHE`, or `lit_ft` in the user's cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("LIT_FT_CACHE") or user_cache / "lit_ft")


def local_path(location: str | os.PathLike[str], option: str, cache: Path | None = None) -> Path:
    """Return the local path of a file, folder or glob. What is at a URL is first copied, unless it has been before.

    Args:
        location: A path or a URL.
        option: The option that gave it, for messages.
        cache: Where copies are kept, if not in the default cache.
    """
    if not isinstance(location, str) or "://" not in location:
        return Path(location).expanduser()

    shown_url = location.partition("?")[0] if location.startswith("http") else location  # a query may hold a secret
    try:
        file_system, remote_path = url_to_fs(location)
        if isinstance(file_system, LocalFileSystem):
            return Path(remote_path if Path(remote_path).exists() else unquote(remote_path))
        name, files = _list_files(file_system, remote_path)
        return _download(file_system, files, shown_url, (cache or default_cache()) / "downloads") / name
    except UsageError:
        raise
    except Exception as error:  # each file system has errors of its own
        if isinstance(error, FileNotFoundError):
            raise UsageError(f"{option}: {shown_url} does not exist, or can't be reached.") from None
        cause = first_line(error).replace(location, shown_url)
        raise UsageError(f"{option}: {shown_url} can't be copied: {cause}.") from None


def _list_files(file_system: AbstractFileSystem, remote_path: str) -> tuple[str, RemoteFiles]:
    """Return what stands for a remote file, folder or glob within a download, and the files that it takes."""
    if remote_path.startswith(("http://", "https://")):  # always one file, whose query is no glob
        name = posixpath.basename(unquote(urlsplit(remote_path).path))
        return name, {name: file_system.info(remote_path)}

    file_system.invalidate_cache()
    root = remote_path.rstrip("/")
    while glob.has_magic(root):
        root = posixpath.dirname(root)
    if glob.has_magic(remote_path):
        listing = file_system.glob(remote_path, detail=True)
    else:
        info = file_system.info(root)
        listing = {root: info} if info["type"] == "file" else file_system.find(root, detail=True)

    def path_of_copy(path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{posixpath.dirname(root)}")

    files = {
        path_of_copy(path): info
        for path, info in sorted(listing.items())
        if info["type"] == "file" and not path.endswith("/")  # S3's console stores a folder as an empty `name/`
    }
    files = {name: info for name, info in files.items() if not name.startswith("../")}  # a key may hold anything
    if not files:
        raise FileNotFoundError(remote_path)
    return path_of_copy(remote_path), files


def _download(file_system: AbstractFileSystem, files: RemoteFiles, url: str, downloads: Path) -> Path:
    """Return the folder in `downloads` that holds the present version of the files, and fetch them if there is none.

    Of the processes that share the cache, one fetches while the others wait.
    """
    versions = {
        name: [str(value) for field, value in sorted(info.items()) if field.lower() in _VERSION_FIELDS and value]
        for name, info in files.items()
    }
    names_and_sizes = [(info["name"], info.get("size")) for info in files.values()]
    folder = downloads / hashlib.sha256(ascii([url, versions, names_and_sizes]).encode()).hexdigest()[:_KEY_LENGTH]
    downloads.mkdir(parents=True, exist_ok=True)

    with FileLock(f"{folder}.lock"):
        if all(versions.values()):
            if not folder.exists():
                _fetch(file_system, files, url, folder)
            return folder

        # Nothing tells whether these files have changed, so they are fetched every time, and kept by their contents.
        by_contents = downloads / _fetch(file_system, files, url, folder)
        if by_contents.exists():
            remove(folder)
        else:
            folder.rename(by_contents)
        return by_contents


def _fetch(file_system: AbstractFileSystem, files: RemoteFiles, url: str, folder: Path) -> str:
    """Copy remote files into a folder, which appears whole or not at all, and return a hash of them."""
    total_bytes = sum(size for info in files.values() if isinstance(size := info.get("size"), int))
    amount = f"{format_count(len(files), 'file')}, {total_bytes / 1e6:,.1f} MB"
    if total_bytes > shutil.disk_usage(folder.parent).free:
        raise UsageError(f"{url} ({amount}) doesn't fit into {folder.parent}. Name fewer files, or another cache.")
    log.info(f"Copying {url} ({amount}) into {folder.parent}.")

    digest = hashlib.sha256(ascii([url, list(files)]).encode())
    progress = tqdm(total=total_bytes, unit="B", unit_scale=True, delay=_PROGRESS_DELAY_SECONDS, leave=False)
    with progress, atomic(folder) as draft:
        for name, info in files.items():
            copy = draft / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            file_system.get_file(info["name"], str(copy))
            with copy.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            progress.update(copy.stat().st_size)
    return digest.hexdigest()[:_KEY_LENGTH]
