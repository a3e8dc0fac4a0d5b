"""Files that are pasted, damaged, compressed, or read side by side."""

import bz2
import csv
import lzma
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from lit_ft import UsageError
from lit_ft.data.io.readers import read_file
from lit_ft.data.protein.fasta import find_families, read_family
from lit_ft.processing.images import ImageError, LazyImage
from tests.data.helpers import load, marked


def test_a_csv_is_read_out_of_its_markdown_fence():
    fenced = 'Here it is:\n```csv\nprompt,completion\nhot,"cold\n```\n"\n```\n'
    Path("a.csv").write_text(fenced)
    assert marked("a.csv") == marked([{"prompt": "hot", "completion": "cold\n```\n"}])
    Path("a.csv").write_text(f"{fenced}\nWell, that is all.\n")
    with pytest.raises(UsageError, match=r"a.csv row 9: follows the Markdown fence"):
        load("a.csv")


def test_csv_readers_side_by_side_keep_their_limit_and_leave_the_global_one():
    limit = csv.field_size_limit()
    Path("short.csv").write_text("text\na\n")
    Path("long.csv").write_text(f"text\na\n{'b' * 2 * limit}\n")
    short_rows = read_file(Path("short.csv"), {})
    long_rows = read_file(Path("long.csv"), {})
    assert next(short_rows).cells == next(long_rows).cells
    assert csv.field_size_limit() == limit
    assert not list(short_rows)
    assert len(next(long_rows).cells["text"]) == 2 * limit


def test_a_bad_byte_in_a_json_array_is_named_as_that():
    Path("a.json").write_bytes('[\n{"text": "é"},\n'.encode() + b'{"text": "\xe9"}]')
    with pytest.raises(UsageError, match=r"a.json row 2: not valid UTF-8"):
        load("a.json")


def test_a_folder_of_families_has_those_of_every_compression():
    Path("families").mkdir()
    for suffix, compress in (("bz2", bz2.compress), ("xz", lzma.compress), ("zst", pa.Codec("zstd").compress)):
        Path(f"families/{suffix}.fasta.{suffix}").write_bytes(compress(b">a\nMKV\n"))
    files = find_families("families", "train")["families"]
    assert [protein.residues for path in files for protein, _ in read_family(path)] == ["MKV"] * 3


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_image_with_pixels_that_are_not_numbers_is_refused(value):
    Image.fromarray(np.array([[0.5, value]], dtype=np.float32)).save("a.tiff")
    with pytest.raises(ImageError, match="NaN or infinite"), LazyImage("a.tiff").opened():
        pass


def test_a_markdown_fence_in_a_json_file_is_named_as_that():
    Path("a.jsonl").write_text('```json\n{"text": "a"}\n```\n')
    with pytest.raises(UsageError, match=r"a.jsonl row 1: a Markdown fence"):
        load("a.jsonl")
