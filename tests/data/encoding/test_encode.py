"""Masks under real chat templates, read from the installed `trl` package."""

import json
import re

import pytest
import transformers

from lit_ft import UsageError
from tests import tiny
from tests.conftest import SHARED, SMOLLM
from tests.data.helpers import load, marked, sequences, trained_parts, with_template

# What each template's model writes at the end of a reply.
ENDINGS = {
    "llama3_1": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_training": "<|im_end|>",  # this one has generation markers
    "qwen3_5_think": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "phi3": "<|end|>",
    "mistral": "</s>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseekv3": "<｜end▁of▁sentence｜>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
    "gptoss": "<|return|>",
    "glm4moe": "</s>",
    "smollm2": "<|im_end|>",
    "smolvlm": "<end_of_utterance>",
}
TURNS = [
    ("system", "SYSTEM"),
    ("user", "QUESTION1"),
    ("assistant", "ANSWER1"),
    ("user", "QUESTION2"),
    ("assistant", "ANSWER2"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]


@pytest.mark.parametrize("name", ENDINGS)
def test_each_reply_is_trained_once_after_the_tokens_that_generation_is_given(name):
    tokenizer = with_template(name)
    tokenizer.chat_template = tokenizer.chat_template.replace('strftime_now("%Y-%m-%d")', '"today"')
    parts = trained_parts(marked([{"messages": MESSAGES}], tokenizer))
    assert len(parts) == 2
    for reply, answer in zip(parts, ("ANSWER1", "ANSWER2"), strict=True):
        # Before the answer there may be only what the template has a model write: an empty thought, or a channel.
        pattern = rf"(\s|</?think>|<\|channel\|>final<\|message\|>)*{answer}{re.escape(ENDINGS[name])}"
        assert re.fullmatch(pattern, reply)
    prompts = [
        sequence.input_ids[:index]
        for sequence in sequences(load([{"messages": MESSAGES}], tokenizer))
        for index in range(1, len(sequence.labels))
        if sequence.labels[index] != -100 and sequence.labels[index - 1] == -100
    ]
    template_input = (
        [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
        if name == "smolvlm"
        else MESSAGES
    )
    assert prompts == [
        tokenizer.apply_chat_template(template_input[:n], add_generation_prompt=True)["input_ids"] for n in (2, 4)
    ]
    assert all(prompt.count(tokenizer.bos_token_id) <= 1 for prompt in prompts)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_reasoning_is_trained_although_the_template_drops_it_from_the_history(name):
    messages = [
        {**m, "content": f"<think>\nWHY{m['content'][-1]}\n</think>\n\n{m['content']}"}
        if m["role"] == "assistant"
        else m
        for m in MESSAGES
    ]
    first, second = marked([{"messages": messages}], with_template(name))
    assert re.search("⟦.*WHY1.*ANSWER1.*⟧$", first, re.S) and first.count("<think>") == 1
    assert "WHY1" not in second
    assert re.search("ANSWER1.*⟦.*WHY2.*ANSWER2.*⟧$", second, re.S)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "mistral_medium_3_5", "gptoss", "glm4moe"])
def test_tool_calls_are_trained_and_tool_results_are_not(name):
    tool = {"name": "lookup", "description": "DESCRIPTION", "parameters": {"type": "object", "properties": {}}}
    call = json.dumps({"name": "lookup", "arguments": {"key": "ARGUMENT"}})
    turns = [("human", "QUESTION"), ("function_call", call), ("observation", "RESULT"), ("gpt", "ANSWER")]
    row = {"tools": [tool], "conversations": [{"from": who, "value": text} for who, text in turns]}
    texts = marked([row], with_template(name))
    call, answer = trained_parts(texts)
    assert "lookup" in call and "ARGUMENT" in call and "ANSWER" in answer
    assert all(word in texts[-1] and word not in call + answer for word in ("DESCRIPTION", "QUESTION", "RESULT"))


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "Today Date: 26 Jul 2024"), ("gptoss", "date: 2024-07-26")])
def test_tokens_do_not_depend_on_the_day(name, date):
    assert date in marked([{"messages": MESSAGES}], with_template(name))[0]


