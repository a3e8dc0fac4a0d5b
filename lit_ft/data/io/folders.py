"""Choose which files of a folder are the data of a stage, such as `train` or `val`, and warn of the files left out.

A stage is what the data is for: `train`, `val`, `test`, `predict`, or another option that takes data. A split is a
part of the folder's files, which the folder declares, or which is told by a word such as `train` or `dev` in their
names or subfolders.
"""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.layouts import Layout, declared_layout, sharded_layout
from lit_ft.data.io.readers import file_kind
from lit_ft.data.io.split_words import (
    PLAIN_WORDS,
    files_of_stage,
    find_splits,
    held_out_words,
    is_prose,
    is_trained,
    names_a_split,
    split_names,
    stem,
    words_of,
)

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


def files_in(folder: Path, stage: str) -> list[Path]:
    """Return the data files that `stage` reads from a folder, and warn of files that no stage would read.

    Of a folder that is divided into splits, only this stage's files are returned, so that no test row is trained on.
    """
    all_files = _visible_files(folder)
    layout = _layout(folder, all_files)
    if not layout.files:
        kinds = "JSONL, JSON, CSV, Excel, Parquet, Arrow, text or Markdown"
        raise UsageError(f"{option_of(stage)}: {folder} holds no {kinds} file.")

    unread = set(all_files)
    if stage_files := _own_split(layout, folder, all_files, stage):
        unread -= _files_of_other_stages(layout, folder, stage)
    else:
        stage_files = _in_place_of_a_split(layout, folder, stage)

    joined_splits = [name for name, files in layout.splits.items() if set(files) <= set(stage_files)]
    if len(joined_splits) > 1:
        _warn_of_joined_splits(joined_splits, layout, stage)
    if unread := unread - set(stage_files):
        listing = _list_by_top_folder(path.relative_to(folder) for path in sorted(unread))
        log.warning(f"Of {folder}, these are not read: {listing}.")
    return stage_files


def split_files(folder: Path, stage: str) -> list[Path]:
    """Return the data files of a folder that belong to this stage's split. The list is empty if none does.

    Unlike `files_in`, it never falls back on other files, so it can tell whether a folder has a split at all.
    """
    all_files = _visible_files(folder)
    return _own_split(_layout(folder, all_files), folder, all_files, stage)


def without_other_splits(files: list[Path], stage: str) -> list[Path]:
    """Return the files that a glob matched, less those of other splits if it also matched this stage's split."""
    if not files:
        return []
    common_folder = Path(os.path.commonpath([path.parent for path in files]))
    splits = find_splits(files, common_folder)
    left_out = set()
    if stage_files := files_of_stage(splits, stage):
        synonyms = set(split_names(stage)) - PLAIN_WORDS
        left_out = {path for path, words in splits.items() if words.isdisjoint(synonyms)} - {*stage_files}
    if left_out:
        listing = _join_names([str(path) for path in sorted(left_out)])
        log.warning(f"{option_of(stage)} leaves out the files of other splits: {listing}.")

    files = [path for path in files if path not in left_out]
    if layout := sharded_layout(files):
        _warn_of_joined_splits(list(layout.splits), layout, stage)
    return files


def _layout(folder: Path, all_files: list[Path]) -> Layout:
    """Return a folder's data files, with their splits if the folder declares any."""
    data_files = _data_files(folder, all_files)
    layout = declared_layout(folder, _readable(all_files), data_files) or sharded_layout(data_files)
    if layout is None:
        return Layout(data_files, {})

    # A card that lists its files without a split calls them all `train`, even `test.jsonl`.
    words = set().union(*find_splits(layout.files, folder).values())
    if len(layout.splits) == 1 and words & held_out_words() and words - held_out_words():
        return layout._replace(splits={})
    return layout


