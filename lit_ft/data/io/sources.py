"""What `data.train` and its siblings name: files, folders, Hub data sets and Python objects."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from lit_ft._compat.datasets import fingerprint
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.encoding.example import RowError
from lit_ft.data.io.pictures import encoded
from lit_ft.data.io.readers import Row, file_kind, read_file, within_depth, without_nulls

_SPLIT_NAMES = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test",),
    "predict": ("predict", "test"),
}


@dataclass
class Source:
    """The rows of one named set: in files, or in a list or a `datasets.Dataset`."""

    name: str
    files: list[Path] = field(default_factory=list)
    objects: Any = ()

    def rows(self, columns: Mapping[str, str]) -> Iterator[Row]:
        for path in self.files:
            yield from read_file(path, columns)
        from_arrow = _is_dataset(self.objects)
        for number, cells in enumerate(_undecoded(self.objects) if from_arrow else self.objects, 1):
            yield Row(self.name, number, without_nulls(cells) if from_arrow else within_depth(cells))

    def estimate_rows(self) -> int | None:
        """For a progress bar, where it is cheap to tell."""
        if any(path.suffix.lower() not in (".jsonl", ".ndjson", ".txt") for path in self.files):
            return None
        lines = 0
        for path in self.files:
            with path.open("rb") as stream:
                lines += sum(block.count(b"\n") for block in iter(partial(stream.read, 2**20), b""))
        return lines + len(self.objects)

    def fingerprint(self) -> str:
        """Changes whenever the rows do."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as stream:
                digest.update(path.name.encode() + hashlib.file_digest(stream, "sha256").digest())
        if own := fingerprint(self.objects):
            digest.update(own.encode())
        else:
            for cells in self.objects:
                digest.update(ascii(_by_content(within_depth(cells))).encode())
        return digest.hexdigest()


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


def option_of(stage: str) -> str:
    """The option that names a stage's sets. A callback's data goes by its full name, as in `EWC.reference`."""
    return stage if "." in stage else f"data.{stage}"


def _splits(stage: str) -> tuple[str, ...]:
    return _SPLIT_NAMES.get(stage, _SPLIT_NAMES["train"])


def find_sources(given: Any, stage: str) -> list[Source]:
    """The sets that the option for `stage` names, each under a name of its own."""
    if given is None:
        return []
    if isinstance(given, Mapping) and not _is_splits(given):
        sources = [_source(one, stage) for one in given.values()]
        for source, name in zip(sources, given, strict=True):
            source.name = str(name)
        return sources
    several = isinstance(given, list | tuple) and given and not isinstance(given[0], Mapping)
    sources = [_source(one, stage) for one in (given if several else [given])]
    uses = Counter(source.name for source in sources)
    for source in sources:
        if uses[source.name] > 1 and source.files:
            source.name = f"{source.files[0].resolve().parent.name}_{source.name}"
    name, most = Counter(source.name for source in sources).most_common(1)[0]
    if most > 1:
        raise UsageError(f"{option_of(stage)} has two sets called {name!r}. Name them: {{first: ..., second: ...}}.")
    return sources


def _source(given: Any, stage: str) -> Source:
    if _is_splits(given):
        given = _own_split(given, stage, "the DatasetDict", "given['SPLIT']")
    if isinstance(given, list | tuple) and given and all(isinstance(one, str | os.PathLike) for one in given):
        return Source(stage, [path for one in given for path in _files(one, stage)])  # several files under one name
    if isinstance(given, list | tuple) or _is_dataset(given):
        return Source(stage, objects=given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"{option_of(stage)} can't read a {type(given).__name__}. "
            "Give a file, a folder, a Hub data set, a list of rows or a datasets.Dataset."
        )
    path = Path(given).expanduser()
    if path.is_dir():
        return Source(path.resolve().name, files_in(path, stage))
    if path.exists():
        return Source(stem(path), [path])
    if glob.has_magic(str(path)) and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return Source(stage, _without_other_splits([Path(one) for one in matches if Path(one).is_file()], stage))
    in_a_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    if file_kind(path) or in_a_local_folder or path.is_absolute() or glob.has_magic(str(path)):
        raise UsageError(f"{option_of(stage)}: {given} does not exist (the working folder is {Path.cwd()}).")
    return _from_hub(str(given), stage)


