"""Current architectures give the loss and gradient of plain transformers, with windows shorter than the sequences."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from lit_ft import EWC, CausalLM, FineTuneData
from lit_ft.compute.hybrid import mixers, paths
from lit_ft.compute.network import Route
from tests import architectures, reference, tiny

ROWS = tiny.rows(4)
SGD = {"name": "sgd", "lr": 1.0, "schedule": "constant"}
QUICK = ("llama4_text", "gemma4_text", "gemma3n_text", "qwen3_5_text")
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in architectures.ALL]


def step(folder, precision="32-true", **options):
    """Take one SGD step on `ROWS` with lit-ft, and return the module."""
    module = CausalLM(folder, optim=SGD, tokenizer=tiny.tokenizer(), **options)
    data = FineTuneData(ROWS)
    tiny.trainer(precision=precision).fit(module, data)
    return module


def plain_step(model, dtype=torch.float32):
    """Take one SGD step on `ROWS` in plain PyTorch, autocast to `dtype`, and return the trained weights."""

    def loss(*arguments):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            return reference.model_loss(*arguments)

    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0)
    reference.train(model, tiny.tokenizer(), ROWS, len(ROWS), [optimizer], loss=loss)
    return reference.trained(model)


def step_in_bf16(folder, start):
    """Return the weights `start` after one SGD step whose gradient comes from a model that is wholly in bf16."""
    model = reference.load(folder, dtype=torch.bfloat16)
    updated = dict(start)

    def update():
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                updated[name] = start[name] - parameter.grad

    reference.train(model, tiny.tokenizer(), ROWS, len(ROWS), [], before_step=update)
    return updated


def trained(module):
    """Return the module's trainable weights by name."""
    return {name: parameter.detach() for name, parameter in module.engine.trainable().items()}


@pytest.mark.parametrize("family", EVERY)
def test_a_step_equals_plain_transformers(family):
    folder = architectures.save(family, "base")
    start = reference.trained(reference.load(folder))
    expected = plain_step(reference.load(folder))
    rounded = plain_step(reference.load(folder), torch.bfloat16)
    rounding = tiny.update_error(start, rounded, expected)
    if any(".experts." in name for name in start):  # autocast leaves them in fp32, and we compute them in bf16
        one_flip = 0.04  # about what it costs when rounding sends one token to another expert
        rounding = max(rounding, one_flip, tiny.update_error(start, step_in_bf16(folder, start), expected))

    cases = [("32-true", expected, 1e-4), ("bf16-mixed", rounded, min(0.4, 2.5 * rounding))]
    for precision, wanted, tolerance in cases:
        module = step(folder, precision)
        assert module.network.route is (Route.PADDED if family == "llama4_text" else Route.PACKED)
        assert tiny.update_error(start, trained(module), wanted) < tolerance


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.slow
def test_a_step_of_default_lora_equals_plain_peft(family):
    folder = architectures.save(family, "base")
    adapter = CausalLM(folder, lora={"r": 2}, tokenizer=tiny.tokenizer()).model
    for name, parameter in adapter.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.02, generator=torch.Generator().manual_seed(0))
    adapter.save_pretrained("adapter")
    plain = PeftModel.from_pretrained(reference.load(folder), "adapter", is_trainable=True)
    vars(plain.config)["altup_coef_clip"] = None  # Gemma 3n's clipping would bypass an adapter
    start = reference.trained(plain)
    assert tiny.update_error(start, trained(step("adapter")), plain_step(plain)) < 1e-4


@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}], ids=str)
@pytest.mark.slow
def test_a_hybrid_computes_a_long_shared_prompt_once_and_has_the_padded_routes_fisher(options, no_plots):
    folder = architectures.save("qwen3_5_text", "base")
    rows = [{**row, "prompt": " the cat" * 30 + row["prompt"]} for row in tiny.rows(5)] + tiny.rows(2)
    options = {"lora": {"r": 2, "args": {"init_lora_weights": False}}, "generation": {"max_new_tokens": 2}, **options}

    def fit(packing, lr, *callbacks):
        torch.manual_seed(0)
        module = CausalLM(folder, optim={**SGD, "lr": lr}, packing=packing, **options)
        start = tiny.weights(module)
        tiny.trainer(f"{packing}{lr}", callbacks=list(callbacks)).fit(module, FineTuneData(rows))
        return start, tiny.weights(module), module.step.totals["flops"]

    def fisher(packing):
        fit(packing, 1e-9, EWC(labels="empirical"))  # at the same weights: it magnifies their rounding a hundredfold
        stored = load_file(f"{packing}1e-09/ewc.safetensors")
        return {name: tensor for name, tensor in stored.items() if "fisher" in name}

    start, packed, packed_flops = fit(True, 0.01)
    _, padded, padded_flops = fit(False, 0.01)
    assert tiny.update_error(start, packed, padded) < 1e-4
    assert packed_flops < 0.4 * padded_flops

    packed_fisher = fisher(True)
    zeros = {name: 0 * tensor for name, tensor in packed_fisher.items()}
    assert tiny.update_error(zeros, packed_fisher, fisher(False)) < 1e-4


def after_a_shared_prompt(shared):
    """Return rows whose prompts go on from `shared`, equal it, stop short of its end, or have nothing of it."""
    rows = [{**row, "prompt": shared + row["prompt"]} for row in tiny.rows(4)]
    return [
        *rows,
        {"prompt": shared, "completion": " dog"},
        {"prompt": shared[:-4], "completion": " cat"},
        *tiny.rows(1),
    ]


@pytest.mark.parametrize("family", architectures.HYBRIDS)
@pytest.mark.slow
def test_a_hybrids_step_after_a_long_shared_prompt_equals_plain_transformers(family, monkeypatch):
    monkeypatch.setitem(globals(), "ROWS", after_a_shared_prompt(" the cat" * 40))
    folder = architectures.save(family, "base")
    start = reference.trained(reference.load(folder))
    module = step(folder)
    assert module.network.route is Route.PACKED
    assert tiny.update_error(start, trained(module), plain_step(reference.load(folder))) < 1e-4


@pytest.mark.parametrize("family", [name for name in architectures.HYBRIDS if name != "jamba"])
@pytest.mark.slow
def test_a_mixers_own_kernels_go_on_from_the_state_of_a_shared_prompt(family, monkeypatch):
    shared = " the cat" * 20
    monkeypatch.setitem(globals(), "ROWS", after_a_shared_prompt(shared))
    monkeypatch.setattr(mixers, "can_run_packed", lambda *_: False)  # as on a GPU that has them
    folder = architectures.save(family, "base")
    prefix_tokens = []
    branch_tokens = []
    original_init = paths._Paths.__init__

    def watched(self, *arguments):
        original_init(self, *arguments)
        prefix_tokens.append(self.prefix.numel())
        branch_tokens.append(sum(index.numel() for index, _ in self.batches))

    monkeypatch.setattr(paths._Paths, "__init__", watched)
    start = reference.trained(reference.load(folder))
    module = step(folder)
    assert module.network.route is Route.PACKED
    assert all(prefix_tokens)  # the trials too
    assert prefix_tokens[-1] == len(tiny.tokenizer().encode(shared)) > branch_tokens[-1] / 4
    assert tiny.update_error(start, trained(module), plain_step(reference.load(folder))) < 1e-4
