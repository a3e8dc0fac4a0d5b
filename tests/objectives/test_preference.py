import copy
import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lit_ft import DPO, EWC, KTO, ORPO, CausalLM, Checkpoints, FineTuneData, LwF, MultimodalLM, SimPO, UsageError
from lit_ft.common.batch import Batch
from tests import reference, tiny, tiny_vision
from tests.objectives import plain
from tests.objectives.ranking import pairs, verdicts
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant"}
SHORT = {"generation": {"max_new_tokens": 1}}
OBJECTIVES = {
    "dpo": DPO,
    "dpo+sft": partial(DPO, sft_weight=0.3, precompute=True),
    "ipo": partial(DPO, loss_type="ipo"),
    "orpo": ORPO,
    "simpo": SimPO,
    "kto": partial(KTO, desirable_weight=1.5),
}
DIVISIONS = [(1, {}), (3, {"packing": False, "pass_tokens": 20}), (2, {"pass_tokens": 30})]


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (DPO(), 0.598139),
        (DPO(label_smoothing=0.1), 0.618139),
        (DPO(loss_type="robust", label_smoothing=0.1), 0.573139),
        (DPO(loss_type="hinge"), 0.8),
        (DPO(loss_type="ipo"), 21.467778),
        (ORPO(), 2.045193),
        (SimPO(), 0.474077),
        (KTO(), (0.487503 + 0.462570) / 2),
    ],
)
def test_worked_values(objective, expected):
    objective.reference, objective.baseline = lambda batch: torch.tensor([-11.0, -14.0]), 0.5
    output = SimpleNamespace(sequence_log_probs=torch.tensor([-10.0, -15.0]), lengths=torch.tensor([5, 6]))
    terms = objective(output, Batch({}, None, np.zeros(2), np.array(["chosen", "rejected"]), None))["loss"]
    totals = {"pairs": 1, "rows": 2, "chosen_tokens": 5}
    loss = sum(value.sum() / totals[total] for value, total in (terms if isinstance(terms, list) else [terms]))
    assert float(loss) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.slow
