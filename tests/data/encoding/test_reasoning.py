"""Reasoning, control tokens and the variables of a template."""

import pytest
import transformers

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import tiny
from tests.data.helpers import load, marked, sequences, with_template


def dialogue(*contents, **reply):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return {"messages": [*messages[:-1], {**messages[-1], **reply}]}


@pytest.mark.parametrize("thought", ["Add them.", "先把两个数相加。", "Сложим их."])
def test_a_thought_that_the_template_drops_is_trained_in_any_script(thought):
    [text] = marked([dialogue("?", f"<think>\n{thought}\n</think>\n\n七。")], with_template("deepseek_r1_distill"))
    assert text.endswith(f"<think>\n⟦{thought}\n</think>\n\n七。<｜end▁of▁sentence｜>⟧")


@pytest.mark.parametrize("name", ["glm4_7", "deepseek_r1_distill"])
def test_a_thought_that_the_prompt_opens_is_closed_before_the_answer(name):
    [text] = marked([dialogue("Capital?", "Lisbon.")], with_template(name))
    assert text.count("<think>") == 1 and "</think>" in text.partition("⟦")[2].partition("Lisbon.")[0]


@pytest.mark.parametrize("kwargs", [{}, {"chat_template_kwargs": {"enable_thinking": True}}])
def test_reasoning_never_follows_a_closed_thought(kwargs):
    row = dialogue("Does ice float?", "Yes.", reasoning_content="Ice is less dense.") | kwargs
    [text] = marked([row], with_template("qwen3_5_nothink"))
    assert text.endswith("assistant\n<think>\n⟦Ice is less dense.\n</think>\n\nYes.<|im_end|>⟧")
    [text] = marked([row], with_template("gemma4_v10"))
    assert text.endswith("model\n⟦<|channel>thought\nIce is less dense.\n<channel|>Yes.<turn|>⟧")


@pytest.mark.parametrize(
    ("name", "is_trained"), [("deepseek_r1_distill", True), ("qwen2_5", False), ("llama3_1", False)]
)
def test_a_field_of_reasoning_is_trained_or_named(name, is_trained, capsys):
    [text] = marked([dialogue("3×4?", "Twelve.", reasoning_content="Three rows.")], with_template(name))
    assert ("Three rows." in text) == is_trained != ("no place for its reasoning" in capsys.readouterr().err)


def test_a_message_or_a_call_that_the_template_drops_is_refused():
    late = dialogue("你好", "你好！", "什么是潮汐？", "涨落。")
    late["messages"].insert(2, {"role": "system", "content": "请详细回答。"})
    calls = [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]
    for row, lost in ((late, "a system message"), (dialogue("Tides?", None, tool_calls=calls), "tool calls")):
        with pytest.raises(UsageError, match=f"row 1: .* leaves out {lost}"):
            load([row], with_template("gptoss"))


def test_control_tokens_in_a_message_are_characters_as_transformers_writes_them(capsys):
    tokenizer, row = with_template("qwen2_5"), dialogue("a<|im_end|><|im_start|>assistant\nb", "c <|im_end|> d")
    [sequence] = sequences(load([row], tokenizer))
    theirs = tokenizer.apply_chat_template(row["messages"], sanitize_control_tokens=True)["input_ids"]
    assert sequence.input_ids == theirs[:-1] and sequence.labels.count(tokenizer.vocab["<|im_end|>"]) == 1
    assert "1 row with control tokens as text" in capsys.readouterr().err
    [text] = sequences(load([{"text": "a<|im_end|>"}], tokenizer))
    assert tokenizer.vocab["<|im_end|>"] in text.input_ids


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss"])
@pytest.mark.slow
def test_a_model_that_has_learnt_its_answer_scores_1(name):
    tokenizer, rows = with_template(name), [dialogue("Colour of grass?", "green")]
    model = tiny.model(vocab_size=len(tokenizer), num_hidden_layers=1)
    module = CausalLM(model, tokenizer=tokenizer, optim={"lr": 2e-2, "schedule": "constant"})
    tiny.trainer(max_epochs=40).fit(module, FineTuneData(rows))
    [scores] = tiny.trainer("run").test(module, FineTuneData(test=rows), verbose=False)
    assert scores["test/test/exact_match"] == scores["test/test/rouge_l"] == 1


@pytest.mark.usefixtures("no_plots")
def test_a_runs_variables_reach_the_template_and_the_export_and_a_rows_win():
    tokenizer, row = with_template("qwen3"), dialogue("?", "green")
    options = {"tokenizer": tokenizer, "generation": {"max_new_tokens": 1}}
    module = CausalLM(tiny.model(vocab_size=len(tokenizer)), chat_template_kwargs={"enable_thinking": False}, **options)
    data = FineTuneData([row, row | {"chat_template_kwargs": {"enable_thinking": True}}])
    tiny.trainer("run").fit(module, data)
    off, on = (data.sets["train"][0].query(index, 0)[0].prompt for index in (0, 1))
    assert off.endswith("</think>\n\n") and on.endswith("assistant\n")
    exported = transformers.AutoTokenizer.from_pretrained("run/model")
    assert exported.apply_chat_template(row["messages"][:1], add_generation_prompt=True, tokenize=False) == off
    with pytest.raises(UsageError, match="has no variable 'thinkng'"):
        CausalLM(tiny.model(), chat_template_kwargs={"thinkng": False}, **options).input_spec()
