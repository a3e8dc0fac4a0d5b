import importlib.util

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.models.source import ModelSource
from lit_ft.optim.build import OPTIMIZERS
from tests import reference, tiny
from tests.callbacks.test_early_stop import Poison
from tests.training import helpers

ROWS = tiny.rows(12)
GALORE = {"rank": 4, "update_gap": 4}
SMALL_8BIT = {"min_8bit_size": 256}


def fit(llama, lora=None, start=None, callbacks=(), **optim):
    module = CausalLM(llama, lora=lora, optim={"lr": 1e-2, "schedule": "constant", **optim})
    if start:
        module.engine.load_weights(start, "the reference's start")
    tiny.trainer(max_epochs=2, callbacks=list(callbacks)).fit(module, FineTuneData(ROWS, batch_size=4, shuffle=False))
    return module


def difference(module, plain, *optimizers):
    start = reference.trained(plain)
    reference.train(plain, tiny.tokenizer(), ROWS, 4, optimizers, epochs=2)
    assert tiny.largest_difference(start, reference.trained(plain)) > 5e-3
    return tiny.largest_difference(tiny.weights(module), reference.trained(plain))


def split(model):
    """Hidden matrices, other matrices, and the rest."""
    hidden = [p for p in model.model.layers.parameters() if p.ndim == 2]
    return (
        hidden,
        [model.model.embed_tokens.weight, model.lm_head.weight],
        [p for p in model.parameters() if p.ndim == 1],
    )


@pytest.mark.parametrize("in_bf16", [True, False])
@pytest.mark.slow
def test_muon_equals_torchs_muon_beside_adamw(llama, in_bf16, monkeypatch):
    monkeypatch.setattr("lit_ft.optim.muon.has_native_bf16", lambda device: in_bf16)
    plain = reference.load(llama)
    hidden, embeddings, norms = split(plain)
    muon = torch.optim.Muon(hidden, 1e-2, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(
        [{"params": embeddings}, {"params": norms, "weight_decay": 0}], 1e-2, weight_decay=0.5, eps=1e-4
    )
    # Muon iterates in bf16, which turns a difference in a gradient's last bit into one in the update's third digit.
    assert difference(fit(llama, name="muon", weight_decay=0.5, args={"eps": 1e-4}), plain, muon, adamw) < 2e-3


def test_lora_plus_equals_pefts_optimizer(llama):
    torch.manual_seed(0)  # peft starts the A matrices at random
    plain = get_peft_model(reference.load(llama), LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    module = fit(llama, {"r": 4}, reference.trained(plain), lr=1e-3, lora_plus=12, args={"eps": 1e-5})
    optimizer = create_loraplus_optimizer(plain, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=12, eps=1e-5)
    assert difference(module, plain, optimizer) < 1e-5


@pytest.mark.parametrize("name", ["galore", "galore_adafactor"])
@pytest.mark.slow
def test_galore_equals_its_authors_package(llama, name):
    galore_torch = pytest.importorskip("galore_torch")
    plain = reference.load(llama)
    hidden, embeddings, norms = split(plain)
    groups = [
        {"params": embeddings + norms},
        {"params": hidden, "rank": 4, "update_proj_gap": 4, "scale": 0.25, "proj_type": "std"},
    ]
    if name == "galore":  # they add epsilon before the bias correction, so make it too small to matter
        optimizer = galore_torch.GaLoreAdamW(groups, 1e-2, eps=1e-16, no_deprecation_warning=True)
    else:
        optimizer = galore_torch.GaLoreAdafactor(groups, 1e-2, scale_parameter=False, relative_step=False)
    module = fit(llama, name=name, args={**GALORE, **({"eps": 1e-16} if name == "galore" else {})})
    assert difference(module, plain, optimizer) < 1e-4


class DemandsLearningRate(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.5)


@pytest.mark.parametrize(
    ("optim", "make"),
    [
        ({"name": f"{__name__}.DemandsLearningRate"}, lambda p: DemandsLearningRate(p, 1e-2)),
        (
            {"name": "sgd", "args": {"momentum": 0.9, "nesterov": True}},
            lambda p: torch.optim.SGD(p, 1e-2, 0.9, nesterov=True),
        ),
        ({"name": "adafactor"}, lambda p: transformers.Adafactor(p, 1e-2, scale_parameter=False, relative_step=False)),
        (
            {"name": "torch.optim.NAdam", "args": {"betas": [0.5, 0.9], "eps": "1e-4"}},
            lambda p: torch.optim.NAdam(p, 1e-2, (0.5, 0.9), 1e-4),
        ),
    ],
)
def test_an_optimizer_takes_its_own_arguments(llama, optim, make):
    plain = reference.load(llama)
    assert difference(fit(llama, **optim), plain, make(plain.parameters())) < 2e-5


@pytest.mark.parametrize(
    ("ordinary", "in_backward"),
    [
        ({"name": "sgd"}, {"name": "lomo"}),
        ({"name": "galore", "args": GALORE}, {"in_backward": True}),
        ({"name": "muon"}, {"in_backward": True}),
    ],
)
@pytest.mark.slow
def test_a_step_in_backward_equals_the_ordinary_step_and_holds_few_gradients(saved, ordinary, in_backward):
    model = reference.load(saved("qwen3"), attn_implementation="sdpa")  # with a tied head
    held = []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: held.append(sum(p.grad is not None for p in model.parameters())))
    stepped = fit(model, weight_decay=0.1, **{**ordinary, **in_backward})
    assert max(held) == 0
    assert (
        tiny.largest_difference(tiny.weights(stepped), tiny.weights(fit(saved("qwen3"), weight_decay=0.1, **ordinary)))
        == 0
    )


def test_a_step_in_backward_skips_what_is_not_finite(llama):
    skipped = [tiny.weights(fit(llama, name=name, callbacks=[Poison({1})])) for name in ("lomo", "sgd")]
    assert tiny.largest_difference(*skipped) == 0


@pytest.mark.parametrize("name", ["adamw_8bit", "paged_adamw_8bit", "galore_8bit"])
@pytest.mark.slow
def test_8bit_optimizers_keep_32_bits_for_the_embeddings(tmp_path, name):
    pytest.importorskip("bitsandbytes")
    wide = tiny.save("llama", tmp_path / "wide", hidden_size=128, intermediate_size=128)
    arguments = {"rank": 32} if name == "galore_8bit" else {}
    module = fit(wide, name=name, args=arguments, lr=1e-3)
    state = module.trainer.optimizers[0].state
    assert state[module.model.model.embed_tokens.weight]["state1"].dtype == torch.float32
    assert state[module.model.model.layers[0].mlp.up_proj.weight]["state1"].dtype == torch.uint8
    start = reference.trained(reference.load(wide))
    precise = tiny.weights(fit(wide, name="galore" if arguments else "adamw", args=arguments, lr=1e-3))
    moves = [torch.cat([(run[key] - start[key]).flatten() for key in start]) for run in (tiny.weights(module), precise)]
    assert torch.cosine_similarity(*moves, dim=0) > 0.95


@pytest.mark.parametrize("name", [*OPTIMIZERS, "torch.optim.RAdam"])
@pytest.mark.slow
def test_every_optimizer_resumes_exactly(llama, name, no_plots):
    if "8bit" in name:
        pytest.importorskip("bitsandbytes")
    arguments = {}
    if "galore" in name:
        arguments = GALORE
    elif "8bit" in name:
        arguments = SMALL_8BIT
    elif name == "sgd":
        arguments = {"momentum": 0.9}
    optim = {
        "name": name,
        "lr": 1e-2,
        "args": arguments,
        "schedule": "torch.optim.lr_scheduler.StepLR",
        "schedule_args": {"step_size": 5},
    }
    options = {"model": {"lora": None, "optim": optim}, "accumulate_grad_batches": 1, "gradient_clip_val": None}
    unbroken = helpers.fit(llama, None, max_epochs=2, **options)
    helpers.fit(llama, "run", max_epochs=1, **options)
    resumed = helpers.fit(llama, "run", max_epochs=2, ckpt_path="last", **options)
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) == 0


