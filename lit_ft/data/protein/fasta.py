"""FASTA and A3M files to families of proteins."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lit_ft.common.batch import BLANK
from lit_ft.common.errors import UsageError, first_line
from lit_ft.data.io.folders import option_of, stem
from lit_ft.data.io.text import READ_ERRORS, TextFile

SUFFIXES = (".a3m", ".a2m", ".fasta", ".fa", ".faa", ".fas", ".afa")
_ANNOTATIONS = ("ss_pred", "ss_conf", "ss_dssp", "sa_dssp")  # HH-suite stores these as if they were proteins


class Protein(NamedTuple):
    name: str
    residues: str
    """In upper case and without gaps. A `?` is a residue that is to be filled in."""
    place: str


def find_families(given: Any, stage: str) -> dict[str, list[Path]]:
    """For each named set, its files: one for each family."""
    if given is None:
        return {}
    named = (
        given.items()
        if isinstance(given, Mapping)
        else [(None, one) for one in (given if isinstance(given, list | tuple) else [given])]
    )
    sets: dict[str, list[Path]] = {}
    for name, one in named:
        if not isinstance(one, str | os.PathLike):
            raise UsageError(
                f"{option_of(stage)} takes FASTA or A3M files, or folders of them, not {type(one).__name__}."
            )
        path = Path(one).expanduser()
        if path.is_file():
            own, files = stem(path), [path]
        else:
            found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
            own, files = path.resolve().name if path.is_dir() else stage, sorted(filter(_is_family, found))
        if not files:
            lack = f"holds no file that ends in {', '.join(SUFFIXES)}" if path.is_dir() else "does not exist"
            raise UsageError(f"{option_of(stage)}: {one} {lack}.")
        if str(name or own) in sets:
            raise UsageError(f"{option_of(stage)} has two sets called {own!r}. Name them: {{first: ..., second: ...}}.")
        sets[str(name or own)] = files
    return sets


def _is_family(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".") and path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def read_family(path: Path) -> Iterator[tuple[Protein, str | None]]:
    """Each record, and what is wrong with it, if anything."""
    try:
        for number, header, body in _records(path):
            name = next(iter(header.split()), f"{path.name}:{number}")
            if name in _ANNOTATIONS:
                continue
            residues = re.sub(r"[\s.\-\0]", "", body.replace("<mask>", BLANK)).removesuffix("*")
            fault = None if residues else "no residues"
            if "<mask-" in body:
                fault = f"a numbered mask doesn't say how long its span is; write a {BLANK} for each residue"
            elif odd := re.search(r"[^A-Za-z?]", residues):
                fault = f"{odd[0]!r} is not a residue"
            yield Protein(name, residues.upper(), f"{path} row {number}"), fault
    except READ_ERRORS as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None


def _records(path: Path) -> Iterator[tuple[int, str, str]]:
    header = None
    lines: list[str] = []
    for number, text in enumerate(TextFile(path).lines(), 1):
        line = text.strip(" \t\n\0\ufeff")
        if line.startswith(">"):
            if header:
                yield *header, "".join(lines)
            header, lines = (number, line[1:]), []
        elif line and not line.startswith(("#", ";")):
            if header is None:
                raise UsageError(f"{path} row {number}: a FASTA file starts with a line that begins with >.")
            lines.append(line)
    if header:
        yield *header, "".join(lines)
