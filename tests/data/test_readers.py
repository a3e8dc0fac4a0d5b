import csv
import gzip
import io
import json
import random
from pathlib import Path

import datasets
import pytest

from lit_ft import UsageError
from lit_ft.data import readers
from tests import tiny
from tests.data.helpers import load, marked

ROWS = [
    {"prompt": 'café, "quoted";\tand\nbroken', "completion": "007"},
    {"prompt": "NA", "completion": "1.10"},
    {"prompt": "null", "completion": "true"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(rows=ROWS, delimiter=",", header=("prompt", "completion")):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return stream.getvalue()


FILES = {
    "plain.jsonl": JSONL.encode(),
    "bom_crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "typed.jsonl": JSONL.replace('"1.10"', "1.10").replace('"true"', "true").encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "lines.json": JSONL.encode(),
    "array.JSON": json.dumps(ROWS, indent=2).encode(),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": as_csv().encode(),
    "semicolons.csv": as_csv(delimiter=";").encode("cp1252"),
    "tabs.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "titled.csv": ("My data, final\r\n\r\n" + as_csv(header=(" Prompt", "COMPLETION ")) + ",\r\n\r\n").encode(
        "utf-8-sig"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_examples_of_the_clean_rows(name):
    Path(name).write_bytes(FILES[name])
    assert marked(name) == marked(ROWS)


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_every_reader(seed, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 16)  # so that values and characters straddle the reads
    rng = random.Random(seed)
    rows = [
        {key: "x" + "".join(rng.choices(",;\t\"'\\\n []{}é漢😀\u2028 0", k=rng.randrange(40))) for key in ROWS[0]}
        for _ in range(9)
    ]
    Path("a.csv").write_bytes(as_csv(rows, rng.choice(",;\t")).encode())
    Path("a.json").write_text(json.dumps(rows, ensure_ascii=False, indent=rng.choice([None, 1])), encoding="utf-8")
    for name in ("a.csv", "a.json", tiny.write_jsonl("a.jsonl", rows)):
        assert [row.cells for row in readers.read_file(Path(name), {})] == rows


@pytest.mark.parametrize(("header", "expected"), [("prompt, completion", "⟦b"), ("prompt,completion", "⟦ b")])
def test_a_space_after_a_comma_is_layout_only_if_the_header_has_it(header, expected):
    Path("a.csv").write_text(f"{header}\na, b\n")
    assert expected in marked("a.csv")[0]


def test_parquet_and_datasets_objects():
    datasets.Dataset.from_list(ROWS).to_parquet("rows.parquet")
    assert marked("rows.parquet") == marked(datasets.Dataset.from_list(ROWS)) == marked(ROWS)


def test_a_dataset_dict_gives_only_the_stages_split():
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")})
    assert marked(splits) == ["<s>⟦train</s>⟧"]


def test_each_line_of_a_text_file_is_a_document():
    Path("a.txt").write_text("the cat\n\n  \nsat\n")
    assert marked("a.txt") == ["<s>⟦the cat</s>⟧", "<s>⟦sat</s>⟧"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a.jsonl row 3: not valid JSON"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, r"a.jsonl row 1: not usable JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}]', r"a.json row 2: not valid JSON .* at line 3"),
        ("a.json", b'[{"text": "a"},', r"a.json row 2: .*ends inside the array"),
        ("a.csv", b"prompt,completion\na,b\nc,d,e\n", r"a.csv row 3: 3 cells under 2 columns"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', r"a.csv row 2: broken quoting"),
        ("a.csv", b"prompt,Prompt\na,b\n", r"two columns are called 'prompt'"),
        ("a.txt", "é\n".encode() + b"\xe9\n", r"a.txt row 2: not valid UTF-8"),
        ("a.txt", "привет\n".encode("cp1251"), r"a.txt row 1: not valid UTF-8"),
        ("a.jsonl", b"", r"a.jsonl: no rows"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-4], r"a.jsonl.gz can't be read"),
        ("a.parquet", b"PAR1", r"a.parquet can't be read"),
        ("a.docx", b"", r"can't tell its format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_row_and_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load(name)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UsageError, match=r"data.train: data/nope.jsonl does not exist"):
        load("data/nope.jsonl")


def test_a_folder_gives_all_its_files_but_never_another_split():
    for folder, names in (("parts", ("b", "a")), ("task", ("train", "test"))):
        Path(folder).mkdir()
        for name in names:
            tiny.write_jsonl(f"{folder}/{name}.jsonl", [{"text": name}])
    assert marked("parts") == marked("parts/*.jsonl") == ["<s>⟦a</s>⟧", "<s>⟦b</s>⟧"]
    assert marked("task") == ["<s>⟦train</s>⟧"]


def test_a_split_is_known_by_any_word_of_a_name_and_files_left_out_are_named(capsys):
    Path("task").mkdir()
    for name in ("orders_train", "train.v2", "orders_test", "latest"):
        tiny.write_jsonl(f"task/{name}.jsonl", [{"text": name}])
    assert marked("task") == ["<s>⟦orders_train</s>⟧", "<s>⟦train.v2</s>⟧"]
    assert "not read: latest.jsonl." in capsys.readouterr().err


def test_sets_are_named_by_stem_then_by_folder_or_by_the_user():
    for folder in "ab":
        Path(folder).mkdir()
    paths = [tiny.write_jsonl(path, ROWS) for path in ("a/val.jsonl", "b/val.jsonl", "other.jsonl")]
    assert [one.name for one in load(paths).sets["train"]] == ["a_val", "b_val", "other"]
    assert [one.name for one in load({"mine": paths[0], "rows": ROWS}).sets["train"]] == ["mine", "rows"]
