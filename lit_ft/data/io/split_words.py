"""Tell which split a file belongs to by the words in its path, such as `train` or `dev`.

A *plain* word, such as `test`, always names a split. The *loose* ones that `datasets` knows too, such as `evaluation`
or `test_data/`, may also name a topic.
"""

import os
import re
from collections import Counter
from pathlib import Path

from lit_ft.data.io.layouts import split_keywords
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
PLAIN_WORDS = {word for words in _SPLIT_NAMES.values() for word in words}


def split_names(stage: str) -> tuple[str, ...]:
    """Return the names that a stage's split may have, the preferred one first. An unlisted stage reads `train`."""
    if stage not in _SPLIT_NAMES:
        stage = "train"
    return tuple(dict.fromkeys([*_SPLIT_NAMES[stage], *split_keywords()[_SPLIT_OF_STAGE[stage]]]))


def is_trained(stage: str) -> bool:
    """Return whether a stage reads the training split, and not one that is held out."""
    return stage == "train" or stage not in _SPLIT_NAMES


def held_out_words() -> set[str]:
    """Return the words that name a validation or test split."""
    return {*split_names("val"), *split_names("test")}


def names_a_split(name: str, stage: str | None = None) -> bool:
    """Return whether a name, such as `train_sft`, has a word for a stage's split, or without a stage for any split."""
    split_words = split_names(stage) if stage else {*split_names("train"), *held_out_words()}
    return not words_of(name).isdisjoint(split_words)


def stem(path: Path) -> str:
    """Return a file's name without the suffixes of its format and compression: `train` for `train.jsonl.gz`."""
    return uncompressed(path).stem


def is_prose(path: Path) -> bool:
    """Return whether a file is plain text or Markdown, rather than a table of rows."""
    return file_kind(path) in ("text", "document")


def find_splits(files: list[Path], folder: Path, only_plain: bool = False) -> FileSplits:
    """Return the split words of each file that has any, in its subfolders below `folder` or else in its name.

    A plain word comes first. Loose ones count only where they divide the files, and never with `only_plain`.
    """
    keywords = {word for words in split_keywords().values() for word in words}
    common_folder = Path(os.path.commonpath([path.parent for path in files])) if files else folder
    in_subfolders = {path: keywords & words_of(str(path.parent.relative_to(common_folder))) for path in files}
    in_names = _split_words_in_names(files, keywords | PLAIN_WORDS, doubtful=set(filter(in_subfolders.get, files)))

    plain_splits = {}
    loose_splits = {}
    for path in files:
        subfolders = {name.lower() for name in path.parent.relative_to(folder).parts}
        if words := PLAIN_WORDS & subfolders or PLAIN_WORDS & in_names[path]:
            plain_splits[path] = words
        elif words := in_subfolders[path] or in_names[path]:
            loose_splits[path] = words

    if only_plain:
        return plain_splits
    splits = plain_splits | loose_splits
    if len(splits) < len(files) and all(map(is_prose, loose_splits)):
        return plain_splits  # a manual may have chapters on training and on evaluation among others
    if plain_splits or _divides(loose_splits, files):
        return {path: splits[path] for path in files if path in splits}
    return {}


def _divides(splits: FileSplits, files: list[Path]) -> bool:
    """Return whether some files are held out: by the words of two splits, or by a bare name such as `eval`."""
    named_words = set().union(*splits.values())
    if sum(not named_words.isdisjoint(words) for words in split_keywords().values()) > 1:
        return True
    if named_words.isdisjoint(held_out_words()):
        return False
    has_bare_name = any(words in (words_of(stem(path)), words_of(path.parent.name)) for path, words in splits.items())
    return has_bare_name and len(splits) < len(files)


def _split_words_in_names(files: list[Path], split_words: set[str], doubtful: set[Path]) -> FileSplits:
    """Return the split words in the name of each file, which may be none.

    The title of a prose file, such as `blood test.txt`, may have a split word by chance, and so may a `doubtful` one.
    There the word counts only if it is the whole name, or if another file's name differs in just that word.
    """
    name_words = {path: words_of(stem(path)) for path in files}
    distinct_names = set(name_words.values())
    splits_per_title = Counter(words - split_words for words in distinct_names if words & split_words)

    splits = {}
    for path, words in name_words.items():
        title = words - split_words
        is_by_chance = (is_prose(path) or path in doubtful) and bool(title) and splits_per_title[title] < 2
        splits[path] = set() if is_by_chance else split_words & words
    return splits


def words_of(name: str) -> frozenset[str]:
    """Return the lower-case words of a name, without a shard's numbering such as `00000-of-00004`."""
    return frozenset(re.split(r"[\W_\d]+", name.lower())) - {"", "of"}


def files_of_stage(splits: FileSplits, stage: str) -> list[Path]:
    """Return the files of a stage's split, trying its names in order: `validation` before `val`, for example."""
    for split_name in split_names(stage):
        if files := [path for path, words in splits.items() if split_name in words]:
            return files
    return []
