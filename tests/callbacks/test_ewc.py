import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from lit_ft import EWC, CausalLM, Checkpoints, FineTuneData, LwF, UsageError
from lit_ft.callbacks.ewc import fisher
from tests import reference, tiny
from tests.training import helpers

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS, OTHERS = tiny.rows(12), tiny.rows(7, seed=5)
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


def encoded(rows):
    return [reference.encode(tiny.tokenizer(), row) for row in rows]


def fit(pretrained, callbacks, folder=None, rows=ROWS, accumulation=1, start=None, trainer=None, **options):
    module = CausalLM(pretrained, **{"optim": SGD, "generation": {"max_new_tokens": 1}, **options})
    if start is not None:
        module.engine.load_weights(reference.trained(start), "peft's start")
    data = FineTuneData(rows, batch_size=6 // accumulation, shuffle=False)
    tiny.trainer(folder, callbacks=callbacks, accumulate_grad_batches=accumulation, **(trainer or {})).fit(module, data)
    return module


def stored(folder, kind):
    tensors = load_file(Path(folder, "ewc.safetensors"))
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.startswith(kind)}


def plain_model(folder, lora):
    if lora is None:
        return reference.load(folder)
    torch.manual_seed(0)
    model = get_peft_model(reference.load(folder), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **lora))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # or every A would have no gradient
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= 1e-5 * max(value.max(), 1e-3), name


