"""Choose which files of a folder are the data of a stage, such as `train` or `val`, and warn of the files left out.

A stage is what the data is for: `train`, `val`, `test`, `predict`, or another option that takes data. A split is a
part of the folder's files, told by a word such as `train` or `dev` in their names or subfolders.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.readers import file_kind
from lit_ft.data.io.text import uncompressed

FileSplits = dict[Path, set[str]]
"""For each file that belongs to a split, the words in its path that say so, such as `train` or `dev`."""

_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test",),
    "predict": ("predict", "test"),
}
_SPLIT_WORDS = {word for words in _SPLIT_NAMES.values() for word in words}
_DOCUMENTATION_STEMS = ("README", "LICENSE")
_DATASETS_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_HIDDEN_FILE_PREFIXES = (".", "~$")  # Excel keeps a `~$` file beside an open workbook
_HIDDEN_FOLDER_PREFIXES = (".", "__")
_MAX_LISTED_NAMES = 8


def option_of(stage: str) -> str:
    """Return the option that names a stage's sets, such as `data.train`, for use in messages.

    For data that a callback reads, `stage` is the option's full name already, such as `EWC.reference`.
    """
    return stage if "." in stage else f"data.{stage}"


def split_names(stage: str) -> tuple[str, ...]:
    """Return the names that a stage's split may have, the preferred one first. An unlisted stage reads `train`."""
    return _SPLIT_NAMES.get(stage, _SPLIT_NAMES["train"])


def stem(path: Path) -> str:
    """Return a file's name without the suffixes of its format and compression: `train` for `train.jsonl.gz`."""
    return uncompressed(path).stem


def files_in(folder: Path, stage: str) -> list[Path]:
    """Return the data files that `stage` reads from a folder, and warn of files that no stage would read.

    Of a folder that is divided into splits, only this stage's files are returned, so that no test row is trained on.
    """
    all_files = _visible_files(folder)
    data_files = _data_files(folder, all_files)
    if not data_files:
        kinds = "JSONL, JSON, CSV, Excel, Parquet, Arrow, text or Markdown"
        raise UsageError(f"{option_of(stage)}: {folder} holds no {kinds} file.")

    splits = _find_splits(data_files, folder)
    stage_files = _files_of_stage(splits, stage) if splits else data_files
    if not stage_files:
        raise UsageError(
            f"{option_of(stage)}: {folder} is divided into splits, as {min(splits).name} shows, "
            f"and has no {split_names(stage)[0]} file. Name the files."
        )

    if unread := sorted({*all_files} - {*stage_files, *splits}):
        listing = _list_by_top_folder(path.relative_to(folder) for path in unread)
        log.warning(f"Of {folder}, these are not read: {listing}.")
    return stage_files


def split_files(folder: Path, stage: str) -> list[Path]:
    """Return the data files of a folder whose paths name this stage's split. The list is empty if none does.

    Unlike `files_in`, it never falls back on all the files, so it can tell whether a folder has a split at all.
    """
    data_files = _data_files(folder, _visible_files(folder))
    return _files_of_stage(_find_splits(data_files, folder), stage)


def without_other_splits(files: list[Path], stage: str) -> list[Path]:
    """Return the files that a glob matched, less those of other splits if it also matched this stage's split."""
    if not files:
        return []
    common_folder = Path(os.path.commonpath([path.parent for path in files]))
    splits = _find_splits(files, common_folder)
    stage_files = set(_files_of_stage(splits, stage))
    left_out = splits.keys() - stage_files if stage_files else set()
    if left_out:
        listing = _join_names([str(path) for path in sorted(left_out)])
        log.warning(f"{option_of(stage)} leaves out the files of other splits: {listing}.")
    return [path for path in files if path not in left_out]


def _visible_files(folder: Path) -> list[Path]:
    """Return all files below `folder`, sorted, except hidden ones and the metadata that `datasets` saves."""
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(_HIDDEN_FOLDER_PREFIXES)]
        is_saved_dataset = "state.json" in names and "dataset_info.json" in names  # as `save_to_disk` leaves it
        for name in names:
            if name.startswith(_HIDDEN_FILE_PREFIXES) or name in _DATASETS_METADATA_FILES:
                continue
            if not is_saved_dataset or name.startswith("data-"):
                files.append(Path(parent, name))
    return sorted(files)


def _data_files(folder: Path, all_files: list[Path]) -> list[Path]:
    """Return those of a folder's files that hold its data, judged by what lies at the folder's top level."""
    readable = [path for path in all_files if file_kind(path) and stem(path).upper() not in _DOCUMENTATION_STEMS]
    top_level = [path for path in readable if path.parent == folder and file_kind(path) != "document"]
    if not top_level:
        return readable
    if any(not _is_prose(path) for path in top_level):
        return top_level  # tables at the top are the data, and Markdown and subfolders around them are not
    # Text files at the top show that the data is prose. Tables below them are more likely a run's output.
    return [path for path in readable if _is_prose(path)]


def _is_prose(path: Path) -> bool:
    """Return whether a file is plain text or Markdown, rather than a table of rows."""
    return file_kind(path) in ("text", "document")


def _find_splits(files: list[Path], folder: Path) -> FileSplits:
    """Return the split words of each file that has any, in its subfolders below `folder` or else in its name.

    The title of a prose file, such as `blood test.txt`, may have a split word by chance. So there the word counts only
    if it is the whole name, or if another file's name differs in just that word.
    """
    name_words = {path: _words_in_name(path) for path in files}
    distinct_names = set(name_words.values())
    splits_per_title = Counter(words - _SPLIT_WORDS for words in distinct_names if words & _SPLIT_WORDS)

    splits = {}
    for path, words in name_words.items():
        title = words - _SPLIT_WORDS
        is_by_chance = _is_prose(path) and bool(title) and splits_per_title[title] < 2
        subfolders = {name.lower() for name in path.parent.relative_to(folder).parts}
        if in_subfolders := _SPLIT_WORDS & subfolders:
            splits[path] = in_subfolders
        elif (in_name := _SPLIT_WORDS & words) and not is_by_chance:
            splits[path] = in_name
    return splits


def _words_in_name(path: Path) -> frozenset[str]:
    """Return the lower-case words of a file's name, without a shard's numbering such as `00000-of-00004`."""
    return frozenset(re.split(r"[\W_\d]+", stem(path).lower())) - {"", "of"}


def _files_of_stage(splits: FileSplits, stage: str) -> list[Path]:
    """Return the files of a stage's split, trying its names in order: `validation` before `val`, for example."""
    for split_name in split_names(stage):
        if files := [path for path, words in splits.items() if split_name in words]:
            return files
    return []


def _list_by_top_folder(relative_paths: Iterable[Path]) -> str:
    """Return a listing for a message, in which each subfolder is one entry with its number of files."""
    files_per_entry = Counter(str(path) if len(path.parts) <= 1 else f"{path.parts[0]}/" for path in relative_paths)
    names = [
        f"{entry} ({format_count(num_files, 'file')})" if entry.endswith("/") else entry
        for entry, num_files in files_per_entry.items()
    ]
    return _join_names(names)


def _join_names(names: list[str]) -> str:
    """Return the first few names, joined with commas, and how many more there are."""
    shown = ", ".join(names[:_MAX_LISTED_NAMES])
    num_hidden = len(names) - _MAX_LISTED_NAMES
    return f"{shown} and {num_hidden:,} more" if num_hidden > 0 else shown
