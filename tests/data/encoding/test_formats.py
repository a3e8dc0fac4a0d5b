import json

import datasets
import pytest

from lit_ft import UsageError
from tests import tiny
from tests.data.helpers import load, marked, sequences

USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
EXCHANGE = "### User:\nhi\n\n### Assistant:\n⟦yo</s>⟧"
TOOL = {"name": "add", "parameters": {"a": 1.5}}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
WITH_TOOLS = (
    f"<s>### Tools:\n{json.dumps(TOOL)}\n\n### User:\nhi\n\n### Assistant:\n⟦{CALL}</s>⟧\n\n"
    "### Tool:\n3\n\n### Assistant:\n⟦yo</s>⟧"
)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "hi", "completion": " yo"}, "<s>hi⟦ yo</s>⟧"),
        ({"question": "hi", "answer": "yo"}, "<s>hi⟦yo</s>⟧"),
        ({" Input": "hi", "OUTPUT ": 7, "system": None}, "<s>hi⟦7</s>⟧"),
        ({"prompt": "<s>hi", "completion": "yo</s>"}, "<s>hi⟦yo</s>⟧"),
        ({"text": "the cat"}, "<s>⟦the cat</s>⟧"),
        ({"instruction": "hi", "input": "", "output": "yo"}, f"<s>{EXCHANGE}"),
        (
            {"instruction": "do", "input": "it", "output": "ok", "system": "be", "history": [["hi", "yo"]]},
            f"<s>### System:\nbe\n\n{EXCHANGE}\n\n### User:\ndo\nit\n\n### Assistant:\n⟦ok</s>⟧",
        ),
        ({"messages": [USER, REPLY, USER, REPLY, USER]}, f"<s>{EXCHANGE}\n\n{EXCHANGE}"),
        ({"messages": [{"role": " User", "content": [{"type": "text", "text": "hi"}]}, REPLY]}, f"<s>{EXCHANGE}"),
        ({"messages": [{**REPLY, "weight": 0}, USER, REPLY]}, f"<s>### Assistant:\nyo</s>\n\n{EXCHANGE}"),
        ({"messages": [REPLY, USER, REPLY]}, f"<s>### Assistant:\n⟦yo</s>⟧\n\n{EXCHANGE}"),
        ({"prompt": [REPLY, USER], "completion": [REPLY]}, f"<s>### Assistant:\nyo</s>\n\n{EXCHANGE}"),
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}, f"<s>{EXCHANGE}"),
        (
            {
                "tools": [{"type": "function", "function": TOOL}],
                "messages": [
                    USER,
                    {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]},
                    {"role": "tool", "content": "3"},
                    REPLY,
                ],
            },
            WITH_TOOLS,
        ),
        (
            {
                "tools": json.dumps([TOOL]),
                "conversations": [
                    {"from": "human", "value": "hi"},
                    {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'},
                    {"from": "observation", "value": "3"},
                    {"from": "gpt", "value": "yo"},
                ],
            },
            WITH_TOOLS,
        ),
    ],
)
def test_every_reply_is_trained_and_nothing_else(row, expected):
    assert marked([row]) == [expected]
    assert marked(tiny.write_jsonl("rows.jsonl", [row])) == [expected]


def test_columns_map_any_names_and_nested_fields():
    row = {"mr": "hi", "instances": [{"output": "yo"}], "text": "no", "completion": "no"}
    assert marked([row], columns={"prompt": "MR", "completion": "instances.0.output"}) == ["<s>hi⟦yo</s>⟧"]


def test_a_mapped_column_that_no_row_has_is_refused():
    with pytest.raises(UsageError, match="'reff', but the columns are prompt, completion, ref"):
        load([{"prompt": "a", "completion": "b", "ref": "c"}], columns={"completion": "reff"})


def test_columns_that_are_not_used_are_named(capsys):
    load([{"question": "a", "answer": "b", "context": "c"}])
    assert "columns not used: context" in capsys.readouterr().err


def test_arrows_nulls_do_not_reach_the_prompt():
    rows = [{"messages": [USER, REPLY], "tools": [{"name": "f", "parameters": {key: 1}}]} for key in "ab"]
    table = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows))
    assert table[0]["tools"][0]["parameters"] == {"a": 1, "b": None}
    table.to_parquet("rows.parquet")
    assert marked(table) == marked("rows.parquet") == marked(rows)


def test_ids_are_kept_or_made_from_the_place():
    rows = [{"id": 7, "text": "a"}, {"id": "007", "text": "a"}, {"text": "a"}]
    assert [s.id for s in sequences(load(tiny.write_jsonl("a.jsonl", rows)))] == [7, "007", "a.jsonl:3"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [USER]}, "no assistant turn"),
        ({"messages": []}, "no assistant turn"),
        ({"prompt": "a"}, "no completion"),
        ({"prompt": "a", "completion": " "}, "the completion is empty"),
        ({"prompt": "", "completion": "a"}, "the prompt is empty"),
        ({"text": ""}, "the text is empty"),
        ({"mr": "a", "ref": "b"}, "no known format has the columns mr, ref"),
        ({"prompt": "a", "completion": ["b"]}, "completion must be text"),
        ({"messages": [USER, {"role": "robot", "content": "a"}]}, "turn 2: the role 'robot'"),
        ({"messages": [USER, {"role": "assistant"}]}, "turn 2: has no content"),
        ({"messages": "hello"}, "messages is not valid JSON"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}, REPLY]}, "has an image part, and no image"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}, REPLY]}, "turn 1: has a part of type 'audio'"),
        ({"prompt": "a", "completion": "\ud83d"}, "the text has half of a Unicode character"),
        (3, "must be an object"),
    ],
)
def test_a_bad_row_is_named_with_its_cause_or_skipped_and_listed(row, cause, capsys):
    path = tiny.write_jsonl("train.jsonl", [{"text": "a"}, row, {"text": "b"}])
    with pytest.raises(UsageError, match=f"train.jsonl row 2: {cause}.*bad_rows=skip"):
        load(path)
    assert len(marked(path, bad_rows="skip")) == 2
    assert f"1 row skipped:\n    train.jsonl row 2: {cause}" in capsys.readouterr().err
