"""A reply's reasoning agrees with its prompt, and its tool calls are read back as they were written."""

import pytest

from lit_ft.processing.chat import Chat
from lit_ft.processing.tool_calls import split_calls
from tests.data.helpers import marked, trained_parts, with_template

QUESTION = {"role": "user", "content": "Does ice float?"}
ANSWER = {"role": "assistant", "content": "Yes."}
THOUGHT = "Ice is less dense."
SWITCHES = [
    ("mistral_medium_3_5", {"reasoning_effort": "none"}, '{"reasoning_effort": "high"}'),
    ("gemma4_v5", {"enable_thinking": False}, "<|think|>"),
]


@pytest.mark.parametrize(("name", "switched_off", "mark"), SWITCHES)
def test_reasoning_is_trained_only_under_a_prompt_that_asks_for_it(name, switched_off, mark, capsys):
    reasoned = {"messages": [QUESTION, {**ANSWER, "reasoning_content": THOUGHT}]}
    rows = [reasoned, {"messages": [QUESTION, ANSWER]}, {**reasoned, "chat_template_kwargs": switched_off}]
    turned_on, plain, turned_off = marked(rows, with_template(name))

    assert mark in turned_on and THOUGHT in trained_parts([turned_on])[0]
    assert mark not in plain and turned_off == plain
    summary = capsys.readouterr().err
    assert "with thinking turned on" in summary and "thinking is turned off" in summary


@pytest.mark.parametrize("name", ["gptoss", "glm5_2", "mistral_large_4"])
def test_an_effort_that_allows_reasoning_is_left_alone(name):
    tokenizer = with_template(name)
    [text] = marked([{"messages": [QUESTION, {**ANSWER, "reasoning_content": THOUGHT}]}], tokenizer)
    assert text.startswith(Chat(tokenizer).render([QUESTION], to_reply=True)) and THOUGHT in text


@pytest.mark.parametrize(
    ("name", "response_template", "stop_token"),
    [
        ("qwen3_5_nothink", "qwen3_5_template", "<|im_end|>"),
        ("gptoss", "gptoss_template", "<|call|>"),
        ("gemma4_v10", "gemma4_template", "<|tool_response>"),
    ],
)
def test_a_response_template_reads_back_the_call_that_was_trained(name, response_template, stop_token):
    tokenizer = with_template(name)
    tokenizer.response_template = getattr(pytest.importorskip("trl.chat_template_utils"), response_template)
    properties = {"days": {"type": "integer"}, "zip": {"type": "string"}}
    tools = [{"name": "tide", "description": "Tides.", "parameters": {"type": "object", "properties": properties}}]
    call = {"name": "tide", "arguments": {"days": 3, "zip": "29200"}}

    row = {"messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": tools}
    [text] = marked([row], tokenizer)
    prompt, _, reply = text.removesuffix("⟧").partition("⟦")
    assert reply.endswith(stop_token)
    for written in (reply.removesuffix(stop_token), reply):  # a target may keep a token that generation drops
        assert split_calls(Chat(tokenizer), written, written, prompt, tools) == ("", [call])
