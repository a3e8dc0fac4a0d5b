"""What a user sees of GRPO before, during and after a run."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.common.console import escape_control_characters
from lit_ft.generation.vllm import client
from lit_ft.models.source import ModelSource
from lit_ft.modules import previewing
from tests import tiny
from tests.objectives.grpo.helpers import PROMPTS, fit, objective
from tests.objectives.grpo.rewards import Recorded, graded, sparse
from tests.reporting.test_report import Page


@pytest.fixture
def no_weights(monkeypatch):
    """Fail the test if it reads a model's weights."""
    read_model = ModelSource.model

    def only_skeletons(source, dtype, placement):
        assert placement is None
        return read_model(source, dtype, placement)

    monkeypatch.setattr(ModelSource, "model", only_skeletons)


@pytest.mark.slow
def test_a_preview_shows_a_groups_rewards_by_function_and_keeps_no_weights(talker):
    first, second = Recorded(), Recorded(graded)
    module = CausalLM(talker, lora={}, objective=objective([first, second], reward_weights=[1, 10], beta=0.1))
    random_state = torch.get_rng_state()
    text = FineTuneData(PROMPTS).preview(module).text()

    [call], [other_call] = first.calls, second.calls
    assert call["id"] == ["r0"] * 4 and call["trainer_state"].global_step == 0
    for ids, value, other in zip(call["completion_ids"], call["rewards"], other_call["rewards"], strict=True):
        heading = f"── reward {value + 10 * (other or 0):g} (Recorded {value:g}, Recorded_2 {other})"
        assert heading in text and f"⟦{escape_control_characters(tiny.tokenizer().decode(ids))}⟧" in text
    assert "The rewards differ" in text
    assert not module.is_loaded and torch.equal(torch.get_rng_state(), random_state)


def test_a_preview_draws_the_samples_that_validation_would(talker):
    reward = Recorded()
    module = CausalLM(talker, objective=objective(reward, temperature=0.7))
    data = FineTuneData(val=PROMPTS[:1])
    with patch.object(previewing, "has_native_bf16", return_value=False):
        data.preview(module)
    tiny.trainer().validate(module, data, verbose=False)

    previewed, validated = reward.calls
    assert previewed["completion_ids"] == validated["completion_ids"]


def test_a_preview_explains_a_group_without_signal_and_escapes_its_text(talker):
    def constant(completions, log_extra):
        log_extra("note", ["<b>\x1b"] * len(completions))
        return [0] * len(completions)

    preview = FineTuneData(PROMPTS).preview(CausalLM(talker, objective=objective(constant, max_completion_length=30)))
    assert "This group has no signal" in preview.text() and "partial credit" in preview.text()
    assert "note: &lt;b&gt;\\x1b" in preview._repr_html_()


def test_a_preview_samples_from_a_loaded_models_present_weights(talker):
    reward = Recorded()
    module = CausalLM(talker, objective=objective(reward))
    with torch.no_grad():
        module.model.lm_head.weight[module.tokenizer.eos_token_id] *= 100
    FineTuneData(PROMPTS).preview(module)
    assert reward.calls[0]["completion_ids"] == [[module.tokenizer.eos_token_id]] * 4


def test_a_preview_needs_no_server(talker):
    module = CausalLM(talker, lora={}, objective=objective(sparse, server="http://localhost:8000"))
    with patch.object(client, "VllmClient", side_effect=AssertionError):
        assert "4 samples of r0" in FineTuneData(PROMPTS).preview(module).text()


def test_a_preview_of_a_model_too_large_for_this_machine_reads_no_weights(talker, no_weights):
    module = CausalLM(talker, config={"intermediate_size": 2**36}, objective=objective(sparse))
    text = FineTuneData(PROMPTS).preview(module).text()
    assert PROMPTS[0]["prompt"] in text and "no samples\nThe model needs about" in text

    with pytest.raises(UsageError, match="no row has one"):
        FineTuneData(PROMPTS).preview(module.changed(objective=objective("exact_match")))


def test_a_preview_says_why_a_model_cant_be_loaded(talker):
    folder = shutil.copytree(talker, "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    text = FineTuneData(PROMPTS).preview(CausalLM(folder, objective=objective(sparse))).text()
    assert PROMPTS[0]["prompt"] in text and "no samples\nmodel.pretrained: can't load" in text


@pytest.mark.slow
def test_the_preview_command_samples_unless_it_prints_json(talker, cli, request):
    options = ["-c", "grpo", "--model.pretrained", talker, "--data.train", tiny.write_jsonl("rows.jsonl", tiny.rows(2))]
    options += ["--model.objective.reward_funcs=rouge_l", "--model.objective.max_completion_length=3"]
    output = cli("preview", *options, "--trainer.devices=8")[1]
    assert f"══ 8 samples of r0\ntarget: {tiny.rows(1)[0]['completion']}" in output and "(rouge_l " in output

    request.getfixturevalue("no_weights")
    assert [json.loads(line)["id"] for line in cli("preview", *options, "--json")[1].splitlines()] == ["r0", "r1"]


@pytest.mark.slow
def test_a_run_reports_its_reward_and_its_groups_also_while_it_goes_on(talker, caplog):
    live_groups = []

    class Watch(Callback):
        def on_train_batch_start(self, *_):
            live_groups.append(json.loads(Path("run/run.json").read_text())["groups"])

    def rare(id, **kwargs):
        return [float(name == "r0" and index % 2) for index, name in enumerate(id)]

    fit(talker, objective(rare), folder="run", data={"val": PROMPTS[:1], "shuffle": False}, callbacks=[Watch()])
    assert [len(groups) for groups in live_groups] == [0, 3]

    page = Page("run/report.html")
    for text in (page.text, caplog.text, Path("run/model/README.md").read_text()):
        assert "The training reward went from 0.167 to 0," in text and "83% of the groups had no signal" in text
        assert " loss " not in text.partition("Config")[0]
    assert "Groups at the start" in page.text and "Groups after 1 step\n" in page.text
    titles = [attributes["alt"] for tag, attributes in page.tags if tag == "img"]
    assert titles[0].startswith("Reward") and not any("Loss" in title for title in titles)
