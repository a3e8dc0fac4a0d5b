"""The types that `datasets` gives to columns: JSON, class labels, and its guesses for CSV and JSON files."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from lit_ft import UsageError
from lit_ft.data.io.sources import find_sources
from tests import tiny
from tests.data.helpers import load, marked

pytestmark = pytest.mark.usefixtures("offline_datasets")
AS_CLASSES = {"prompt": "text", "completion": "label"}


def stored_forms(dataset):
    dataset.to_parquet("rows.parquet")
    dataset.save_to_disk("saved")
    return [dataset, "rows.parquet", "saved"]


def cells(data, **options):
    [source] = find_sources(data, "train", **options)
    return [row.cells for row in source.rows({})]


def test_columns_of_mixed_types_come_back_as_they_were_written():
    call = {"type": "function", "function": {"name": "brew", "arguments": {"tea": "Thé", "milk": None}}}
    other_call = {"type": "function", "function": {"name": "wait", "arguments": {"minutes": 3}}}
    rows = [
        {"answer": 'Thé "vert"', "messages": [{"role": "assistant", "tool_calls": [call, other_call]}]},
        {"answer": 4, "messages": [{"role": "user", "content": "Hello"}]},
    ]
    dataset = datasets.load_dataset("json", data_files=tiny.write_jsonl("rows.jsonl", rows), split="train")
    assert isinstance(dataset.features["answer"], datasets.Json)
    for data in stored_forms(dataset):
        assert cells(data) == rows


def test_an_object_in_a_column_of_json_is_trained_as_its_text():
    texts = ['{"tea": 1.50}', "[1, 2]", "007", "1.10"]
    parquet.write_table(pa.table({"prompt": ["the"] * 4, "completion": pa.array(texts, pa.json_())}), "rows.parquet")
    assert marked("rows.parquet") == marked([{"prompt": "the", "completion": text} for text in texts])


def test_a_row_without_a_class_label_is_bad_where_the_label_is_needed(capsys):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sour", "sweet"]))
    dataset = datasets.Dataset.from_dict({"text": ["lime", "fig", "salt"], "label": [0, 1, -1]}, features)
    for data in stored_forms(dataset):
        with pytest.raises(UsageError, match="row 3: its label is -1, which marks a row that has no label"):
            load(data, columns=AS_CLASSES)
        assert marked(data, columns=AS_CLASSES, bad_rows="skip") == ["<s>lime⟦0</s>⟧", "<s>fig⟦1</s>⟧"]
        assert "label is read as a number: 0 = sour, 1 = sweet." in capsys.readouterr().err

        assert len(marked(data)) == 3
        [prompts] = load(data, stage="predict", columns=AS_CLASSES).sets["predict"]
        assert [prompts.query(index, 0)[0].target for index in range(3)] == ["0", "1", None]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_csv_that_datasets_loads_keeps_the_text_of_its_cells(streaming):
    Path("set").mkdir()
    Path("set/train.csv").write_text("id,prompt,completion,label\n1,NA,007,True\n2,null,1.10,False\n3,a,,True\n")
    rows = cells("set:train", streaming=streaming)
    assert rows == [
        {"id": 1, "prompt": "NA", "completion": "007", "label": True},
        {"id": 2, "prompt": "null", "completion": 1.1, "label": False},
        {"id": 3, "prompt": "a", "label": True},
    ]
    assert str(rows[1]["completion"]) == "1.10"


JSON_LINES = [
    '{"prompt": "2024-05-01", "completion": 4, "arguments": {"milk": null, "cups": 2}}',
    '{"prompt": "2024-05-02T08:00:00", "completion": 1.10, "arguments": {"cups": 0.5, "milk": null}}',
    '{"prompt": "2024-05-03", "completion": 7}',
]


@pytest.mark.parametrize(
    ("name", "text", "split", "streaming"),
    [
        ("train.jsonl", "\n".join(JSON_LINES), "train", False),
        ("train.jsonl", "\n\n".join(JSON_LINES), "train", True),
        ("train.json", f"[{','.join(JSON_LINES)}]", "train[1:]", False),
    ],
    ids=["lines", "stream", "slice of an array"],
)
def test_json_that_datasets_loads_is_read_as_the_file_is(name, text, split, streaming):
    Path("set").mkdir()
    Path("set", name).write_text(text)
    first = int(split != "train")
    rows = cells(f"set:{split}", streaming=streaming)
    assert json.dumps(rows) == json.dumps([json.loads(line) for line in JSON_LINES[first:]])
    assert [str(row["completion"]) for row in rows] == ["4", "1.10", "7"][first:]


def test_json_that_holds_no_rows_is_left_to_datasets():
    Path("set").mkdir()
    Path("set/train.json").write_text("[0.5, 1.5]")
    assert cells("set:train") == [{"text": 0.5}, {"text": 1.5}]


@pytest.mark.parametrize(
    ("name", "text"), [("train.csv", "text\n0.5\n"), ("train.jsonl", '{"text": 0.5}')], ids=["csv", "json"]
)
def test_a_data_set_that_is_only_in_the_cache_is_read_with_a_warning(name, text, capsys):
    Path("set").mkdir()
    Path("set", name).write_text(text)
    datasets.load_dataset("set")
    Path("set").rename("gone")  # `datasets` is offline here, and takes the name for that of a cached Hub data set
    assert cells("set") == [{"text": 0.5}]
    assert "text have the types that datasets guessed" in capsys.readouterr().err
