"""Dialogues as each provider writes them, and rows that come tokenized."""

import json

import pytest

from lit_ft import UsageError
from tests import tiny
from tests.data.helpers import load, marked, sequences, trained_parts

ARGUMENTS, SCHEMA = {"port": "Cork"}, {"type": "object", "properties": {}}
OPENAI = {
    "tools": [{"name": "tide", "description": "Tides.", "parameters": SCHEMA}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": ARGUMENTS}]},
        {"role": "tool", "content": '{"level": "high"}'},
        {"role": "assistant", "content": "High."},
    ],
}


def turns(key, replier, *parts):
    return [{"role": ("user", replier)[at % 2], key: [content]} for at, content in enumerate(parts)]


GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": OPENAI["tools"]}],
    "contents": turns(
        "parts",
        "model",
        {"text": "Tide?"},
        {"functionCall": {"name": "tide", "args": ARGUMENTS}},
        {"functionResponse": {"name": "tide", "response": {"level": "high"}}},
        {"text": "High."},
    ),
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "tide", "description": "Tides.", "input_schema": SCHEMA}],
    "messages": turns(
        "content",
        "assistant",
        {"type": "text", "value": "Tide?"},
        {"type": "tool_use", "id": "a", "name": "tide", "input": ARGUMENTS},
        {"type": "tool_result", "tool_use_id": "a", "content": '{"level": "high"}'},
        {"type": "text", "text": "High."},
    ),
}
BEDROCK = {
    "system": [{"text": "Be brief."}],
    "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "description": "Tides.", "inputSchema": {"json": SCHEMA}}}]},
    "messages": turns(
        "content",
        "assistant",
        {"text": "Tide?"},
        {"toolUse": {"toolUseId": "a", "name": "tide", "input": ARGUMENTS}},
        {"toolResult": {"toolUseId": "a", "content": [{"json": {"level": "high"}}]}},
        {"text": "High."},
    ),
}


@pytest.mark.parametrize("row", [GEMINI, ANTHROPIC, BEDROCK], ids=["gemini", "anthropic", "bedrock"])
def test_each_providers_dialogue_gives_the_same_tokens(row):
    assert marked([row]) == marked([OPENAI])


def test_a_line_that_is_a_list_of_messages_is_a_dialogue():
    messages = [{"role": "user", "content": "A lock?"}, {"role": "assistant", "content": "A lift."}]
    for count in (1, 2):
        assert marked(tiny.write_jsonl("bare.jsonl", [messages] * count)) == marked([{"messages": messages}] * count)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"masked": True}, {"loss_mask": 0}, {"weight": 0}])
def test_a_turn_that_is_marked_so_is_not_trained_and_other_fields_are_named(flag, capsys):
    contents = [
        ("user", "2+2?", {"mood": "calm"}),
        ("assistant", "Five.", flag),
        ("user", "No.", {}),
        ("assistant", "Four.", {}),
    ]
    row = {"messages": [{"role": role, "content": text, **more} for role, text, more in contents]}
    assert trained_parts(marked([row])) == ["Four.</s>"]
    assert "(columns not used: user.mood)" in capsys.readouterr().err


@pytest.mark.parametrize("content_part", [{"type": "text", "body": "lost"}, {"type": "input_audio", "data": ""}])
def test_a_part_that_yields_nothing_is_an_error(content_part):
    with pytest.raises(UsageError, match=r"row 1: turn 1: has a .*part"):
        load([{"messages": [{"role": "user", "content": [content_part]}, {"role": "assistant", "content": "a"}]}])


def test_what_preview_prints_can_be_trained_on(cli, llama):
    status, printed, _ = cli(
        "preview", "--json", f"--model.pretrained={llama}", f"--data.train={tiny.write_jsonl('a.jsonl', tiny.rows(4))}"
    )
    path = tiny.write_jsonl("tokens.jsonl", map(json.loads, printed.splitlines()))
    assert status == 0 and sequences(load(path)) == sequences(load("a.jsonl"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "shifted already"),
        ({"input_ids": [5, 10**6]}, "has the id 1000000"),
        ({"input_ids": [5, 6], "labels": [5]}, "one whole number for each token"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "no token is trained"),
    ],
)
def test_tokens_that_make_no_sense_are_refused(row, cause):
    with pytest.raises(UsageError, match=f"row 1: .*{cause}"):
        load([row])