@pytest.mark.parametrize(
    ("family", "lora", "options", "by_layer"),
    [
        ("llama", None, {}, True),
        ("llama", None, {"packing": False, "accumulation": 3}, True),
        ("llama", {}, {"pass_tokens": 30}, True),
        ("llama", {"use_dora": True}, {}, False),
        ("qwen3", None, {}, True),  # tied, with norms inside attention
        ("gpt2", None, {"accumulation": 2}, True),
        ("phi", None, {}, True),
        ("bloom", {}, {}, True),
        ("mixtral", None, {}, False),
        ("mamba", None, {}, False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_fisher_is_the_mean_of_squared_gradients_of_single_examples(
    saved, family, lora, options, by_layer, monkeypatch
):
    methods = []
    choose_method = fisher._choose_method

    def record_method(*arguments):
        methods.append(choose_method(*arguments))
        return methods[-1]

    monkeypatch.setattr(fisher, "_choose_method", record_method)
    plain = plain_model(saved(family), lora)
    still = {**SGD, "lr": 0.0}
    lora = None if lora is None else {"r": 4, **lora}
    fit(saved(family), [EWC(labels="empirical")], "run", OTHERS, start=plain, lora=lora, optim=still, **options)
    assert_close(stored("run", "fisher"), reference.fisher(plain, encoded(OTHERS)))
    assert methods == [fisher._square_in_batches if by_layer else fisher._square_one_by_one]


@pytest.mark.parametrize("accumulation", [1, 6])
def test_sampled_labels_are_drawn_from_the_model_whatever_the_batch(llama, accumulation):
    def draw(ids, probabilities):
        uniform = np.random.default_rng([0, zlib.crc32(ids.numpy().tobytes())]).random(len(probabilities), np.float32)
        return (probabilities.cumsum(-1) < torch.from_numpy(uniform)[:, None]).sum(-1)

    fit(llama, [EWC()], "run", OTHERS, accumulation, optim={**SGD, "lr": 0.0})
    assert_close(stored("run", "fisher"), reference.fisher(reference.load(llama), encoded(OTHERS), draw))


@pytest.mark.parametrize(("lora", "accumulation", "packing"), [(None, 1, "auto"), (None, 3, False), ({}, 2, "auto")])
@pytest.mark.slow
def test_the_penalty_equals_the_plain_loops_and_comes_before_clipping(llama, lora, accumulation, packing):
    plain = plain_model(llama, lora)
    ewc = EWC(200, OTHERS, labels="empirical")
    trainer = {"max_epochs": 2, "gradient_clip_val": 1.0}
    options = {"lora": None if lora is None else {"r": 4}, "packing": packing}
    module = fit(llama, [ewc], "run", ROWS, accumulation, plain, trainer, **options)
    weights = reference.fisher(plain, encoded(OTHERS))
    trained = [p for p in plain.parameters() if p.requires_grad]
    anchors = [p.detach().clone() for p in trained]
    penalties = []

    def penalise():
        terms = zip(weights.values(), trained, anchors, strict=True)
        penalty = 200 / 2 * sum((weight * (now - old) ** 2).sum() for weight, now, old in terms)
        penalty.backward()
        penalties.append(penalty.item())

    reference.train(plain, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(trained, 0.1)], 2, 1.0, before_step=penalise)
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert [row["train/ewc"] for row in helpers.history("run")[1:]] == pytest.approx(penalties, rel=1e-3)
    assert penalties[-1] > 1e-2


@pytest.mark.slow
def test_at_strength_zero_the_run_is_the_plain_one(llama):
    runs = [helpers.fit(llama, None, callbacks) for callbacks in ([], [EWC(0, OTHERS), LwF(0, reference=OTHERS)])]
    assert tiny.largest_difference(*map(tiny.weights, runs)) == 0


def test_the_next_task_adds_its_fisher_to_the_decayed_one_and_moves_the_anchor(llama):
    fit(llama, [EWC(labels="empirical")], "first")
    module = fit("first/model", [EWC(state="first", labels="empirical", decay=0.5)], "second", OTHERS, 2)
    new = reference.fisher(reference.load("second/model"), encoded(OTHERS))
    old = stored("first", "fisher")
    assert_close(stored("second", "fisher"), {name: new[name] + 0.5 * old[name] for name in new})
    assert tiny.largest_difference(stored("second", "anchor"), tiny.weights(module)) == 0
    assert helpers.history("second")[-1]["train/ewc"] > 0


def test_one_callback_protects_the_earlier_fit_of_the_same_model(llama):
    ewc = EWC()
    module = fit(llama, [ewc], "first")
    tiny.trainer("second", callbacks=[ewc]).fit(module, FineTuneData(OTHERS, batch_size=4))
    fit(llama, [ewc], "other")
    assert ["train/ewc" in helpers.history(run)[-1] for run in ("first", "second", "other")] == [False, True, False]


@pytest.mark.parametrize("lora", [None, {"r": 2, "dropout": 0.2}])
@pytest.mark.slow
def test_all_three_methods_resume_exactly_even_on_a_model_that_has_moved_on(llama, lora):
    def run(folder, *more, **options):
        callbacks = [EWC(30, OTHERS), LwF(reference="replay"), Checkpoints(every_steps=1), *more]
        return helpers.fit(llama, folder, callbacks, {"lora": lora}, {"replay": OTHERS}, max_epochs=2, **options)

    unbroken = run("whole")
    with pytest.raises(helpers.Killed):
        run("broken", helpers.KillAt(3))
    moved = unbroken.changed()
    moved.engine.load_weights(tiny.weights(unbroken), "the end of the run")
    callbacks = [EWC(30, OTHERS), LwF(reference="replay")]
    trainer = tiny.trainer(
        "broken", callbacks=callbacks, max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0
    )
    trainer.fit(moved, FineTuneData(helpers.ROWS, helpers.ROWS[:3], replay=OTHERS, batch_size=2), ckpt_path="last")
    assert tiny.largest_difference(*(load_file(f"{name}/ewc.safetensors") for name in ("whole", "broken"))) == 0
    assert helpers.history("broken") == helpers.history("whole")


@pytest.mark.slow
def test_a_state_that_does_not_fit_is_refused_by_name(llama, saved, capsys):
    fit(llama, [EWC()], "run", lora={"r": 2})
    save_file({"x": torch.ones(1)}, "new.safetensors", {"lit_ft_ewc": json.dumps({"version": 99})})
    for state, pretrained, lora, message in [
        ("run", llama, None, r"ewc.safetensors does not fit this model: it lacks model.embed_tokens"),
        ("run", llama, {"r": 3}, r"ewc.safetensors does not fit: model.lora has changed"),
        ("run", saved("phi"), {"r": 2}, r"ewc.safetensors does not fit: model.pretrained has changed"),
        ("run/model/adapter_model.safetensors", llama, None, "is not an EWC state"),
        ("run/metrics.csv", llama, None, "can't read run/metrics.csv"),
        ("new.safetensors", llama, None, "version 99"),
    ]:
        with pytest.raises(UsageError, match=message):
            fit(pretrained, [EWC(state=state)], lora=lora)
    fit("run/model", [EWC(state="run")])
    assert "does not start from" not in capsys.readouterr().err
    fit(llama, [EWC(state="run")], lora={"r": 2})
    assert "does not start from the weights of run/ewc.safetensors" in capsys.readouterr().err


def test_options_that_can_not_be_honoured_are_refused(llama):
    with pytest.raises(UsageError, match="step in backward"):
        fit(llama, [EWC()], optim={"name": "lomo"})
    with pytest.raises(UsageError, match=r"EWC.reference: nowhere.jsonl does not exist"):
        fit(llama, [EWC(reference="nowhere.jsonl")])
    with pytest.raises(UsageError, match="not both"):
        EWC(reference=OTHERS, state="run")
