"""Which commit of a Hub repository is read, so that a branch that moves doesn't change a run's models."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from transformers.utils import CONFIG_NAME, cached_file
from transformers.utils.hub import extract_commit_hash

from lit_ft.common.console import log

Commits = Mapping[str, str]
"""Commits on the Hub, each under the `branch_key` of the revision that stood for it."""


def branch_key(name: str, revision: str | None) -> str:
    """Return the key of a repository's revision in `Commits`, such as `org/model@main`."""
    return f"{name}@{revision or 'main'}"


def commit_to_read(name: str, revision: str | None, pinned: Commits, file: str = CONFIG_NAME) -> str | None:
    """Return the pinned commit of a revision, or else the one that it stands for now.

    The result is None for a folder, and for a repository that can't be reached or has no such `file`.
    """
    if not name or Path(name).exists():
        return None
    present_commit = _commit_of(name, revision, file)
    pinned_commit = pinned.get(branch_key(name, revision))
    if pinned_commit in (None, present_commit):
        return present_commit

    if _commit_of(name, pinned_commit, file):
        log.info(f"{name} has moved on the Hub. It is read at commit {pinned_commit}, as it was in training.")
        return pinned_commit
    if present_commit:
        log.warning(f"{name} was used in training at commit {pinned_commit}, which can't be read now.")
    return present_commit


def _commit_of(name: str, revision: str | None, file: str) -> str | None:
    with suppress(OSError, ValueError):
        return extract_commit_hash(cached_file(name, file, revision=revision), None)
    return None
