"""Distillation on the student's own answers, and from its own base."""

import copy
import gc
import json
import weakref
from functools import partial

import peft
import pytest
import torch

from lit_ft import CausalLM, Distill, FineTuneData, UsageError
from lit_ft.compute import frozen
from lit_ft.objectives.on_policy import Student
from tests import reference, tiny
from tests.objectives import plain
from tests.objectives.grpo.helpers import LR, SGD, save_talker
from tests.training.helpers import history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = tiny.rows(8)
PROMPTS = [{"id": row["id"], "prompt": row["prompt"]} for row in ROWS]
SHORT = {"generation": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return str(save_talker(tmp_path_factory.mktemp("talker")))


@pytest.fixture
def samples(monkeypatch):
    """Return a list that gets the sequences of each call of the student's sampler."""
    calls, answer = [], Student.answer

    def recorded(self, prompts):
        calls.append(answer(self, prompts))
        return calls[-1]

    monkeypatch.setattr(Student, "answer", recorded)
    return calls


def fit(student, objective, rows, folder=None, accumulation=1, model=None, **data):
    module = CausalLM(student, objective=objective, optim=SGD, **SHORT, **(model or {}))
    datamodule = FineTuneData(rows, batch_size=4 // accumulation, shuffle=False, **data)
    tiny.trainer(folder, accumulate_grad_batches=accumulation).fit(module, datamodule)
    return module


def plain_loss(divergence, model, teacher, step):
    """Return the loss of a step's rows, of which those that have a sample are trained on that instead."""
    rows, sampled = step
    by_id = {sequence.id: sequence for sequence in sampled}
    total, tokens = 0, 0
    for row in rows:
        ids, labels = reference.encode(tiny.tokenizer(), row)
        if sample := by_id.get(row["id"]):
            prompt_length = int((labels == -100).sum())
            assert sample.input_ids[:prompt_length] == ids[0, :prompt_length].tolist()
            ids = torch.tensor([sample.input_ids])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompt_length, -100)
        trained = labels[0, 1:] != -100
        logits, wanted = (each(input_ids=ids).logits[0, :-1][trained] for each in (model, teacher))
        total += 0.7 * plain.divergences(divergence, logits, wanted, heat=1.5).sum()
        if not sample:
            total += 0.3 * torch.nn.functional.cross_entropy(logits, labels[0, 1:][trained], reduction="sum")
        tokens += int(trained.sum())
    return total / tokens


@pytest.mark.parametrize(
    ("divergence", "share", "rows"),
    [
        ("reverse", 1, PROMPTS),
        pytest.param("jsd", 1, ROWS, marks=pytest.mark.slow),
        pytest.param("forward", 0.5, ROWS, marks=pytest.mark.slow),
    ],
)
def test_updates_equal_a_plain_loops_however_a_step_is_divided(talker, saved, samples, divergence, share, rows):
    objective = partial(Distill, saved("gemma2"), divergence, 0.7, 1.5, on_policy=share, max_completion_length=5)
    module = fit(talker, objective(), rows)
    assert [len(sampled) for sampled in samples] == [4 * share] * 2
    endings = {sequence.labels[-1] == tiny.tokenizer().eos_token_id for sampled in samples for sequence in sampled}
    assert share < 1 or endings == {True, False}

    model = reference.load(talker)
    start = reference.trained(model)
    loss = partial(plain_loss, divergence, model, reference.load(saved("gemma2")))
    plain.train(model, list(zip([ROWS[:4], ROWS[4:]], samples, strict=True)), loss, LR)
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4

    divided = fit(talker, objective(), rows, accumulation=4, model={"packing": False, "pass_tokens": 20})
    assert tiny.update_error(start, tiny.weights(divided), reference.trained(model)) < 1e-4


def test_a_share_of_less_than_a_row_a_step_holds_over_the_run(talker, llama, samples):
    fit(talker, Distill(llama, on_policy=0.1, max_completion_length=2), ROWS * 3, max_length=20)
    assert sum(map(len, samples)) == 2
    assert all(len(sequence.input_ids) <= 20 for sampled in samples for sequence in sampled)


def test_a_dialogue_is_answered_at_its_last_reply_and_a_text_from_its_middle(talker, llama, samples):
    ids = list(range(5, 15))
    rows = [{"input_ids": ids, "labels": [-100, -100, 7, 8, -100, -100, -100, 12, 13, 14]}, {"input_ids": ids}]
    fit(talker, Distill(llama, on_policy=0.99, max_completion_length=1), rows)
    assert sorted(sequence.input_ids[:-1] for sequence in samples[0]) == [ids[:5], ids[:7]]


@pytest.mark.slow
def test_validation_is_the_divergence_on_samples_and_the_lengths_are_logged(talker, llama, samples):
    fit(talker, Distill(llama, "reverse", on_policy=1, max_completion_length=5), PROMPTS, "run", val=PROMPTS[:3])
    student, teacher = reference.load(talker), reference.load(llama)
    values = []
    for sequence in samples[0]:
        ids, trained = torch.tensor([sequence.input_ids]), torch.tensor(sequence.labels[1:]) != -100
        values += plain.divergences("reverse", *(each(ids).logits[0, :-1][trained] for each in (student, teacher)))
    start, first_step, *_ = history("run")
    assert start["val/loss"] == pytest.approx(torch.stack(values).mean().item(), rel=1e-4)
    lengths = [len(sequence.labels) - sequence.labels.count(-100) for sequence in samples[1]]
    assert first_step["train/completion_length"] == sum(lengths) / 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_policy": 1.5}, "from 0 to 1"),
        ({"on_policy": 1, "weight": 0}, "weight above 0"),
        ({"max_completion_length": 9}, "needs on_policy"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Distill("any", **options)


@pytest.mark.parametrize(("options", "copies"), [({}, 0), ({"use_dora": True}, 1), ({"modules_to_save": ["norm"]}, 1)])
@pytest.mark.slow
def test_the_students_own_base_teaches_without_a_copy_where_that_is_exact(llama, monkeypatch, options, copies):
    adapter = tiny.save_adapter(llama, "adapter", **options)
    loads, load = [], frozen.SeparateModel.__init__
    monkeypatch.setattr(frozen.SeparateModel, "__init__", lambda *args, **kwargs: loads.append(load(*args, **kwargs)))
    module = fit(adapter, Distill(llama, "reverse", 0.7, 1.5), ROWS)
    assert len(loads) == copies

    teacher = reference.load(llama)
    model = peft.PeftModel.from_pretrained(copy.deepcopy(teacher), adapter, is_trainable=True)
    start = reference.trained(model)
    plain.train(model, [(ROWS[:4], []), (ROWS[4:], [])], partial(plain_loss, "reverse", model, teacher), LR)
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


def test_a_copy_for_a_sequences_task_leaves_no_model_with_the_original(llama):
    objective = Distill(llama)
    network = weakref.ref(fit(llama, copy.copy(objective), ROWS[:1], model={"lora": {"r": 1}}).network)
    gc.collect()
    assert network() is None


@pytest.mark.slow
def test_plan_counts_no_second_copy_of_the_base(llama, cli):
    def weight_bytes(teacher):
        options = ["-c", "lora", "-c", "distill", f"--model.pretrained={llama}", "--model.lora.r=1", "--json"]
        status, printed, messages = cli("plan", *options, f"--model.objective.teacher={teacher}")
        assert status == 0, messages
        return json.loads(printed)["device_bytes"]["weights"]

    assert weight_bytes(llama) < 0.7 * weight_bytes(tiny.save("llama", "copy"))
