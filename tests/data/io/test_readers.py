import csv
import datetime
import gzip
import io
import json
import os
import random
import sys
from pathlib import Path

import datasets
import openpyxl
import pytest

from lit_ft import UsageError
from lit_ft.data.encoding import prepare
from lit_ft.data.encoding import workers as parallel
from lit_ft.data.io import json_files, readers
from lit_ft.data.io.text import BLOCK_SIZE, TextFile
from tests import tiny
from tests.data.helpers import load, marked, sequences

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
    monkeypatch.setattr(json_files, "BLOCK_SIZE", 16)  # so that values and characters straddle the reads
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
        ("a.txt", "é\n".encode("utf-8-sig") + b"\xe9\n", r"a.txt row 2: not valid UTF-8"),
        ("a.txt", "é\n".encode() + b"\xe9\n", r"a.txt row 2: not valid UTF-8"),
        ("a.txt", "はい、そうです\n".encode("cp932"), r"a.txt row 1: not valid UTF-8"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_first_letter_outside_ascii_may_come_late(name, encoding):
    lines = ["plain " * 1000] * 200 + ["AÇÃO É “CAFÉ”"]
    content = "\n".join(lines).encode(encoding)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert [row.cells["text"] for row in readers.read_file(Path(name), {})] == lines


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize(
    ("start", "repeated", "encoding"),
    [
        ("", "你好", "utf-8"),
        ("", "你好", "utf-8-sig"),
        ("a stray \0\n", "你好世界\n", "utf-8"),
        ("hi\n", "😀😀😀 ", "utf-16"),
        ("hi\n", "😀😀😀 ", "utf-16-be"),
        ("hi\n", "😀😀😀 ", "utf-32"),
        ("a" * (BLOCK_SIZE - 4), "😀 ", "utf-8"),
        ("a" * (BLOCK_SIZE - 4), "é cat ", "cp1252"),
        ("a stray \0\n", "the café\n", "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_a_large_file_is_read_right_wherever_its_sample_ends(start, repeated, encoding, shift):
    text = "a" * shift + start + repeated * (2 * BLOCK_SIZE // len(repeated.encode(encoding)))
    Path("a.txt").write_bytes(text.encode(encoding))
    with TextFile(Path("a.txt")).open() as file:
        is_same = file.read() == text  # pytest would take minutes to show how two such texts differ
    assert is_same


def test_a_short_first_line_is_enough_for_windows_1252():
    Path("a.txt").write_bytes("Ö\nthe café\n".encode("cp1252"))
    assert [row.cells["text"] for row in readers.read_file(Path("a.txt"), {})] == ["Ö", "the café"]


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("a café\n".encode("cp1252"), "'café'"),
        ("a café ".encode() + b"\xe9\n", "'cafÃ©'"),
        ("the word привет, said twice\n".encode("cp1251"), "'ïðèâåò,'"),
    ],
    ids=["Windows-1252", "UTF-8 whose first accented line is damaged", "another code page"],
)
def test_a_file_read_as_windows_1252_is_named_with_how_its_words_come_out(content, shown, capsys):
    Path("a.txt").write_bytes(content)
    load("a.txt")
    assert f"a.txt is not UTF-8, so it is read as Windows-1252, with words such as {shown}" in capsys.readouterr().err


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
    assert [data_set.name for data_set in load(paths).sets["train"]] == ["a_val", "b_val", "other"]
    assert [data_set.name for data_set in load({"mine": paths[0], "rows": ROWS}).sets["train"]] == ["mine", "rows"]


def workbook(*sheets):
    book = openpyxl.Workbook()
    for lines in sheets:
        sheet = book.create_sheet()
        for line in lines:
            sheet.append(line)
    return book


def test_a_workbook_gives_its_cells_as_it_shows_them():
    lines = [["My data"], [], [" Prompt", "COMPLETION "], [ROWS[0]["prompt"], 7], [], ["NA", 1.1], ["null", True]]
    book = workbook([["Notes about the data"]], [*lines, ["day", datetime.date(2024, 1, 2)], ["share", 0.125]])
    for cell, shown in (("B4", "000"), ("B6", "0.00"), ("B9", "0.0%")):
        book.worksheets[2][cell].number_format = shown
    book.save("a.xlsx")
    more = [{"prompt": "day", "completion": "2024-01-02"}, {"prompt": "share", "completion": "12.5%"}]
    assert marked("a.xlsx") == marked(ROWS + more)


def test_an_ambiguous_or_broken_workbook_is_refused():
    workbook(*[[["prompt", "completion"], ["a", "b"]]] * 2).save("two.xlsx")
    workbook([["prompt", "completion"], ["a", "=1+1"]]).save("formula.xlsx")
    Path("text.xlsx").write_text("prompt,completion")
    for name, message in (
        ("two", "several sheets"),
        ("formula", "row 2: the completion is empty"),
        ("text", "as a workbook"),
    ):
        with pytest.raises(UsageError, match=f"{name}.xlsx.*{message}"):
            load(f"{name}.xlsx")


@pytest.mark.parametrize("depth", [100, 100_000])
def test_a_row_that_is_nested_too_deeply_is_refused(depth):
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "a", "x": ' + "[" * depth + "]" * depth + "}\n")
    with pytest.raises(UsageError, match=r"a.jsonl row 2: (nested more than 64|not usable JSON)"):
        load("a.jsonl")


def test_many_processes_give_the_examples_notes_and_first_error_of_one(monkeypatch, tmp_path):
    rows = tiny.rows(60)
    rows[41]["completion"] = rows[55]["completion"] = ""
    alone = load(tiny.write_jsonl("a.jsonl", rows), bad_rows="skip")
    monkeypatch.setattr(prepare, "_CHUNK_ROWS", 4)
    together = load("a.jsonl", bad_rows="skip", cache_dir=tmp_path)
    assert sequences(together) == sequences(alone)
    assert together.sets["train"][0].summary == alone.sets["train"][0].summary
    with pytest.raises(UsageError, match="row 42"):
        load("a.jsonl")
    workers = set(parallel.parallel_map(lambda _: os.getpid(), range(50))) - {os.getpid()}
    assert bool(workers) == (sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1)


def test_a_glob_leaves_out_the_files_of_other_splits(capsys):
    for index, name in enumerate(("train", "more", "test")):
        tiny.write_jsonl(f"{name}.jsonl", ROWS[index : index + 1])
    assert sorted(marked("*.jsonl")) == sorted(marked(ROWS[:2]))
    assert "other splits: test.jsonl" in capsys.readouterr().err
    assert marked("te*.jsonl") == marked(ROWS[2:])
