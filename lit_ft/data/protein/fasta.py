"""Find and read FASTA and A3M files, each of which holds one family of proteins."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lit_ft.common.batch import BLANK
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.remote import local_path
from lit_ft.data.io.folders import option_of
from lit_ft.data.io.split_words import stem
from lit_ft.data.io.text import READ_ERRORS, TextFile, uncompressed

SUFFIXES = (".a3m", ".a2m", ".fasta", ".fa", ".faa", ".fas", ".afa")
_ANNOTATIONS = ("ss_pred", "ss_conf", "ss_dssp", "sa_dssp")  # HH-suite stores these as if they were proteins
_GAPS_AND_SPACES = re.compile(r"[\s.\-\0]")
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z?]")
_STOP_CODON = "*"


class Protein(NamedTuple):
    """One record of a FASTA or A3M file."""

    name: str
    residues: str
    """The amino acids, in upper case and without gaps. A `?` is a residue that is to be filled in."""
    place: str
    """The file and line of the record, for messages."""


def find_families(option_value: object, stage: str) -> dict[str, list[Path]]:
    """Return the files, one for each family, of each set that a data option names.

    `option_value` is a file, a folder or a glob, a list of those, or a map from the set's name to one of those.
    `stage` names the option, such as `train`, for messages and as the default name of a glob's set.
    """
    if option_value is None:
        return {}
    named_locations: Iterable[tuple[object, object]]
    if isinstance(option_value, Mapping):
        named_locations = option_value.items()
    elif isinstance(option_value, list | tuple):
        named_locations = [(None, location) for location in option_value]
    else:
        named_locations = [(None, option_value)]

    sets: dict[str, list[Path]] = {}
    for user_name, location in named_locations:
        default_name, files = _find_files(location, stage)
        name = str(user_name or default_name)
        if name in sets:
            raise UsageError(
                f"{option_of(stage)} has two sets called {default_name!r}. Name them: {{first: ..., second: ...}}."
            )
        sets[name] = files
    return sets


def _find_files(location: object, stage: str) -> tuple[str, list[Path]]:
    """Return the default name and the family files of the set at `location`: a file, a folder or a glob."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(
            f"{option_of(stage)} takes FASTA or A3M files, or folders of them, not {type(location).__name__}."
        )
    path = local_path(location, option_of(stage))
    if path.is_file():
        return stem(path), [path]

    if path.is_dir():
        files = sorted(filter(_is_family_file, path.iterdir()))
        if not files:
            raise UsageError(f"{option_of(stage)}: {location} holds no file that ends in {', '.join(SUFFIXES)}.")
        return path.resolve().name, files

    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(filter(_is_family_file, matches))
    if not files:
        raise UsageError(f"{option_of(stage)}: {location} does not exist.")
    return stage, files


def _is_family_file(path: Path) -> bool:
    """Return whether `path` is a FASTA or A3M file, perhaps compressed, that is not hidden."""
    return path.is_file() and not path.name.startswith(".") and uncompressed(path).suffix.lower() in SUFFIXES


def read_family(path: Path) -> Iterator[tuple[Protein, str | None]]:
    """Yield each protein of a file, with a description of what is wrong with its record, or None."""
    try:
        for line_number, header, body in _read_records(path):
            header_words = header.split()
            name = header_words[0] if header_words else f"{path.name}:{line_number}"
            if name in _ANNOTATIONS:
                continue
            residues = _GAPS_AND_SPACES.sub("", body.replace("<mask>", BLANK)).removesuffix(_STOP_CODON)
            yield Protein(name, residues.upper(), f"{path} row {line_number}"), _find_fault(body, residues)
    except READ_ERRORS as error:
        raise UsageError(f"{path} can't be read: {first_line(error)}.") from None


def _find_fault(body: str, residues: str) -> str | None:
    """Return what is wrong with a record, if anything, from its text as written and the residues taken from it."""
    if "<mask-" in body:
        return f"a numbered mask doesn't say how long its span is; write a {BLANK} for each residue"
    if bad_character := _NOT_A_RESIDUE.search(residues):
        return f"{bad_character[0]!r} is not a residue"
    if not residues:
        return "no residues"
    return None


def _read_records(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield each FASTA record as the number of its first line, its header without `>`, and its other lines joined."""
    numbered_header = None
    body_lines: list[str] = []
    for line_number, raw_line in enumerate(TextFile(path).lines(), 1):
        line = raw_line.strip(" \t\n\0\ufeff")  # files that were joined may have zero bytes and byte order marks inside
        if line.startswith(">"):
            if numbered_header:
                yield *numbered_header, "".join(body_lines)
            numbered_header = (line_number, line[1:])
            body_lines = []
        elif line and not line.startswith(("#", ";")):  # those start comments
            if numbered_header is None:
                raise UsageError(f"{path} row {line_number}: a FASTA file starts with a line that begins with >.")
            body_lines.append(line)
    if numbered_header:
        yield *numbered_header, "".join(body_lines)