@pytest.mark.parametrize(
    ("model", "trainer", "message"),
    [
        ({"optim": {"name": "lomo"}}, {"accumulate_grad_batches": 2}, "no room for accumulation"),
        ({"optim": {"name": "galore", "in_backward": True}}, {"gradient_clip_val": 1.0}, "no room for clipping"),
        ({"optim": {"name": "lomo"}, "pass_tokens": 99}, {}, "can't split a batch under a step in backward"),
        ({"optim": {"name": "galore"}, "lora": {}}, {}, "Choose one of the two"),
        ({"optim": {"lora_plus": 16}}, {}, "Add model.lora"),
        ({"quantize": "nf4"}, {}, "Quantized weights can't be trained"),
        ({"optim": {"args": {"beta": 0.9}}}, {}, "Did you mean 'betas'"),
        ({"optim": {"name": "galore", "args": {"rank": "high"}}}, {}, "rank must be of type int"),
        ({"optim": {"name": "torch.nn.Linear"}}, {}, "not a subclass of Optimizer"),
        ({"optim": {"schedule": "torch.optim.lr_scheduler.StepLR"}}, {}, "step_size"),
        ({"optim": {"schedule": "linear"}}, {"max_epochs": -1}, "needs the run's length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_weights_load(llama, model, trainer, message, monkeypatch):
    monkeypatch.delattr(ModelSource, "model")
    with pytest.raises(UsageError, match=message):
        tiny.trainer(**trainer).fit(CausalLM(llama, **model), FineTuneData(ROWS))


def test_an_absent_extra_says_what_to_install(llama, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[bitsandbytes\]'"):
        CausalLM(llama, optim={"name": "adamw_8bit"})
