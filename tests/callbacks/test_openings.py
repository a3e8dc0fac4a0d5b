"""How a chat model's answers begin: `-c keep` holds that, and `Drift` measures it."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

from lit_ft import EWC, CausalLM, Checkpoints, Drift, FineTuneData, LwF, UsageError, run_sequence
from lit_ft.callbacks import drift as drift_module
from lit_ft.callbacks import lwf
from lit_ft.callbacks.drift_prompts import SHORT_QUESTIONS
from lit_ft.data.task_turns import sample_turns
from lit_ft.reporting import report, summary
from lit_ft.reporting.history import History
from tests import reference, tiny
from tests.callbacks.test_keeping import SHORT, few_rows  # noqa: F401
from tests.modules.test_lightning import loader
from tests.objectives import plain
from tests.objectives.grpo.helpers import LR, SGD
from tests.training.helpers import KillAt, Killed, history

ROWS = tiny.rows(8, longest=2)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny.save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    monkeypatch.setattr(lwf, "_MEMORY_STEPS", 2)


def keep(reference="self:questions"):
    return LwF(3, 1, reference, examples_per_step=1)


def fit(model, folder, *callbacks, options=None, accumulation=1, **data):
    module = CausalLM(model, optim=SGD, **SHORT, **(options or {}))
    data = FineTuneData(ROWS, batch_size=2 // accumulation, shuffle=False, **data)
    trainer = tiny.trainer(folder, callbacks=list(callbacks), accumulate_grad_batches=accumulation)
    trainer.fit(module, data, ckpt_path="last")
    return module, data


def logits_at_labels(model, sequence):
    return model(torch.tensor([sequence.input_ids])).logits[0, :-1][torch.tensor(sequence.labels[1:]) != -100]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_kept_run_equals_a_plain_loop_that_weighs_the_first_tokens_most(chat):
    module, data = fit(chat, "run", keep())
    [task], [openings] = data.sets["train"], data.streams["reference"].sets
    model = reference.load(chat)
    teacher, start = copy.deepcopy(model), reference.trained(model)

    recent, factors = [0.5], []

    def loss(step):
        rows = [task.group(index)[0] for index in (2 * step, 2 * step + 1)]
        labels = torch.tensor([label for row in rows for label in row.labels if label != -100])
        task_loss = torch.nn.functional.cross_entropy(torch.cat([logits_at_labels(model, row) for row in rows]), labels)
        by_question = [
            plain.divergences("forward", logits_at_labels(model, sequence), logits_at_labels(teacher, sequence))
            for sequence in openings.group(step)
        ]
        weights = torch.cat([1 / torch.arange(1, len(values) + 1) for values in by_question])
        divergence = torch.cat(by_question) @ weights / weights.sum()
        factors.append(min(max(1.5 * (recent[-1] / 0.25) ** 2, 0.1), 1.5))
        recent.append((recent[-1] + min(divergence.item(), 1)) / 2)
        return task_loss + 3 * factors[-1] * divergence

    plain.train(model, range(4), loss, LR)
    assert 0.1 < min(factors) < 1.5
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4
    divided, _ = fit(chat, "divided", keep(), options={"packing": False, "pass_tokens": 20}, accumulation=2)
    assert tiny.update_error(start, tiny.weights(divided), reference.trained(model)) < 1e-4

    questions = tiny.read_jsonl("run/self_questions.jsonl")
    for number in range(len(openings)):
        long, short, after_turn = (module.tokenizer.decode(sequence.input_ids) for sequence in openings.group(number))
        assert long.count("<s>user: ") == short.count("<s>user: ") == 1
        turns = [f"<s>user: {row['prompt']}</s><s>assistant: {row['completion']}</s><s>user: " for row in ROWS]
        assert any(after_turn.startswith(turn + row["question"]) for turn in turns for row in questions)


@pytest.mark.parametrize("began_with", ["self:questions", "self"])
@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_run_resumes_under_the_recipe_on_the_rows_that_it_began_with(chat, began_with):
    fit(chat, "whole", keep(began_with))
    with pytest.raises(Killed):
        fit(chat, "run", keep(began_with), Checkpoints(every_steps=1), KillAt(2))
    fit(chat, "run", keep(), cache_dir="empty")
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("whole")) == 0


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_a_sequence_that_began_on_whole_answers_goes_on_with_them(chat):
    tasks = [tiny.write_task(name, seed, count=2) for seed, name in enumerate("ab")]
    options = {"accelerator": "cpu", "default_root_dir": "run", "enable_progress_bar": False}
    run_sequence(CausalLM(chat, **SHORT), FineTuneData(), tasks[:1], callbacks=[keep("self")], **options)
    run_sequence(CausalLM(chat, **SHORT), FineTuneData(), tasks, callbacks=[keep()], **options)
    assert [path.name for path in Path("run/tasks/2-b").glob("self*")] == ["self.jsonl"]


@pytest.mark.usefixtures("no_plots")
def test_the_questions_are_refused_where_their_answers_would_be_trained_on(chat):
    for callbacks, data in [([EWC(reference="self:questions")], {}), ([], {"replay": "self:questions"})]:
        with pytest.raises(UsageError, match="has no answers to train on"):
            fit(chat, "run", *callbacks, **data)
        shutil.rmtree("run", ignore_errors=True)


def test_plan_counts_what_the_model_writes(chat, cli):
    options = ["-c", "keep", f"--model.pretrained={chat}", f"--data.train={tiny.write_jsonl('rows.jsonl', ROWS)}"]
    assert json.loads(cli("plan", *options, "--json")[1])["written_tokens"] == 8 * 4 + 2 * 6 + 6 * 2


def test_a_turn_is_the_last_exchange_without_its_system_message_or_its_middle(chat):
    long_request = "the" + " cat" * 200 + " moon"
    roles = ["system", "user", "assistant", "user", "assistant"]
    texts = ["one", "two", "three", long_request, "sun"]
    data = FineTuneData([{"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}])
    data.load(CausalLM(chat), ("train",))
    shortened = "the" + " cat" * 47 + " … " + " cat" * 47 + " moon"
    assert sample_turns(data.sets["train"], data.spec.tokenizer, 3, 0) == [
        [{"role": "user", "content": shortened}, {"role": "assistant", "content": "sun"}]
    ]


@pytest.mark.slow
def test_drift_at_the_first_token_is_plain_transformers_and_the_report_shows_what_changed_most(chat, monkeypatch):
    monkeypatch.setattr(drift_module, "_KEPT_TOKENS", len(tiny.tokenizer()))
    drift = Drift()
    module, _ = fit(chat, "run", drift, options={"pass_tokens": 200})
    models = reference.load("run/model"), reference.load(chat)

    by_question = {}
    for row in drift.state_dict()["questions"]:
        dialogue = [*row["turn"], {"role": "user", "content": row["text"]}]
        ids = module.tokenizer.apply_chat_template(dialogue, add_generation_prompt=True, return_tensors="pt")
        logits = (model(ids["input_ids"]).logits[0, -1:] for model in models)
        by_question[row["text"], bool(row["turn"])] = plain.divergences("forward", *logits).item()

    found = json.loads(Path("run/run.json").read_text())["drift"]
    for name, has_turn in (("opening", False), ("after_task", True)):
        expected = sum(by_question[text, has_turn] for text in SHORT_QUESTIONS) / len(SHORT_QUESTIONS)
        assert found[name] == pytest.approx(expected, rel=1e-3) == history("run")[-1][f"val/drift_{name}"]

    shown = {(sample["prompt"], bool(sample["turn"])) for sample in found["samples"]}
    hidden = [value for key, value in by_question.items() if key not in shown]
    assert len(shown) == 6 and all(by_question[key] >= max(hidden) for key in shown & by_question.keys())
    report.write_report(Path("run"))
    assert "changed most" in Path("run/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_without_turns_of_a_task_only_fresh_questions_are_asked(chat):
    trainer = tiny.trainer(callbacks=[Drift()])
    trainer.fit(CausalLM(chat, **SHORT), loader(ROWS))
    found = trainer.lit_ft_run.findings["drift"]
    assert found["opening"] > 0 and "after_task" not in found


def test_an_answer_opens_after_the_tokens_that_the_model_is_certain_of():
    likeliest = torch.tensor([1.0, 0.995, 0.6, 1.0, 0.5, 1.0, 1.0, 1.0])[:, None].log()
    probe = drift_module._Probe([[1]] * 3, [[5, 6, 7], [8], [9]], likeliest, torch.arange(8)[:, None]).openings()
    assert probe.answers == [[5, 6], [], [9]] and probe.ids.flatten().tolist() == [0, 1, 2, 4, 6, 7]


@pytest.mark.parametrize(
    ("drift", "warns"),
    [
        ({"value": 0.036, "opening": 0.96, "after_task": 0.1}, True),
        ({"value": 0.036, "opening": 0.1, "after_task": 1.09}, True),
        ({"value": 0.2, "opening": 0.1, "after_task": 0.1}, True),
        ({"value": 0.036, "opening": 0.15, "after_task": 0.3}, False),
        ({"value": 0.036}, False),
    ],
)
def test_the_summary_warns_on_the_worst_figure(drift, warns):
    [sentence] = summary.findings(Path(), {"drift": drift}, History(), [])
    assert sentence.startswith("Warning") == warns