def test_a_template_that_would_drop_tools_is_refused():
    with pytest.raises(UsageError, match=r"row 1: .* leaves out the tools.*chat_template=builtin"):
        load([{"messages": MESSAGES, "tools": [{"name": "lookup"}]}], with_template("smollm2"))


def test_a_templates_own_refusal_names_the_row():
    with pytest.raises(UsageError, match=r"row 1: .*template refuses it: System role not supported"):
        load([{"messages": MESSAGES}], with_template("gemma"))


def test_pairs_use_the_models_template_unless_told_not_to():
    row, tokenizer = {"prompt": "hi", "completion": "yo"}, with_template("phi3")
    assert marked([row], tokenizer) == ["<|user|>\nhi<|end|>\n<|assistant|>\n⟦yo<|end|>⟧"]
    assert marked([row], tokenizer, raw_prompts=True) == ["<s>hi⟦yo</s>⟧"]


def test_a_reply_never_merges_with_the_prompts_last_token():
    tokenizer = tiny.tokenizer()
    assert len(tokenizer.tokenize("the cat")) == 2
    [sequence] = sequences(load([{"prompt": "the ", "completion": "cat"}]))
    assert sequence.input_ids == [*tokenizer.encode("the "), *tokenizer.encode("cat", add_special_tokens=False), 1]


def test_a_long_text_is_split_and_each_token_is_trained_once():
    text = " ".join(tiny.WORDS)
    windows = sequences(load([{"text": text}], max_length=6))
    assert max(len(window.input_ids) for window in windows) == 6
    assert [label for w in windows for label in w.labels if label != -100] == [*tiny.tokenizer().encode(text)[1:], 1]


def test_long_rows_are_cut_and_listed_or_skipped_or_refused(capsys):
    rows = [{"prompt": "the", "completion": " cat"}, {"prompt": "the", "completion": " cat sat on a mat"}]
    assert marked(rows, max_length=4) == ["<s>the⟦ cat</s>⟧", "<s>the⟦ cat sat⟧"]
    assert "1 row cut:\n    train row 2: cut from 8 to 4 tokens" in capsys.readouterr().err
    assert len(marked(rows, max_length=4, long_rows="skip")) == 1
    assert "1 row skipped" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"row 2: 8 tokens, and data.max_length is 4"):
        load(rows, max_length=4, long_rows="error", bad_rows="skip")


def test_a_cut_that_would_leave_nothing_to_train_is_refused():
    with pytest.raises(UsageError, match="row 1: the prompt alone fills"):
        load([{"prompt": "the cat sat on a", "completion": " mat"}], max_length=4)


@pytest.mark.shared
@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        "chat/drone_training.jsonl",
        "chat/dummy_conversation.json",
        "chat/glaive_toolcall_en_demo.json",
        "chat/glaive_toolcall_zh_demo.json",
        "chat/toy_chat_fine_tuning.jsonl",
        "instructions/alpaca_en_demo.json",
    ],
)
@pytest.mark.slow
def test_public_files_train_exactly_their_replies(name):
    text = (SHARED / name).read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]
    expected = []
    for row in rows:
        for turn in (
            row.get("messages") or row.get("conversations") or [{"role": "assistant", "content": row["output"]}]
        ):
            if turn.get("tool_calls") or turn.get("from") == "function_call":
                expected.append("call")
            elif turn.get("role", turn.get("from")) in ("assistant", "gpt"):
                expected.append(turn.get("content", turn.get("value")) + "<|endoftext|>")
    parts = trained_parts(marked(SHARED / name, transformers.AutoTokenizer.from_pretrained(SMOLLM)))
    assert ["call" if reply.startswith('<tool_call>{"name"') else reply for reply in parts] == expected
