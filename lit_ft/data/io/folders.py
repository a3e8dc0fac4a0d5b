"""Which files of a folder are a stage's data. Every other file is named."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError
from lit_ft.data.io.readers import file_kind
from lit_ft.data.io.text import uncompressed

_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test",),
    "predict": ("predict", "test"),
}
_SPLIT_WORDS = {word for words in _SPLIT_NAMES.values() for word in words}
_ABOUT_THE_DATA = ("README", "LICENSE")
_OF_DATASETS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def option_of(stage: str) -> str:
    """The option that names a stage's sets. A callback's data goes by its full name, as in `EWC.reference`."""
    return stage if "." in stage else f"data.{stage}"


def split_names(stage: str) -> tuple[str, ...]:
    return _SPLIT_NAMES.get(stage, _SPLIT_NAMES["train"])


def stem(path: Path) -> str:
    return uncompressed(path).stem


def files_in(folder: Path, stage: str) -> list[Path]:
    """A folder's data files. If it is divided into splits, only this stage's, so that no test row is trained."""
    everything = _walk(folder)
    files = _data_files(folder, everything)
    if not files:
        kinds = "JSONL, JSON, CSV, Excel, Parquet, Arrow, text or Markdown"
        raise UsageError(f"{option_of(stage)}: {folder} holds no {kinds} file.")
    splits = _splits(files, folder)
    own = _of_stage(splits, stage) if splits else files
    if not own:
        lack = f"{folder} is divided into splits, as {min(splits).name} shows, and has no {split_names(stage)[0]} file"
        raise UsageError(f"{option_of(stage)}: {lack}. Name the files.")
    if others := sorted({*everything} - {*own, *splits}):
        log.warning(f"Of {folder}, these are not read: {_listed(path.relative_to(folder) for path in others)}.")
    return own


def split_files(folder: Path, stage: str) -> list[Path]:
    """The files whose names have this stage's word."""
    return _of_stage(_splits(_data_files(folder, _walk(folder)), folder), stage)


def without_other_splits(files: list[Path], stage: str) -> list[Path]:
    """For a glob that caught this stage's files and those of another."""
    splits = _splits(files, Path(os.path.commonpath([path.parent for path in files]))) if files else {}
    own = set(_of_stage(splits, stage))
    if others := {path for path in splits if own and path not in own}:
        log.warning(f"{option_of(stage)} leaves out the files of other splits: {_listed(sorted(others), 99)}.")
    return [path for path in files if path not in others]


def _walk(folder: Path) -> list[Path]:
    """Without hidden files, and without what `datasets` keeps beside the rows."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        is_saved = "state.json" in names and "dataset_info.json" in names
        names = [n for n in names if not n.startswith((".", "~$")) and n not in _OF_DATASETS]
        found += [Path(parent, name) for name in names if not is_saved or name.startswith("data-")]
    return sorted(found)


def _data_files(folder: Path, everything: list[Path]) -> list[Path]:
    """Tables at the top are the data, and what lies around them is not. Otherwise all that can be read is."""
    files = [path for path in everything if file_kind(path) and stem(path).upper() not in _ABOUT_THE_DATA]
    top = [path for path in files if path.parent == folder and file_kind(path) != "document"]
    if any(not _is_prose(path) for path in top):
        return top
    # Documents at the top are the data, and tables below them are more likely a run's output.
    return [path for path in files if _is_prose(path)] if top else files


def _is_prose(path: Path) -> bool:
    return file_kind(path) in ("text", "document")


def _splits(files: list[Path], folder: Path) -> dict[Path, set[str]]:
    """For each file that belongs to a split, the words that say so."""
    words = {path: set(re.split(r"[\W_\d]+", stem(path).lower())) - {"", "of"} for path in files}
    siblings = {(frozenset(own - _SPLIT_WORDS), frozenset(own & _SPLIT_WORDS)) for own in words.values()}
    kinds = Counter(rest for rest, split in siblings if split)
    found = {}
    for path, own in words.items():
        # A document's title may have such a word by chance, unless another differs from it in just that word.
        is_title = _is_prose(path) and own - _SPLIT_WORDS and kinds[frozenset(own - _SPLIT_WORDS)] < 2
        folders = {part.lower() for part in path.parent.relative_to(folder).parts}
        if split := folders & _SPLIT_WORDS or (set() if is_title else own & _SPLIT_WORDS):
            found[path] = split
    return found


def _of_stage(splits: dict[Path, set[str]], stage: str) -> list[Path]:
    return next(filter(None, ([path for path in splits if name in splits[path]] for name in split_names(stage))), [])


def _listed(paths: Iterable[Path], depth: int = 1) -> str:
    tops = Counter(str(path) if len(path.parts) <= depth else f"{path.parts[0]}/" for path in paths)
    names = [f"{name} ({count(files, 'file')})" if name.endswith("/") else name for name, files in tops.items()]
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")
