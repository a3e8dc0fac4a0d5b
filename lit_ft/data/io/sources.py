"""What `data.train` and its siblings name: files, folders, Hub data sets and Python objects."""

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
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from lit_ft._compat.datasets import fingerprint
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import write_text
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import to_example
from lit_ft.data.encoding.messages import is_dialogue
from lit_ft.data.encoding.values import Cells
from lit_ft.data.io.arrow import without_nulls
from lit_ft.data.io.folders import files_in, option_of, split_names, stem, without_other_splits
from lit_ft.data.io.pictures import encoded
from lit_ft.data.io.readers import Row, file_kind, measured, read_file

_HUB = re.compile(
    r"(?P<name>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^:]+))?(?::(?:(?P<config>[^:\[]+):)?(?P<split>.+))?"
)


@dataclass
class Source:
    """The rows of one named set: in files, or in a list or a `datasets.Dataset`."""

    name: str
    files: list[Path] = field(default_factory=list)
    objects: Any = ()
    whole_files: bool = False
    """Whether a text file is one document, rather than one for each line."""

    def sample(self, columns: Mapping[str, str], rows: int) -> "Source":
        return Source(self.name, objects=list(itertools.islice(self.rows(columns), rows)))

    def has_only_prompts(self, columns: Mapping[str, str]) -> bool:
        """Whether its first row is a prompt, or a dialogue without a reply."""
        with suppress(RowError):
            cells = next((row.cells for row in self.rows(columns)), None)
            cells = {"messages": cells} if is_dialogue(cells) else cells
            example = to_example(Cells(cells, columns)) if isinstance(cells, Mapping) else None
            roles = [message["role"] for message in example.messages] if example and not example.answers else []
            return bool(roles) and "assistant" not in roles
        return False

    def reordered(self, seed: list[int]) -> "Source":
        """With its files, or a streamed data set's shards, in a seeded order."""
        random, objects = np.random.default_rng(seed), self.objects
        objects = objects.shuffle(int(random.integers(2**31)), buffer_size=1) if _is_iterable(objects) else objects
        return replace(self, files=[self.files[at] for at in random.permutation(len(self.files))], objects=objects)

    def rows(self, columns: Mapping[str, str]) -> Iterator[Row]:
        for path in self.files:
            yield from read_file(path, columns, self.whole_files)
        from_arrow = _is_dataset(self.objects)
        for number, cells in enumerate(_undecoded(self.objects) if from_arrow else self.objects, 1):
            cells = without_nulls(cells) if from_arrow or _is_iterable(self.objects) else cells
            yield cells if isinstance(cells, Row) else measured(self.name, number, cells)

    def estimate_rows(self) -> int | None:
        """For a progress bar, where it is cheap to tell."""
        if self.whole_files or any(path.suffix.lower() not in (".jsonl", ".ndjson", ".txt") for path in self.files):
            return None
        lines = 0
        for path in self.files:
            with path.open("rb") as stream:
                lines += sum(block.count(b"\n") for block in iter(partial(stream.read, 2**20), b""))
        return lines + len(self.objects)

    def fingerprint(self, cache: Path | None = None) -> str:
        """Changes whenever the rows do."""
        digest = hashlib.sha256()
        for path in self.files:
            digest.update(path.name.encode() + _hash_of(path, cache))
        if own := fingerprint(self.objects):
            digest.update(own.encode())
        else:
            for number, cells in enumerate(self.objects, 1):
                digest.update(ascii(_by_content(measured(self.name, number, cells).cells)).encode())
        return digest.hexdigest()


def _hash_of(path: Path, cache: Path | None) -> bytes:
    """One process hashes a large file, and notes that for the other ranks and later runs."""
    found = path.stat()
    if cache is None or found.st_size < 2**26:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    stamp = str([path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns])
    note = cache / f"{hashlib.sha256(stamp.encode()).hexdigest()[:32]}.sha256"
    with FileLock(f"{note}.lock"):
        if not note.exists():
            write_text(note, _hash_of(path, None).hex())
        return bytes.fromhex(note.read_text())


def _undecoded(dataset: Any) -> Any:
    """A data set that gives its images as the bytes or paths that it holds."""
    import datasets

    raw = datasets.Image(decode=False)
    for name, feature in dataset.features.items():
        if isinstance(feature, datasets.Image) or isinstance(getattr(feature, "feature", None), datasets.Image):
            dataset = dataset.cast_column(name, raw if isinstance(feature, datasets.Image) else datasets.List(raw))
    return dataset


