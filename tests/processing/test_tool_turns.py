"""What is appended to a sample after its calls, under real chat templates."""

import pytest
from transformers.utils import get_json_schema

from lit_ft import UsageError
from lit_ft.processing.tool_turns import ToolTurns
from tests.data.helpers import with_template
from tests.objectives.grpo.caller import echo

TOOLS = [get_json_schema(echo)]
QUESTION = {"role": "user", "content": "the cat"}
CALLS = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "echo", "arguments": {"text": "moon"}}}],
}
RESULT = {"role": "tool", "name": "echo", "content": "sun"}


def rendered(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize(
    ("template", "stop_token"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("qwen3_5_think", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gptoss", "<|call|>"),
        ("glm4moe", "<|observation|>"),
        ("gemma4", "<|tool_response>"),
    ],
)
def test_a_turn_with_calls_stops_and_goes_on_as_in_the_whole_dialogue(template, stop_token):
    tokenizer = with_template(template)
    turns = ToolTurns(tokenizer)
    stop_id = tokenizer.convert_tokens_to_ids(stop_token)
    assert turns.stop_ids == [stop_id]

    whole = rendered(tokenizer, [QUESTION, CALLS, RESULT])
    [argument_id] = tokenizer.encode("moon", add_special_tokens=False)
    end_of_calls = whole.index(stop_id, whole.index(argument_id))
    assert turns.result_ids([RESULT], stop_id, TOOLS, {}) == whole[end_of_calls + 1 :]


@pytest.mark.parametrize("template", ["qwen3", "llama3_1"])
def test_an_observation_gives_the_tokens_of_the_longer_message(template):
    tokenizer = with_template(template)
    ids = rendered(tokenizer, [{"role": "user", "content": "the c"}])
    edit = ToolTurns(tokenizer).observation_edit([{"role": "user", "content": "the c"}], "at", TOOLS, {})
    assert ids[: -len(edit.removed_ids)] + edit.added_ids == rendered(tokenizer, [QUESTION])


@pytest.mark.parametrize(("template", "defect"), [("smollm2", "doesn't show tools"), ("gptoss", "can be parsed")])
def test_a_template_with_which_tools_cant_be_called_is_refused(template, defect):
    with pytest.raises(UsageError, match=f"{defect}.*Set model.chat_template"):
        ToolTurns(with_template(template)).check()
