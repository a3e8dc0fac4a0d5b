"""`-c recover`: the original model teaches on general prompts, and the trained one on the task's."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch

from lit_ft import CausalLM, Checkpoints, Drift, FineTuneData, Recover, UsageError
from lit_ft.compute import head
from tests import reference, tiny
from tests.callbacks.test_keeping import few_rows  # noqa: F401
from tests.objectives import plain
from tests.objectives.grpo.helpers import LR, SGD
from tests.objectives.test_on_policy import PROMPTS, ROWS, SHORT, samples  # noqa: F401
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
GENERAL = [{"id": f"general {row['id']}", "prompt": row["prompt"]} for row in tiny.rows(5, seed=3)]


def fit(model, folder=None, callbacks=(), original=None, accumulation=1, options=None, **data):
    objective = Recover(original, max_completion_length=3, general_length=5)
    module = CausalLM(model, objective=objective, optim=SGD, **SHORT, **(options or {}))
    data = {"replay": GENERAL, "replay_share": 0.5, "batch_size": 4 // accumulation, **data}
    trainer = tiny.trainer(folder, accumulate_grad_batches=accumulation, callbacks=list(callbacks) or None)
    trainer.fit(module, FineTuneData(ROWS[:6], **data), ckpt_path=folder and "last")
    return module


@pytest.mark.parametrize("is_adapter", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_updates_equal_a_plain_loops_with_two_teachers(llama, samples, monkeypatch, is_adapter):  # noqa: F811
    monkeypatch.setitem(head._CHUNK_LOGITS, "cpu", 3 * len(tiny.tokenizer()))  # chunks that cut across the teachers
    original = reference.load(llama)
    if is_adapter:
        module = fit(tiny.save_adapter(llama, "adapter"))
        model = peft.PeftModel.from_pretrained(copy.deepcopy(original), "adapter", is_trainable=True)
    else:
        trained_folder = tiny.save("llama", "trained", initializer_range=0.15)
        module = fit(trained_folder, original=llama, accumulation=2, options={"pass_tokens": 20})
        model = reference.load(trained_folder)
    trained, start = copy.deepcopy(model), reference.trained(model)

    def loss(sequences):
        total = 0
        for sequence in sequences:
            is_general = sequence.id.startswith("general")
            ids, positions = torch.tensor([sequence.input_ids]), torch.tensor(sequence.labels[1:]) != -100
            assert positions.sum() <= (5 if is_general else 3)
            teacher = original if is_general else trained
            values = plain.divergences("forward", *(each(ids).logits[0, :-1][positions] for each in (model, teacher)))
            weights = 1 / torch.arange(1, len(values) + 1)
            total += values @ weights / weights.sum()
        return total / len(sequences)

    assert [sum(sequence.id.startswith("general") for sequence in step) for step in samples] == [2, 2, 2]
    plain.train(model, samples, loss, LR)
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


@pytest.mark.slow
def test_drift_is_measured_from_the_original_and_a_resumed_run_is_the_unbroken_one(llama):
    adapter, watched = tiny.save_adapter(llama, "adapter"), lambda: [Drift(), Checkpoints(every_steps=1)]
    fit(adapter, "plain", val=PROMPTS[6:])
    with pytest.raises(Killed):
        fit(adapter, "run", [*watched(), KillAt(2)], val=PROMPTS[6:])
    fit(adapter, "run", watched(), val=PROMPTS[6:])
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("plain")) == 0

    start, *_, final = history("run")
    assert start["val/drift"] > final["val/drift"] > 0 and start["val/loss"] > final["val/loss"]
    assert "from the original model" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.slow
def test_the_recipe_has_the_original_write_the_prompts_and_brings_the_model_back(cli, is_chat):
    base = tiny.save_chat_model("base") if is_chat else tiny.save("llama", "base")
    common = [f"--data.train={tiny.write_jsonl('task.jsonl', ROWS)}", "--model.generation.max_new_tokens=1"]
    common += ["--trainer.precision=32-true", "--model.optim.lr=0.03"]
    first = ["-c", "lora", f"--model.pretrained={base}", "--trainer.max_epochs=10", *common]
    assert "-c recover" in cli("fit", *first, "--trainer.default_root_dir=plain")[2]
    assert cli("fit", *first, "-c", "keep", "--trainer.max_steps=1", "--trainer.default_root_dir=kept")[0] == 0

    lengths = ["--model.objective.max_completion_length=3", "--model.objective.general_length=6"]
    second = ["-c", "recover", "--model.pretrained=plain", *lengths, *common, "--trainer.max_steps=15"]
    second += ["--model.optim.lr=0.01", "--data.replay_share=0.9"]  # a random model can't tell the two kinds apart
    assert cli("plan", *second)[0] == 0
    status, _, messages = cli("fit", *second, "--trainer.default_root_dir=back", "--data.cache_dir=other")
    assert status == 0 and "original model's" in messages, messages

    name = "self_questions.jsonl" if is_chat else "self.jsonl"
    assert tiny.read_jsonl(f"back/{name}") == tiny.read_jsonl(f"kept/{name}")
    before, after = (json.loads(Path(run, "run.json").read_text())["drift"]["value"] for run in ("plain", "back"))
    assert after < 0.9 * before


def test_a_model_without_an_original_or_data_without_general_prompts_is_refused(llama):
    with pytest.raises(UsageError, match=r"set model\.objective\.original"):
        fit(llama)
    with pytest.raises(UsageError, match=r"general prompts from data\.replay"):
        fit(tiny.save_adapter(llama, "adapter"), replay=None, replay_share=None)