def _by_content(value: Any) -> Any:
    """An image prints as its address, which says nothing about its pixels."""
    if isinstance(value, Image.Image):
        with suppress(RowError):  # encoding its row will name it
            return hashlib.sha256(encoded(value)).hexdigest()
    if isinstance(value, Mapping):
        return {key: _by_content(item) for key, item in value.items()}
    return [_by_content(item) for item in value] if isinstance(value, list | tuple) else value


def find_sources(given: Any, stage: str, streams: bool = False) -> list[Source]:
    """The sets that the option for `stage` names, each under a name of its own."""
    if given is None:
        return []
    if isinstance(given, Mapping) and not _is_splits(given):
        sources = [_source(one, stage, streams) for one in given.values()]
        for source, name in zip(sources, given, strict=True):
            source.name = str(name)
        return sources
    several = isinstance(given, list | tuple) and given and not (isinstance(given[0], Mapping) or is_dialogue(given[0]))
    sources = [_source(one, stage, streams) for one in (given if several else [given])]
    uses = Counter(source.name for source in sources)
    for source in sources:
        if uses[source.name] > 1 and source.files:
            source.name = f"{source.files[0].resolve().parent.name}_{source.name}"
    name, most = Counter(source.name for source in sources).most_common(1)[0]
    if most > 1:
        raise UsageError(f"{option_of(stage)} has two sets called {name!r}. Name them: {{first: ..., second: ...}}.")
    return sources


def _source(given: Any, stage: str, streams: bool = False) -> Source:
    if _is_splits(given):
        given = _own_split(given, stage, "the DatasetDict", "given['SPLIT']")
    if isinstance(given, list | tuple) and given and all(isinstance(one, str | os.PathLike) for one in given):
        return Source(stage, [path for one in given for path in _files(one, stage)])  # several files under one name
    if _is_iterable(given) and not streams:
        raise UsageError(f"{option_of(stage)} is an IterableDataset, which only data.train with data.streaming takes.")
    if isinstance(given, list | tuple) or _is_dataset(given) or _is_iterable(given):
        return Source(stage, objects=given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"{option_of(stage)} can't read a {type(given).__name__}. "
            "Give a file, a folder, a Hub data set, a list of rows or a datasets.Dataset."
        )
    path = Path(given).expanduser()
    if path.is_dir():
        files = files_in(path, stage)
        return Source(path.resolve().name, files)
    if path.exists():
        return Source(stem(path), [path])
    if glob.has_magic(str(path)) and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return Source(stage, without_other_splits([Path(one) for one in matches if Path(one).is_file()], stage))
    in_a_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    spec = _HUB.fullmatch(str(given))
    if spec is None or file_kind(Path(spec["name"])) or in_a_local_folder:
        raise UsageError(f"{option_of(stage)}: {given} does not exist (the working folder is {Path.cwd()}).")
    return _from_hub(spec, stage, streams)


def _files(given: str | os.PathLike[str], stage: str) -> list[Path]:
    if not (files := _source(given, stage).files):
        raise UsageError(f"{option_of(stage)}: only files can be joined into one set. Give {given} a name of its own.")
    return files


def _from_hub(spec: re.Match[str], stage: str, streams: bool) -> Source:
    """`name[@revision][[:config]:split]`, where the split may be a slice."""
    import datasets

    try:
        options = {"split": spec["split"], "revision": spec["revision"]} | ({"streaming": True} if streams else {})
        loaded = datasets.load_dataset(spec["name"], spec["config"], **options)
    except Exception as error:  # the Hub client, fsspec and datasets each have their own
        raise UsageError(
            f"{option_of(stage)}: {spec[0]} is not a file or folder, "
            f"and did not load as a Hub data set: {first_line(error)}."
        ) from None
    rows = loaded if spec["split"] else _own_split(loaded, stage, spec[0], f"{spec[0]}:SPLIT")
    return Source(spec["name"].rpartition("/")[2], objects=rows)


def _own_split(splits: Mapping[str, Any], stage: str, what: str, how_to_choose: str) -> Any:
    split = next((split for split in split_names(stage) if split in splits), None)
    if split is None:
        raise UsageError(f"{option_of(stage)}: {what} has the splits {', '.join(splits)}. Choose one: {how_to_choose}.")
    return splits[split]


def _is_splits(value: object) -> bool:
    return type(value).__name__ in ("DatasetDict", "IterableDatasetDict")


def _is_iterable(value: object) -> bool:
    return type(value).__name__ == "IterableDataset"


def _is_dataset(value: object) -> bool:
    return fingerprint(value) is not None  # spares the import of `datasets` for those who read files
