"""Choose which files of a folder are the data of a stage, such as `train` or `val`, and warn of the files left out.

A stage is what the data is for: `train`, `val`, `test`, `predict`, or another option that takes data. A split is a
part of the folder's files, which the folder declares, or which is told by a word such as `train` or `dev` in their
names or subfolders.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.layouts import Layout, declared_layout, sharded_layout, split_keywords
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
_SPLIT_OF_STAGE = {"train": "train", "val": "validation", "test": "test", "predict": "test"}
_PLAIN_WORDS = {word for words in _SPLIT_NAMES.values() for word in words}
"""The words that always name a split. The other ones of `datasets`, such as `evaluation`, may also name a topic."""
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
    if stage not in _SPLIT_NAMES:
        stage = "train"
    return tuple(dict.fromkeys([*_SPLIT_NAMES[stage], *split_keywords()[_SPLIT_OF_STAGE[stage]]]))


def stem(path: Path) -> str:
    """Return a file's name without the suffixes of its format and compression: `train` for `train.jsonl.gz`."""
    return uncompressed(path).stem


def files_in(folder: Path, stage: str) -> list[Path]:
    """Return the data files that `stage` reads from a folder, and warn of files that no stage would read.

    Of a folder that is divided into splits, only this stage's files are returned, so that no test row is trained on.
    """
    all_files = _visible_files(folder)
    layout = _layout(folder, all_files)
    if not layout.files:
        kinds = "JSONL, JSON, CSV, Excel, Parquet, Arrow, text or Markdown"
        raise UsageError(f"{option_of(stage)}: {folder} holds no {kinds} file.")

    if stage_files := _declared_split(layout, folder, stage):
        of_other_stages = set(layout.files)
    elif len(layout.splits) > 1:
        raise _several_splits_error(layout, folder, stage)
    else:
        splits = _find_splits(layout.files, folder)
        stage_files = _files_of_stage(splits, stage) if splits else layout.files
        of_other_stages = {path for path, words in splits.items() if words.isdisjoint(split_names(stage))}
        if not stage_files:
            raise UsageError(
                f"{option_of(stage)}: {folder} is divided into splits, as {min(splits).relative_to(folder)} shows, "
                f"and has no {split_names(stage)[0]} file. Name the files."
            )
        if not splits:
            _warn_of_held_out_names(stage_files, folder, stage)

    if unread := sorted({*all_files} - {*stage_files, *of_other_stages}):
        listing = _list_by_top_folder(path.relative_to(folder) for path in unread)
        log.warning(f"Of {folder}, these are not read: {listing}.")
    return stage_files


def split_files(folder: Path, stage: str) -> list[Path]:
    """Return the data files of a folder that belong to this stage's split. The list is empty if none does.

    Unlike `files_in`, it never falls back on all the files, so it can tell whether a folder has a split at all.
    """
    layout = _layout(folder, _visible_files(folder))
    return _declared_split(layout, folder, stage) or _files_of_stage(_find_splits(layout.files, folder), stage)


def without_other_splits(files: list[Path], stage: str) -> list[Path]:
    """Return the files that a glob matched, less those of other splits if it also matched this stage's split."""
    if not files:
        return []
    common_folder = Path(os.path.commonpath([path.parent for path in files]))
    splits = _find_splits(files, common_folder)
    left_out = set()
    if stage_files := _files_of_stage(splits, stage):
        synonyms = set(split_names(stage)) - _PLAIN_WORDS
        left_out = {path for path, words in splits.items() if words.isdisjoint(synonyms)} - {*stage_files}
    if left_out:
        listing = _join_names([str(path) for path in sorted(left_out)])
        log.warning(f"{option_of(stage)} leaves out the files of other splits: {listing}.")

    files = [path for path in files if path not in left_out]
    if layout := sharded_layout(files):
        names = _join_names(list(layout.splits))
        log.warning(f"{option_of(stage)} joins the splits {names}. To read one, give {layout.how_to_choose}.")
    return files


def _layout(folder: Path, all_files: list[Path]) -> Layout:
    """Return a folder's data files, with their splits if the folder declares any."""
    if layout := declared_layout(folder, _readable(all_files)):
        return layout
    data_files = _data_files(folder, all_files)
    return sharded_layout(data_files) or Layout(data_files, {})


