"""Turn what `data.train` and the other data options name into sources of rows: files, Hub data sets, Python objects.

A set is one named data set. A stage is what it is for, such as `train` or `val`, and chooses among its splits.
"""

import glob
import hashlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pyarrow as pa
from filelock import FileLock
from PIL import Image

from lit_ft._compat.datasets import fingerprint
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import write_text
from lit_ft.common.remote import local_path
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.encoding.values import Cells
from lit_ft.data.io.arrow import json_fields, plain_value
from lit_ft.data.io.features import ClassNames, class_names, class_names_of_file, with_classes
from lit_ft.data.io.folders import files_in, option_of, without_other_splits
from lit_ft.data.io.hub import ExactRows, HubDataset
from lit_ft.data.io.images import image_to_bytes
from lit_ft.data.io.readers import Row, file_kind, make_row, read_file
from lit_ft.data.io.split_words import split_names, stem
from lit_ft.data.io.text import BLOCK_SIZE

if TYPE_CHECKING:
    from datasets import Dataset

_CONFIG_AND_SPLIT = r":(?:(?P<config>[^:\[]+):)?(?P<split>.+)"
_HUB_DATASET = re.compile(rf"(?P<name>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?(?:{_CONFIG_AND_SPLIT})?")
"""`name[@revision][[:config]:split]`, where the split may be a slice such as `train[:20%]`."""
_SPLIT_OF_FOLDER = re.compile(rf"(?P<name>(?:[A-Za-z]:[\\/])?[^:]+){_CONFIG_AND_SPLIT}")
"""`folder[:config]:split`, for a clone of a Hub data set."""
_ROW_PER_LINE_SUFFIXES = (".jsonl", ".ndjson", ".txt")
_MIN_BYTES_TO_CACHE_HASH = 2**26


@dataclass
class Source:
    """The rows of one named set, which are in files or in a Python object."""

    name: str
    files: list[Path] = field(default_factory=list)
    objects: Any = ()
    """Rows that are not in files: a list, a `datasets.Dataset` or a `datasets.IterableDataset`."""
    whole_files: bool = False
    """Whether a text file is one document, rather than one for each line."""
    exact_rows: ExactRows | None = None
    """What gives the cells of `objects`, if that is a Hub data set whose own rows have guessed types."""

    def rows(self, columns: Mapping[str, str]) -> Iterator[Row]:
        """Yield every row. `columns` is the user's `data.columns`, whose names help to recognise a table's header."""
        for path in self.files:
            classes = class_names_of_file(path)
            for row in read_file(path, columns, self.whole_files):
                yield with_classes(row, classes)

        if _is_dataset(self.objects) or _is_iterable_dataset(self.objects):
            yield from self._rows_of_dataset()
            return
        for number, cells in enumerate(self.objects, 1):
            # The objects of a source that `head` made are rows already.
            yield cells if isinstance(cells, Row) else make_row(self.name, number, cells)

    def _rows_of_dataset(self) -> Iterator[Row]:
        """Yield the rows of `objects`, which is a `datasets.Dataset` or a `datasets.IterableDataset`."""
        features = self.objects.features
        if self.exact_rows is not None:
            all_cells = self.exact_rows(self.objects)
        else:
            in_json = json_fields(pa.struct(features.arrow_schema)) if features else False
            dataset = _with_undecoded_images(self.objects) if _is_dataset(self.objects) else self.objects
            all_cells = (plain_value(cells, in_json, is_decoded=True) for cells in dataset)

        classes = class_names(features)
        for number, cells in enumerate(all_cells, 1):
            yield with_classes(make_row(self.name, number, cells), classes)

    def class_names(self) -> ClassNames:
        """Return what the numbers stand for in each column of class labels."""
        if self.files:
            return class_names_of_file(self.files[0])
        return class_names(getattr(self.objects, "features", None))

    def head(self, columns: Mapping[str, str], num_rows: int) -> "Source":
        """Return a source that holds this source's first `num_rows` rows in memory.

        Streaming data is never encoded whole, so these rows are checked in its place before training.
        """
        return Source(self.name, objects=list(itertools.islice(self.rows(columns), num_rows)))

    def has_only_prompts(self, columns: Mapping[str, str]) -> bool:
        """Return whether the set has nothing to train on, judged by its first row: a prompt or an unanswered chat.

        If a callback's reference data is such a set, the model answers the prompts before it is trained.
        """
        try:
            cells = next((row.cells for row in self.rows(columns)), None)
            if is_dialogue(cells):
                cells = {"messages": cells}
            example = to_example(Cells(cells, columns)) if isinstance(cells, Mapping) else None
        except RowError:
            return False
        if not example or example.answers:
            return False
        roles = [message["role"] for message in example.messages]
        return bool(roles) and "assistant" not in roles

    def with_shuffled_shards(self, seed: list[int]) -> "Source":
        """Return this source with its files, or the shards of a streaming data set, in an order drawn from `seed`."""
        rng = np.random.default_rng(seed)
        objects = self.objects
        if _is_iterable_dataset(objects):
            objects = objects.shuffle(int(rng.integers(2**31)), buffer_size=1)  # with no buffer, only shards move
        files = [self.files[index] for index in rng.permutation(len(self.files))]
        return replace(self, files=files, objects=objects)

    def estimate_rows(self) -> int | None:
        """Return about how many rows there are, for a progress bar, or None if counting lines wouldn't tell."""
        if self.whole_files or any(path.suffix.lower() not in _ROW_PER_LINE_SUFFIXES for path in self.files):
            return None
        num_lines = 0
        for path in self.files:
            with path.open("rb") as file:
                num_lines += sum(block.count(b"\n") for block in iter(partial(file.read, BLOCK_SIZE), b""))
        return num_lines + len(self.objects)

    def fingerprint(self, cache: Path | None = None) -> str:
        """Return a hash that changes whenever the rows do. The hashes of large files are kept in the folder `cache`."""
        digest = hashlib.sha256()
        for path in self.files:
            digest.update(path.name.encode() + _hash_file(path, cache))

        if dataset_fingerprint := fingerprint(self.objects):
            digest.update(dataset_fingerprint.encode() + (b"exact" if self.exact_rows else b""))
        else:
            for number, cells in enumerate(self.objects, 1):
                row = make_row(self.name, number, cells)
                digest.update(ascii(_with_images_hashed(row.cells)).encode())
        return digest.hexdigest()


