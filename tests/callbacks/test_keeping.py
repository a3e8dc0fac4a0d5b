"""Self-generated data, the drift check, and blending."""

import json
from pathlib import Path

import pytest
import torch

from lit_ft import EWC, CausalLM, Checkpoints, Drift, FineTuneData, LwF, UsageError
from lit_ft.generation import self_generated
from lit_ft.generation.questions import QuestionSizes
from tests import reference, tiny
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS, SHORT = tiny.rows(8), {"generation": {"max_new_tokens": 1}}


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setitem(self_generated._SIZES, "small", (16, 6))
    monkeypatch.setattr(self_generated, "_QUESTION_TOKENS", 4)
    monkeypatch.setitem(self_generated._QUESTION_SIZES, "small", QuestionSizes(8, 4, 2, 6, 2))


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.slow
def test_self_is_seeded_kept_with_the_run_and_not_trained_to_end_where_it_was_cut(is_chat, tmp_path):
    folder = tiny.save("llama", "base")
    tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE if is_chat else None).save_pretrained(folder)
    for name in "ab":
        data = FineTuneData(ROWS, val="self", replay="self", cache_dir=tmp_path / f"cache_{name}")
        tiny.trainer(name).fit(CausalLM(folder, lora={"r": 2} if name == "a" else None, **SHORT), data)
    rows, held_out = tiny.read_jsonl("a/self.jsonl"), tiny.read_jsonl("a/self_held_out.jsonl")
    assert rows == tiny.read_jsonl("b/self.jsonl") and len({json.dumps(row) for row in rows + held_out}) > 40
    assert all(("messages" if is_chat else "text") in row for row in rows)
    [replay] = data.sets["replay"]
    ends = [replay.group(index)[0].labels[-1] == 1 for index in range(len(replay))]
    assert ends == [row["finish_reason"] == "stop" for row in rows] and not all(ends)


def test_the_starting_model_answers_a_reference_of_prompts(llama):
    prompts = tiny.write_jsonl("asked.jsonl", [{"prompt": row["prompt"]} for row in ROWS])
    module = CausalLM(llama, optim={"lr": 0.01}, **SHORT)
    tiny.trainer("run", max_epochs=2, callbacks=[LwF(reference=prompts)]).fit(module, FineTuneData(ROWS))
    assert [row["prompt"] for row in tiny.read_jsonl("run/asked_answered.jsonl")] == [row["prompt"] for row in ROWS]
    assert history("run")[1]["train/lwf"] == pytest.approx(0, abs=1e-6) and history("run")[2]["train/lwf"] > 0.01


@pytest.mark.slow
def test_drift_is_the_divergence_and_changes_nothing_else(llama):
    def fit(folder, *callbacks):
        module = CausalLM(llama, lora={"r": 2, "dropout": 0.3}, optim={"lr": 0.02}, **SHORT)
        data = FineTuneData(ROWS, val=ROWS[:2], batch_size=2)
        tiny.trainer(folder, callbacks=[Checkpoints(every_steps=1), *callbacks]).fit(module, data, ckpt_path="last")
        return tiny.exported(folder)

    with pytest.raises(Killed):
        fit("watched", Drift(), KillAt(2))
    drift = Drift()
    assert tiny.largest_difference(fit("watched", drift), fit("plain")) == 0
    assert [{k: v for k, v in row.items() if k != "val/drift"} for row in history("watched")] == history("plain")
    values, models = [], (reference.load(llama), reference.load("watched/model"))
    for prompt, answer in zip(drift._start["prompts"], drift._start["answers"], strict=True):
        ids = torch.tensor([prompt + answer])
        p, q = (model.eval()(ids).logits[0, len(prompt) - 1 :].detach().log_softmax(-1) for model in models)
        values += (p.exp() * (p - q)).sum(-1).tolist()
    exact = sum(values) / len(values)  # a random model is flat, so its likeliest tokens hold little of the mass
    assert 0.2 * exact < history("watched")[-1]["val/drift"] <= exact


@pytest.mark.slow
def test_the_summary_warns_of_a_plain_run_and_not_of_a_kept_one(llama, cli, caplog):
    options = [
        f"--model.pretrained={llama}",
        f"--data.train={tiny.write_jsonl('a.jsonl', ROWS)}",
        "--model.optim.lr=0.01",
    ]
    options += ["--trainer.max_epochs=20", "--trainer.precision=32-true", "--model.generation.max_new_tokens=1"]
    assert "-c keep" in cli("fit", *options, "--trainer.default_root_dir=plain")[2]
    assert (
        "General behaviour is close"
        in cli(
            "fit", "-c", "keep", *options, "--trainer.callbacks.strength=30", "--trainer.callbacks.examples_per_step=16"
        )[2]
    )


@pytest.mark.parametrize(("lora", "merge"), [(None, []), ({"r": 2}, []), ({"r": 2}, ["--merge"])])
@pytest.mark.slow
def test_a_blend_is_the_start_plus_a_share_of_the_change(llama, cli, lora, merge):
    def whole(folder):
        model = reference.load(folder)
        for layer in [module for module in model.modules() if hasattr(module, "lora_A")]:
            layer.merge()
        return {n.replace(".base_layer", ""): p.detach() for n, p in model.named_parameters() if "lora_" not in n}

    tiny.trainer("run").fit(CausalLM(llama, lora=lora, optim={"lr": 0.05}, **SHORT), FineTuneData(ROWS, batch_size=4))
    assert cli("export", "run", "blend", "--blend=0.3", *merge)[0] == 0
    start, final = whole(llama), whole("run/model")
    assert tiny.update_error(start, whole("blend"), {n: start[n].lerp(final[n], 0.3) for n in start}) < 1e-4


def test_an_unstable_ewc_stops_the_run_and_says_why(llama):
    module = CausalLM(llama, optim={"name": "sgd", "lr": 0.1, "schedule": "constant"})
    with pytest.raises(UsageError, match="EWC is unstable"):
        tiny.trainer("run", max_epochs=12, callbacks=[EWC(reference=ROWS)]).fit(module, FineTuneData(ROWS))
    assert not Path("run/model").exists()


@pytest.mark.slow
def test_one_models_rows_never_become_anothers(llama, saved):
    def rows(model, folder):
        tiny.trainer(folder).fit(CausalLM(model, **SHORT), FineTuneData(ROWS, replay="self", cache_dir="cache"))
        return tiny.read_jsonl(f"{folder}/self.jsonl")

    first = rows(llama, "first")
    with pytest.raises(UsageError, match="already holds a run"):
        rows(saved("gpt2"), "first")
    assert rows(saved("gpt2"), "second") != first
