"""Read the splits that a folder declares in one of the layouts of `datasets`, with that library's own code.

A clone from the Hub lists its configs and their splits in its card, or names its shards after their split.
`DatasetDict.save_to_disk` has a subfolder for each split. `datasets` is slow to import, so that waits until it is used.
"""

import glob
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import yaml

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error, first_line


class Layout(NamedTuple):
    """The files that make up a folder's data set."""

    files: list[Path]
    splits: dict[str, list[Path]]
    """The files by the name of their split. It is empty if the folder declares no splits."""
    how_to_choose: str = ""
    """What a user writes to name one split."""


@cache
def split_keywords() -> dict[str, list[str]]:
    """Return the words by which `datasets` knows a file to be of the split `train`, `validation` or `test`."""
    from datasets.data_files import SPLIT_KEYWORDS

    return {str(split): words for split, words in SPLIT_KEYWORDS.items()}


def declared_layout(folder: Path, files: list[Path], main_files: list[Path]) -> Layout | None:
    """Return the layout that a folder declares for its readable `files`, or None if it declares none.

    `main_files` are those that would be its data if it declared nothing.
    """
    if config := _config_of_card(folder, files, main_files):
        return config
    if splits := _saved_splits(folder, files):
        return Layout(_joined(splits), splits, f"{folder}/SPLIT")
    return None


def sharded_layout(files: list[Path]) -> Layout | None:
    """Return the splits of the files that are named as the Hub's shards are: `data/SPLIT-00000-of-00004.parquet`."""
    from datasets.data_files import SPLIT_PATTERN_SHARDED

    splits: dict[str, list[Path]] = {}
    for path in files:
        name = path.name.partition("-")[0]
        if re.fullmatch(r"[\w.]+", name) and path.absolute().match(SPLIT_PATTERN_SHARDED.format(split=name)):
            splits.setdefault(name, []).append(path)
    if len(splits) < 2:
        return None
    return Layout(_joined(splits), splits, f"'{_joined(splits)[0].parent}/SPLIT-*'")


def _saved_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Return the files of each split of a saved `DatasetDict`, or nothing if the folder is not one."""
    index = folder / "dataset_dict.json"
    if not index.is_file():
        return {}
    with as_usage_error(f"{index} can't be read"):
        names = json.loads(index.read_text(encoding="utf-8"))["splits"]
    splits = {name: [path for path in files if path.parent == folder / name] for name in names}
    return {name: split_files for name, split_files in splits.items() if split_files}


def _config_of_card(folder: Path, files: list[Path], main_files: list[Path]) -> Layout | None:
    """Return the layout of the default config in the folder's card, and refuse to join several configs.

    A partial clone lacks the files of some configs, and those don't count. If no config is the default, the only
    one that has any of `main_files` is.
    """
    card = folder / "README.md"
    if not card.is_file() or b"configs:" not in card.read_bytes():
        return None

    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(card.read_text(encoding="utf-8-sig")).data)
        default_name = configs.get_default_config_name()
        layouts = {name: _layout_of_config(folder, name, config, files) for name, config in configs.items()}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        log.warning(f"The configs in {card} can't be read ({first_line(error)}), so the files' names alone count.")
        return None

    layouts = {name: layout for name, layout in layouts.items() if layout.files}
    if len(layouts) < 2:
        return next(iter(layouts.values()), None)
    with_main_files = [name for name, layout in layouts.items() if not set(main_files).isdisjoint(layout.files)]
    if default_name not in layouts and len(with_main_files) == 1:
        [default_name] = with_main_files
    if default_name not in layouts:
        names = ", ".join(map(str, layouts))
        raise UsageError(f"{folder} has the configs {names}. Choose one: {folder}:CONFIG:SPLIT.")
    log.info(f"{folder} has {len(layouts)} configs. Only {default_name} is read.")
    return layouts[default_name]


def _layout_of_config(folder: Path, name: str, config: dict[str, object], files: list[Path]) -> Layout:
    """Return which of a folder's files one config of its card takes. A card can't reach outside its folder."""
    from datasets.data_files import resolve_pattern, sanitize_patterns

    base = folder.resolve() / str(config.get("data_dir") or "")
    by_absolute_path = {folder.resolve() / path.relative_to(folder): path for path in files}
    if not config.get("data_files"):
        return Layout([path for absolute, path in by_absolute_path.items() if absolute.is_relative_to(base)], {})

    splits = {}
    for split, patterns in sanitize_patterns(config["data_files"]).items():
        matches: set[Path] = set()
        for pattern in patterns:
            if "://" not in pattern and "::" not in pattern:
                with suppress(FileNotFoundError):
                    matches.update(map(Path, resolve_pattern(pattern, glob.escape(base.as_posix()))))
        if split_files := [path for absolute, path in by_absolute_path.items() if absolute in matches]:
            splits[split] = split_files
    return Layout(_joined(splits), splits, f"{folder}:{name}:SPLIT")


def _joined(splits: dict[str, list[Path]]) -> list[Path]:
    """Return the files of all splits, sorted."""
    return sorted({path for files in splits.values() for path in files})