def _own_split(layout: Layout, folder: Path, all_files: list[Path], stage: str) -> list[Path]:
    """Return the files of a stage's split, as the folder declares it or as their names say. There may be none."""
    if files := _declared_split(layout, folder, stage):
        return files
    by_name = files_of_stage(find_splits(layout.files, folder), stage)
    if by_name and not (len(layout.splits) > 1 and any(map(names_a_split, layout.splits))):
        return by_name

    # A card may list only some of the splits whose files lie side by side.
    parents = {path.parent for path in layout.files}
    unlisted = sorted({path for path in _readable(all_files) if path.parent in parents} - {*layout.files})
    return files_of_stage(find_splits(unlisted, folder, only_plain=True), stage) if layout.splits else []


def _declared_split(layout: Layout, folder: Path, stage: str) -> list[Path]:
    """Return the files of the declared split that is named after a stage, if any.

    A split called `train` comes before one called `train_sft`. Several of the latter kind are often the same prompts
    for different objectives, so they are refused for training. Held-out ones are scored together.
    """
    for word in split_names(stage):
        if word in layout.splits:
            return layout.splits[word]
    matches = [files for name, files in layout.splits.items() if names_a_split(name, stage)]
    if len(matches) > 1 and is_trained(stage):
        raise _several_splits_error(layout, folder, stage)
    return sorted({path for files in matches for path in files})


def _files_of_other_stages(layout: Layout, folder: Path, stage: str) -> set[Path]:
    """Return the files that are plainly of another stage's split, so that leaving them out needs no warning."""
    by_name = {
        path for path, words in find_splits(layout.files, folder).items() if words.isdisjoint(split_names(stage))
    }
    return by_name.union(*(files for name, files in layout.splits.items() if not names_a_split(name, stage)))


def _in_place_of_a_split(layout: Layout, folder: Path, stage: str) -> list[Path]:
    """Return what a stage reads from a folder that has no split for it, or refuse a folder that is plainly divided.

    That is every file, unless loose words such as `eval` hold some out. Training then reads the others, and any other
    stage reads those.
    """
    if len(layout.splits) > 1 and any(map(names_a_split, layout.splits)):
        raise _several_splits_error(layout, folder, stage)
    splits = find_splits(layout.files, folder)
    if not splits:
        _warn_of_held_out_names(layout.files, folder, stage)
        return layout.files

    held_out = {path for path, words in splits.items() if words & held_out_words()}
    files = sorted({*layout.files} - held_out if is_trained(stage) else held_out)
    if not files or find_splits(layout.files, folder, only_plain=True):
        raise UsageError(
            f"{option_of(stage)}: {folder} is divided into splits, as {min(splits).relative_to(folder)} shows, "
            f"and has no {split_names(stage)[0]} file. Name the files."
        )
    return files


def _warn_of_joined_splits(names: list[str], layout: Layout, stage: str) -> None:
    """Warn that several splits are read as one set, and say how to read one."""
    log.warning(f"{option_of(stage)} joins the splits {_join_names(names)}. To read one, give {layout.how_to_choose}.")


def _several_splits_error(layout: Layout, folder: Path, stage: str) -> UsageError:
    """Return the error for a folder whose declared splits don't show which one a stage should read."""
    return UsageError(
        f"{option_of(stage)}: {folder} has the splits {', '.join(layout.splits)}. Choose one: {layout.how_to_choose}."
    )


def _warn_of_held_out_names(files: list[Path], folder: Path, stage: str) -> None:
    """Warn if tables are to be trained on that `datasets` would take for a validation or test split."""
    if not is_trained(stage):
        return
    names = [str(path.relative_to(folder)) for path in files if not is_prose(path)]
    if suspects := [name for name in names if words_of(name) & held_out_words()]:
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
    if any(not is_prose(path) for path in top_level):
        return top_level  # tables at the top are the data, and Markdown and subfolders around them are not
    # Text files at the top show that the data is prose. Tables below them are more likely a run's output.
    return [path for path in readable if is_prose(path)]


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
