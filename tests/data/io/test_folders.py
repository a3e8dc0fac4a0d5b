"""Folders, saved data sets, and input past the limits."""

import gzip
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from PIL import Image

from lit_ft import UsageError
from lit_ft.data.io import arrow, json_files, readers, tables, text
from lit_ft.processing.images import ImageError, LazyImage
from tests import tiny
from tests.data.helpers import load, marked

ROWS = [{"prompt": "hot", "completion": " cold"}, {"prompt": "up", "completion": " down"}]


def test_what_datasets_saves_is_read():
    rows = datasets.Dataset.from_list(ROWS)
    other = datasets.Dataset.from_list(ROWS[:1])
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows, test=other).save_to_disk("splits")
    for name, split in (("train", rows), ("test", other)):
        split.to_parquet(f"clone/data/{name}-00000-of-00001.parquet")
    Path("clone/README.md").write_text("About it.")
    for source in ("one", "splits", "clone", str(next(Path("one").glob("*.arrow")))):
        assert marked(source) == marked(ROWS)


def test_every_document_of_a_folder_is_read_or_named(capsys):
    Path("docs/more").mkdir(parents=True)
    for name in ("glaze.md", "blood test.txt", "more/wheel.txt", "scan.pdf"):
        Path("docs", name).write_text(f"{Path(name).stem}\n\nend")
    with pa.output_stream("docs/kiln.txt.zst", "zstd") as stream:
        stream.write(b"kiln\n\nend")
    whole = [f"<s>⟦{name}\n\nend</s>⟧" for name in ("blood test", "glaze", "kiln", "wheel")]
    assert marked("docs", documents="files") == whole and len(marked("docs")) == 7
    assert "these are not read: scan.pdf" in capsys.readouterr().err


def test_a_hub_set_takes_a_slice_and_a_revision(monkeypatch):
    def load_dataset(name, config, split, revision):
        assert (name, config, revision) == ("org/set", "en", "v1.0")
        rows = tiny.write_jsonl("rows.jsonl", ROWS * 5)
        return real_load_dataset("json", data_files=rows, split=split, cache_dir="hub")

    real_load_dataset = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert marked("org/set@v1.0:en:train[:20%]") == marked(ROWS)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv", "rows.parquet", "rows.txt"])
def test_a_row_past_the_limit_is_named_as_that_in_every_format(name, monkeypatch):
    for module in (text, readers, json_files, tables):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "BLOCK_SIZE", 100)
    monkeypatch.setattr(arrow, "_MAX_ROW_BYTES", 4000)
    rows = [{"text": "a"}, {"text": "b" * 9000}]
    forms = {
        ".jsonl": "\n".join(map(json.dumps, rows)),
        ".json": json.dumps(rows, indent=1),
        ".txt": "a\n" + "b" * 9000,
    }
    Path(name).write_text(forms.get(Path(name).suffix, "text\n" + "b" * 9000))
    if name.endswith("parquet"):
        parquet.write_table(pa.Table.from_pylist(rows), name, row_group_size=1)
    with pytest.raises(UsageError, match=rf"{name} row 2: longer than 1,000 characters"):
        load(name)


def test_endless_blank_lines_are_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_BLANK_LINES", 1000)
    Path("blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 10**6))
    with pytest.raises(UsageError, match="more than 1,000 blank lines"):
        load("blank.jsonl.gz")


def test_an_image_that_a_processor_would_blow_up_is_refused():
    Image.new("RGB", (10**5, 2)).save("thin.png")
    with pytest.raises(ImageError, match="over 200 times as long as wide"):
        LazyImage("thin.png").decode()


def test_a_huge_row_is_tokenized_only_as_far_as_it_is_kept(capsys):
    assert marked([{"prompt": "the", "completion": " cat" * 10**6}], max_length=4) == ["<s>the⟦ cat cat⟧"]
    assert "cut from over 3" in capsys.readouterr().err