def _declared_split(layout: Layout, folder: Path, stage: str) -> list[Path]:
    """Return the files of the declared split that is named after a stage, if any, and refuse to choose among several.

    A split called `train` comes before one called `train_sft`.
    """
    for word in split_names(stage):
        if word in layout.splits:
            return layout.splits[word]
    matches = [name for name in layout.splits if not _words(name).isdisjoint(split_names(stage))]
    if len(matches) > 1:
        raise _several_splits_error(layout, folder, stage)
    return layout.splits[matches[0]] if matches else []


def _several_splits_error(layout: Layout, folder: Path, stage: str) -> UsageError:
    """Return the error for a folder whose declared splits don't show which one a stage should read."""
    return UsageError(
        f"{option_of(stage)}: {folder} has the splits {', '.join(layout.splits)}. Choose one: {layout.how_to_choose}."
    )


def _warn_of_held_out_names(files: list[Path], folder: Path, stage: str) -> None:
    """Warn if tables are to be trained on that `datasets` would take for a validation or test split."""
    if "train" not in split_names(stage):
        return
    held_out_words = {*split_names("val"), *split_names("test")}
    names = [str(path.relative_to(folder)) for path in files if not _is_prose(path)]
    if suspects := [name for name in names if _words(name) & held_out_words]:
        log.warning(f"{option_of(stage)} reads all of {folder}, even what may be test rows: {_join_names(suspects)}.")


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


def _readable(files: list[Path]) -> list[Path]:
    """Return the files that have a supported format, and are not documentation."""
    return [path for path in files if file_kind(path) and stem(path).upper() not in _DOCUMENTATION_STEMS]


def _data_files(folder: Path, all_files: list[Path]) -> list[Path]:
    """Return those of a folder's files that hold its data, judged by what lies at the folder's top level."""
    readable = _readable(all_files)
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

    A plain word, such as `test`, comes first. The looser names that `datasets` knows, such as `testing.jsonl` or
    `test_data/`, count only where they divide the files.
    """
    keywords = {word for words in split_keywords().values() for word in words}
    common_folder = Path(os.path.commonpath([path.parent for path in files])) if files else folder
    in_subfolders = {path: keywords & _words(str(path.parent.relative_to(common_folder))) for path in files}
    in_names = _split_words_in_names(files, keywords | _PLAIN_WORDS, doubtful=set(filter(in_subfolders.get, files)))

    plain_splits = {}
    loose_splits = {}
    for path in files:
        subfolders = {name.lower() for name in path.parent.relative_to(folder).parts}
        if words := _PLAIN_WORDS & subfolders or _PLAIN_WORDS & in_names[path]:
            plain_splits[path] = words
        elif words := in_subfolders[path] or in_names[path]:
            loose_splits[path] = words

    splits = plain_splits | loose_splits
    if len(splits) < len(files) and all(map(_is_prose, loose_splits)):
        return plain_splits  # a manual may have chapters on training and on evaluation among others
    if plain_splits or _divides(loose_splits, files):
        return {path: splits[path] for path in files if path in splits}
    return {}


def _divides(splits: FileSplits, files: list[Path]) -> bool:
    """Return whether files are set apart as training or test data: by two splits, or by a bare name like `eval`."""
    named_words = set().union(*splits.values())
    if sum(not named_words.isdisjoint(words) for words in split_keywords().values()) > 1:
        return True
    has_bare_name = any(words in (_words(stem(path)), _words(path.parent.name)) for path, words in splits.items())
    return has_bare_name and len(splits) < len(files)


def _split_words_in_names(files: list[Path], split_words: set[str], doubtful: set[Path]) -> FileSplits:
    """Return the split words in the name of each file, which may be none.

    The title of a prose file, such as `blood test.txt`, may have a split word by chance, and so may a `doubtful` one.
    There the word counts only if it is the whole name, or if another file's name differs in just that word.
    """
    name_words = {path: _words(stem(path)) for path in files}
    distinct_names = set(name_words.values())
    splits_per_title = Counter(words - split_words for words in distinct_names if words & split_words)

    splits = {}
    for path, words in name_words.items():
        title = words - split_words
        is_by_chance = (_is_prose(path) or path in doubtful) and bool(title) and splits_per_title[title] < 2
        splits[path] = set() if is_by_chance else split_words & words
    return splits


def _words(name: str) -> frozenset[str]:
    """Return the lower-case words of a name, without a shard's numbering such as `00000-of-00004`."""
    return frozenset(re.split(r"[\W_\d]+", name.lower())) - {"", "of"}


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