def _files(given: str | os.PathLike[str], stage: str) -> list[Path]:
    if not (files := _source(given, stage).files):
        raise UsageError(f"{option_of(stage)}: only files can be joined into one set. Give {given} a name of its own.")
    return files


def stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def files_in(folder: Path, stage: str) -> list[Path]:
    """A folder's data files. If it is divided into splits, only this stage's, so that no test row is trained."""
    files = _data_files(folder)
    labelled = [path for path in files if _is_a_split(path)]
    if labelled:
        if not (own := split_files(folder, stage)):
            lack = f"{folder} is divided into splits and has no {_splits(stage)[0]} file"
            raise UsageError(f"{option_of(stage)}: {lack}. Name the files.")
        if others := [path.name for path in files if path not in labelled]:
            log.warning(f"{folder} is divided into splits, so these files are not read: {', '.join(others)}.")
        return own
    if not files:
        raise UsageError(f"{option_of(stage)}: {folder} holds no JSONL, JSON, CSV, Excel, Parquet or text file.")
    return files


def split_files(folder: Path, stage: str) -> list[Path]:
    """The files whose names have this stage's word."""
    return _of_stage(_data_files(folder), stage)


def _of_stage(files: list[Path], stage: str) -> list[Path]:
    return next(filter(None, ([path for path in files if name in _words(path)] for name in _splits(stage))), [])


def _is_a_split(path: Path) -> bool:
    return any(_words(path).intersection(names) for names in _SPLIT_NAMES.values())


def _without_other_splits(files: list[Path], stage: str) -> list[Path]:
    """For a glob that caught this stage's files and those of another."""
    own = _of_stage(files, stage)
    if others := [path for path in files if own and path not in own and _is_a_split(path)]:
        log.warning(f"{option_of(stage)} leaves out the files of other splits: {', '.join(map(str, others[:5]))}.")
    return [path for path in files if path not in others]


def _data_files(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if path.is_file() and file_kind(path))
    return sorted(
        p for p in found if not p.name.startswith((".", "~$")) and stem(p).upper() not in ("README", "LICENSE")
    )


def _words(path: Path) -> set[str]:
    return set(re.split(r"[\W_\d]+", stem(path).lower()))


def _from_hub(spec: str, stage: str) -> Source:
    """`name`, `name:split` or `name:config:split`."""
    import datasets

    name, *rest = spec.split(":", 2)
    config = rest[0] if len(rest) == 2 else None
    try:
        loaded = datasets.load_dataset(name, config, split=rest[-1] if rest else None)
    except Exception as error:  # the Hub client, fsspec and datasets each have their own
        raise UsageError(
            f"{option_of(stage)}: {spec} is not a file or folder, "
            f"and did not load as a Hub data set: {first_line(error)}."
        ) from None
    return Source(name.rpartition("/")[2], objects=loaded if rest else _own_split(loaded, stage, spec, f"{spec}:SPLIT"))


def _own_split(splits: Mapping[str, Any], stage: str, what: str, how_to_choose: str) -> Any:
    split = next((split for split in _splits(stage) if split in splits), None)
    if split is None:
        raise UsageError(f"{option_of(stage)}: {what} has the splits {', '.join(splits)}. Choose one: {how_to_choose}.")
    return splits[split]


def _is_splits(value: object) -> bool:
    return type(value).__name__ == "DatasetDict"


def _is_dataset(value: object) -> bool:
    return fingerprint(value) is not None  # spares the import of `datasets` for those who read files
