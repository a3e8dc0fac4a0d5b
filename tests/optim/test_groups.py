import fnmatch
import random

import pytest
import torch
import transformers

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import tiny
from tests.training.helpers import fit, history


@pytest.mark.parametrize("seed", range(2 * len(tiny.FAMILIES)))
@pytest.mark.slow
def test_every_trainable_parameter_is_in_one_group_with_its_learning_rate_and_decay(seed):
    rng = random.Random(seed)
    family = list(tiny.FAMILIES)[seed // 2]
    lora = {"r": rng.choice([1, 4]), "use_dora": family == "llama"} if seed % 2 else None
    plus = rng.choice([None, 12.0]) if lora else None
    last = "*.1.*" if not lora or rng.random() < 0.5 else "*.1.*lora_A*"
    rules = rng.choice([[], [{"match": last, "lr": 0.5}], [{"match": last, "lr_factor": 3.0, "weight_decay": 0.7}]])
    if not lora and rng.random() < 0.5:
        rules = [*rules, {"match": "*weight", "weight_decay": 0.2}]
    optim = {
        "name": rng.choice(["adamw", "sgd", "muon"]),
        "lr": 1e-3,
        "weight_decay": 0.1,
        "lora_plus": plus,
        "groups": rules,
    }
    freezing = rng.choice([{}, {"freeze_layers": 1}, {"freeze": ["*.0.*"]}])
    module = CausalLM(tiny.model(family), tokenizer=tiny.tokenizer(), lora=lora, optim=optim, **freezing)
    trainer = tiny.trainer()
    trainer.fit(module, FineTuneData(tiny.rows(1)))

    groups = trainer.optimizers[0].param_groups
    assert all(group["params"] for group in groups)
    for name, parameter in module.network.model.named_parameters():
        owners = [group for group in groups for member in group["params"] if member is parameter]
        assert len(owners) == parameter.requires_grad, name
        assert not (freezing and ".0." in name and owners), name
        if owners:
            lr = 1e-3 * (plus if plus and "lora_B" in name else 1)
            decay = 0.1 if parameter.ndim > 1 and not name.endswith("bias") else 0.0
            rule = next((rule for rule in rules if fnmatch.fnmatch(name, rule["match"])), {})
            expected = rule.get("lr", lr * rule.get("lr_factor", 1)), rule.get("weight_decay", decay)
            assert (owners[0]["initial_lr"], owners[0]["weight_decay"]) == pytest.approx(expected), name


def test_the_summary_shows_the_groups(llama, capsys):
    module = CausalLM(
        llama, optim={"lr": 1e-3, "weight_decay": 0.1, "groups": [{"match": "lm_head", "lr_factor": 0.1}]}
    )
    tiny.trainer().fit(module, FineTuneData(tiny.rows(1)))
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert ["lm_head/decay", f"{32 * len(tiny.tokenizer()):,}", "0.0001", "0.1"] in lines
    assert ["no_decay", "160", "0.001", "0"] in lines


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"match": "*.attention.*", "lr": 1}], "matches no trainable"),
        ([{"match": "*"}, {"match": "lm_head"}], "Put it first"),
    ],
)
def test_a_glob_that_has_no_effect_is_an_error(llama, groups, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer().fit(CausalLM(llama, optim={"groups": groups}), FineTuneData(tiny.rows(1)))


def learning_rates_of(make_schedule, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    schedule = make_schedule(optimizer)
    lrs = []
    for _ in range(steps):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return lrs


@pytest.mark.parametrize(
    ("optim", "options", "steps", "make_schedule"),
    [
        ({"schedule": "linear", "warmup": 3}, {}, 12, lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 12)),
        (
            {"schedule": "cosine", "warmup": 0.25},
            {"max_steps": 7},
            7,
            lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 7),
        ),
        (
            {"schedule": "linear"},
            {"accumulate_grad_batches": 3},
            9,
            lambda o: transformers.get_linear_schedule_with_warmup(o, 0, 9),
        ),
        (
            {"schedule": "linear"},
            {"limit_train_batches": 4},
            6,
            lambda o: transformers.get_linear_schedule_with_warmup(o, 0, 6),
        ),
        ({"schedule": "constant", "warmup": 2}, {}, 12, lambda o: transformers.get_constant_schedule_with_warmup(o, 2)),
        (
            {"schedule": "torch.optim.lr_scheduler.CosineAnnealingLR", "schedule_args": {"T_max": 9, "eta_min": 1e-3}},
            {},
            12,
            lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 9, 1e-3),
        ),
    ],
)
@pytest.mark.slow
def test_the_schedule_spans_the_run_and_keeps_the_groups_ratios(llama, optim, options, steps, make_schedule, no_plots):
    fit(llama, "run", model={"optim": {"lr": 0.01, "lora_plus": 4, **optim}}, data={"val": None}, **options)
    rows = history("run")[1:]
    expected = learning_rates_of(make_schedule, steps)
    assert [row["lr/decay"] for row in rows] == pytest.approx(expected)
    assert [row["lr/lora_B/decay"] for row in rows] == pytest.approx([4 * lr for lr in expected])