def test_a_run_equals_the_plain_loop_however_a_step_is_divided(llama, name):
    rows, model = verdicts(8) if name == "kto" else pairs(8), reference.load(llama)
    start, lr = copy.deepcopy(model), 0.002 if name == "ipo" else 0.05
    loss = partial(plain.kto, model, start) if name == "kto" else partial(plain.of_pairs, name, model, start)
    plain.train(model, [rows[:6], rows[6:]] * 2, loss, lr)
    for accumulation, options in DIVISIONS:
        module = CausalLM(llama, objective=OBJECTIVES[name](), optim={**SGD, "lr": lr}, **options)
        data = FineTuneData(rows, batch_size=6 // accumulation, shuffle=False)
        tiny.trainer(accumulate_grad_batches=accumulation, max_epochs=2).fit(module, data)
        assert tiny.update_error(reference.trained(start), tiny.weights(module), reference.trained(model)) < 1e-4


def test_ktos_baseline_is_above_zero_in_that_comparison(llama):
    module = CausalLM(llama, objective=KTO(), optim=SGD)
    tiny.trainer(max_epochs=2).fit(module, FineTuneData(verdicts(8), batch_size=6, shuffle=False))
    assert module.objective.baseline > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("loss_type", ["sigmoid", "robust", "ipo", "hinge"])
def test_dpo_gives_trls_update(llama, loss_type):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows, model, tokenizer = pairs(4), reference.load(llama), tiny.tokenizer(pad_token="</s>")
    start = reference.trained(model)
    smoothing = 0.1 if loss_type == "robust" else 0.0
    lr = 0.002 if loss_type == "ipo" else 0.05
    options = {"optim": "sgd", "learning_rate": lr, "lr_scheduler_type": "constant", "max_grad_norm": 0, "bf16": False}
    config = trl.DPOConfig(
        "trl", loss_type=loss_type, label_smoothing=smoothing, max_steps=3, use_cpu=True, save_strategy="no", **options
    )
    trl.DPOTrainer(
        model, reference.load(llama), config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    ).train()
    module = CausalLM(llama, objective=DPO(loss_type=loss_type, label_smoothing=smoothing), optim={**SGD, "lr": lr})
    tiny.trainer(max_epochs=3).fit(module, FineTuneData(rows))
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


@pytest.mark.slow
def test_the_reference_is_the_adapter_that_the_fit_found(llama):
    tiny.trainer("first").fit(CausalLM(llama, lora={"r": 2}, optim={"lr": 0.05}, **SHORT), FineTuneData(tiny.rows(8)))
    model = reference.load("first/model")
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    start = copy.deepcopy(model)
    expected = plain.train(model, [pairs(4)] * 2, partial(plain.of_pairs, "dpo", model, start), 0.05)
    module = CausalLM("first", objective=DPO(), optim=SGD, **SHORT)
    tiny.trainer("second", max_epochs=2).fit(module, FineTuneData(pairs(4), val={"held": pairs(3)}))
    assert [row["train/loss"] for row in history("second")[1:]] == pytest.approx(expected, abs=1e-5)
    assert tiny.update_error(reference.trained(start), tiny.weights(module), reference.trained(model)) < 1e-4
    scores = ("reward_margin", "reward_accuracy", "chosen_log_prob", "rejected_log_prob", "chosen_length")
    assert {f"val/held/{score}" for score in scores} <= history("second")[-1].keys()


@pytest.mark.parametrize("options", [{}, {"lora": {"r": 2}, "quantize": "nf4"}], ids=["full", "qlora"])
@pytest.mark.slow
def test_a_guarded_run_resumes_with_its_reference(llama, options):
    def fit(folder, *more):
        callbacks = [LwF(), EWC(1, reference=tiny.rows(3)), Checkpoints(every_steps=1), *more]
        module = CausalLM(llama, objective=DPO(), optim={"lr": 3e-3}, **SHORT, **options)
        tiny.trainer(folder, callbacks=callbacks).fit(module, FineTuneData(pairs(6), batch_size=2), ckpt_path="last")
        return tiny.exported(folder)

    with pytest.raises(Killed):
        fit("broken", KillAt(2))
    assert tiny.largest_difference(fit("broken"), fit("unbroken")) < 1e-7


def test_a_prompt_and_an_answer_that_several_pairs_have_are_computed_once(llama):
    prompt, answers = "the red cat sat on a mat", [" one", " two", " sun"]
    rows = [{"prompt": prompt, "chosen": answers[a], "rejected": answers[b]} for a, b in [(0, 1), (0, 2), (1, 2)]]
    module = CausalLM(llama, objective=SimPO())
    tiny.trainer().fit(module, FineTuneData(rows))
    assert module.network.computed["tokens"] == len(tiny.tokenizer().encode(prompt)) + 3


def turn(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = turn("user", "the cat"), turn("assistant", "sat"), turn("assistant", "ran")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED], "chosen": "sat", "rejected": "ran"},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "the cat", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"instruction": "the cat", "input": "", "chosen": "sat", "rejected": "ran"},
        {"input": {"messages": [ASKED]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "conversations": [{"from": "human", "value": "the cat"}],
            "chosen": {"from": "gpt", "value": "sat"},
            "rejected": {"from": "gpt", "value": "ran"},
        },
    ],
)
def test_every_form_of_a_pair_gives_the_tokens_of_its_two_dialogues(llama, row):
    def tokens(rows, objective=None):
        [data] = FineTuneData(rows).preview(CausalLM(llama, objective=objective)).sets["train"]
        return [(answer.input_ids, answer.labels) for index in range(len(data)) for answer in data.group(index)]

    assert tokens([row], DPO()) == tokens([{"messages": [ASKED, GOOD]}, {"messages": [ASKED, BAD]}])