def _hash_file(path: Path, cache: Path | None) -> bytes:
    """Return the SHA-256 of a file's contents.

    One process hashes a large file, and saves the result in the folder `cache` for the other ranks and later runs.
    """
    status = path.stat()
    if cache is None or status.st_size < _MIN_BYTES_TO_CACHE_HASH:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    file_version = str([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    hash_file = cache / f"{hashlib.sha256(file_version.encode()).hexdigest()[:32]}.sha256"
    with FileLock(f"{hash_file}.lock"):
        if not hash_file.exists():
            write_text(hash_file, _hash_file(path, cache=None).hex())
        return bytes.fromhex(hash_file.read_text())


def _with_undecoded_images(dataset: "Dataset") -> "Dataset":
    """Return a view of `dataset` that gives its images as the bytes or paths that it stores, not as PIL images."""
    import datasets

    undecoded = datasets.Image(decode=False)
    for column, feature in dataset.features.items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(column, undecoded)
        elif isinstance(getattr(feature, "feature", None), datasets.Image):  # a list of images
            dataset = dataset.cast_column(column, datasets.List(undecoded))
    return dataset


def _with_images_hashed(value: object) -> object:
    """Return a copy of `value` in which each PIL image, at any depth, is replaced by a hash of its pixels.

    An image prints as its address in memory, which says nothing about its contents.
    """
    if isinstance(value, Image.Image):
        with suppress(RowError):  # a broken image is reported when its row is encoded
            return hashlib.sha256(image_to_bytes(value)).hexdigest()
    if isinstance(value, Mapping):
        return {key: _with_images_hashed(cell) for key, cell in value.items()}
    if isinstance(value, list | tuple):
        return [_with_images_hashed(element) for element in value]
    return value


def find_sources(option_value: object, stage: str, streaming: bool = False, cache: Path | None = None) -> list[Source]:
    """Return a source for each set that a data option names, each under a distinct name.

    Args:
        option_value: One set, a list of sets, or a map from name to set. A set is a file, a folder, a glob, the URL of
            one of those, a Hub data set, a list of rows or a `datasets` object.
        stage: What the sets are for, such as `train` or `val`. It chooses among a folder's or data set's splits.
        streaming: Whether the rows will be read as training goes, which an `IterableDataset` needs.
        cache: Where the files at a URL are copied to, if not to the default cache.
    """
    if option_value is None:
        return []
    if isinstance(option_value, Mapping) and not _is_dataset_dict(option_value):
        return [
            replace(_to_source(data, stage, streaming, cache), name=str(name)) for name, data in option_value.items()
        ]

    sets = option_value if _is_list_of_sets(option_value) else [option_value]
    sources = [_to_source(data, stage, streaming, cache) for data in sets]
    _make_names_distinct(sources, stage)
    return sources


def _is_list_of_sets(value: object) -> TypeGuard[list[object] | tuple[object, ...]]:
    """Return whether `value` lists several sets, as opposed to the rows or dialogues of one set."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return not (isinstance(value[0], Mapping) or is_dialogue(value[0]))


def _make_names_distinct(sources: list[Source], stage: str) -> None:
    """Put the folder's name in front of each name that sources share, and raise a `UsageError` if that isn't enough."""
    name_counts = Counter(source.name for source in sources)
    for source in sources:
        if name_counts[source.name] > 1 and source.files:
            source.name = f"{source.files[0].resolve().parent.name}_{source.name}"

    [(name, num_uses)] = Counter(source.name for source in sources).most_common(1)
    if num_uses > 1:
        raise UsageError(f"{option_of(stage)} has two sets called {name!r}. Name them: {{first: ..., second: ...}}.")


def _to_source(data: object, stage: str, streaming: bool, cache: Path | None) -> Source:
    """Return the source for one set, in any of the forms that a user may give it."""
    if isinstance(data, Source):
        return data
    if _is_dataset_dict(data):
        data = data[_choose_split(data, stage, "the DatasetDict", "given['SPLIT']")]
    if isinstance(data, list | tuple) and data and all(isinstance(element, str | os.PathLike) for element in data):
        files = [path for location in data for path in _files_at(location, stage, cache)]  # joined under one name
        return Source(stage, files)
    if _is_iterable_dataset(data) and not streaming:
        raise UsageError(f"{option_of(stage)} is an IterableDataset, which only data.train with data.streaming takes.")
    if isinstance(data, list | tuple) or _is_dataset(data) or _is_iterable_dataset(data):
        return Source(stage, objects=data)
    if not isinstance(data, str | os.PathLike):
        raise UsageError(
            f"{option_of(stage)} can't read a {type(data).__name__}. "
            "Give a file, a folder, a Hub data set, a list of rows or a datasets.Dataset."
        )
    return _source_at(data, stage, streaming, cache)


def _source_at(location: str | os.PathLike[str], stage: str, streaming: bool, cache: Path | None) -> Source:
    """Return the source that `location` names: a folder, a file or a glob, here or at a URL, or a Hub data set."""
    path = local_path(location, option_of(stage), cache)
    if path.is_dir():
        return Source(path.resolve().name, files_in(path, stage))
    if path.exists():
        return Source(stem(path), [path])
    if (folder_spec := _SPLIT_OF_FOLDER.fullmatch(str(path))) and Path(folder_spec["name"]).is_dir():
        return _load_from_hub(folder_spec, stage, streaming)
    if glob.has_magic(str(path)) and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        files = [Path(match) for match in matches if Path(match).is_file()]
        return Source(stage, without_other_splits(files, stage))

    # What has a data file's suffix, or lies in a folder that exists, is a mistyped path and not a name on the Hub.
    is_in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    hub_spec = _HUB_DATASET.fullmatch(str(location))
    if hub_spec is None or file_kind(Path(hub_spec["name"])) or is_in_local_folder or "://" in str(location):
        raise UsageError(f"{option_of(stage)}: {location} does not exist (the working folder is {Path.cwd()}).")
    return _load_from_hub(hub_spec, stage, streaming)


def _files_at(location: str | os.PathLike[str], stage: str, cache: Path | None) -> list[Path]:
    """Return the data files that a file, folder or glob stands for, and refuse a location that gives no files."""
    files = _source_at(location, stage, streaming=False, cache=cache).files
    if not files:
        raise UsageError(
            f"{option_of(stage)}: only files can be joined into one set. Give {location} a name of its own."
        )
    return files


def _load_from_hub(hub_spec: re.Match[str], stage: str, streaming: bool) -> Source:
    """Load the data set that a match of `_HUB_DATASET` names. Without a split in the match, `stage` chooses one."""
    typed_name = hub_spec[0]
    hub_dataset = HubDataset(hub_spec["name"], hub_spec["config"], hub_spec.groupdict().get("revision"), streaming)
    split = hub_spec["split"]
    try:
        dataset = hub_dataset.load(split)
        if split is None:
            split = _choose_split(dataset, stage, typed_name, f"{typed_name}:SPLIT")
            dataset = dataset[split]
        dataset, exact_rows = hub_dataset.undo_guesses(dataset, split)
    except UsageError:
        raise
    except Exception as error:  # the Hub client, fsspec and datasets each have their own errors
        raise UsageError(
            f"{option_of(stage)}: {typed_name} is not a file or folder, "
            f"and did not load as a Hub data set: {first_line(error)}."
        ) from None
    return Source(hub_spec["name"].rpartition("/")[2], objects=dataset, exact_rows=exact_rows)


def _choose_split(splits: Mapping[str, object], stage: str, description: str, how_to_choose: str) -> str:
    """Return the name of the split that `stage` reads, or raise a `UsageError` if there is none.

    The error calls the data set `description`, and shows `how_to_choose` as the way to name a split.
    """
    for name in split_names(stage):
        if name in splits:
            return name
    raise UsageError(
        f"{option_of(stage)}: {description} has the splits {', '.join(splits)}. Choose one: {how_to_choose}."
    )


# These three avoid `isinstance`, so that those who only read files are spared the slow import of `datasets`.
def _is_dataset_dict(value: object) -> TypeGuard[Mapping[str, object]]:
    """Return whether `value` is one of the maps from split name to data set that `datasets` has."""
    return type(value).__name__ in ("DatasetDict", "IterableDatasetDict")


def _is_iterable_dataset(value: object) -> bool:
    """Return whether `value` is a `datasets.IterableDataset`."""
    return type(value).__name__ == "IterableDataset"


def _is_dataset(value: object) -> bool:
    """Return whether `value` is a `datasets.Dataset`, which is the only kind of set that has its own fingerprint."""
    return fingerprint(value) is not None