@pytest.mark.parametrize(
    ("rows", "objective", "message"),
    [
        (pairs(2), None, "Set model.objective to DPO"),
        (tiny.rows(2), DPO(), "Leave model.objective out"),
        (verdicts(2), DPO(), "Set model.objective to KTO"),
        ([{"prompt": "a", "completion": "b", "kto_tag": False}], None, "Set model.objective to KTO"),
        ([{"prompt": "a", "completion": "b", "kto_tag": "maybe"}], KTO(), "true or false"),
    ],
)
def test_rows_that_dont_suit_the_objective_are_refused(llama, rows, objective, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer().fit(CausalLM(llama, objective=objective), FineTuneData(rows))


def test_a_cut_that_leaves_two_answers_equal_is_reported(llama):
    row = {"prompt": "a", "chosen": " cat" * 9 + " sat", "rejected": " cat" * 9 + " ran"}
    assert (
        "leaves its answers equal" in FineTuneData([row], max_length=6).preview(CausalLM(llama, objective=DPO())).text()
    )


@pytest.mark.slow
def test_pairs_may_have_images(tmp_path):
    folder, rows = tiny_vision.save("llava", tmp_path / "llava"), tiny_vision.rows(4)
    rows = [
        {**{k: v for k, v in row.items() if k != "completion"}, "chosen": " cat", "rejected": " dog"} for row in rows
    ]
    module = MultimodalLM(folder, objective=DPO(), optim={"lr": 3e-3}, **SHORT)
    tiny.trainer("run", max_epochs=3).fit(module, FineTuneData(rows, val={"held": rows}))
    assert (
        history("run")[1]["train/loss"] == pytest.approx(np.log(2))
        and history("run")[-1]["val/held/reward_accuracy"] == 1
    )


@pytest.mark.parametrize("name", ["dpo", "orpo", "simpo", "kto", "distill"])
@pytest.mark.slow
def test_each_recipe_runs_and_its_checkpoint_exports(llama, cli, name):
    rows = {"kto": verdicts, "distill": tiny.rows}.get(name, pairs)(4)
    options = [
        "-c",
        "lora",
        "-c",
        name,
        f"--model.pretrained={llama}",
        f"--data.train={tiny.write_jsonl('a.jsonl', rows)}",
    ]
    if name == "distill":
        options.append(f"--model.objective.teacher={llama}")
    status, _, messages = cli("fit", *options, "--trainer.default_root_dir=run", "--drift=false")
    assert status == 0, messages
    assert history("run")[1]["lr/decay"] == {"orpo": 1e-4, "distill": 5e-4}.get(name, 5e-5)
    assert cli("export", "run", "out")[0] == 0
    assert json.loads(cli("plan", *options, "--json")[1])["fits"]
    assert ("rejected" in cli("preview", *options)[1]) == (name != "distill")


@pytest.mark.slow
def test_a_resumed_second_fit_has_its_own_reference_and_a_precomputed_one_serves_the_test(llama):
    def script(prefix, *more):
        module = CausalLM(llama, objective=DPO(precompute=True), optim=SGD, **SHORT)
        data = FineTuneData(pairs(6), test={"held": pairs(8)[6:]}, batch_size=2)
        for name, callbacks in (("a", ()), ("b", more)):
            trainer = tiny.trainer(prefix + name, callbacks=[Checkpoints(every_steps=1), *callbacks])
            trainer.fit(module, data, ckpt_path="last")
        return trainer.test(module, data, verbose=False)[0]["test/held/reward_margin"]

    with pytest.raises(Killed):
        script("broken", KillAt(2))
    assert script("broken") == script("whole") != 0


@pytest.mark.parametrize(
    ("prompt", "ends"), [("Q: 天空是什么颜色？答：", ("蓝色", "绿色")), ("The sky is", (" blue", " black"))]
)
def test_two_texts_part_where_a_word_differs(llama, prompt, ends):
    data = FineTuneData([{"chosen": prompt + ends[0], "rejected": prompt + ends[1]}])
    assert f"{prompt}⟦{ends[0]}</s>⟧" in data.preview(CausalLM(llama, objective=DPO())).text()
