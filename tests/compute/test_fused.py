"""Fused blocks and prepacked weights give what the model's own code gives. Tiny models get them only here."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from lightning import Callback
from peft import LoraConfig, get_peft_model

from lit_ft import CausalLM, FineTuneData, LwF
from lit_ft.common.overrides import overriding
from lit_ft.compute.cpu import prepacked
from lit_ft.compute.fused import block, fusions, layers, mlp
from lit_ft.compute.network import Route
from tests import reference, tiny

pytestmark = pytest.mark.skipif(not prepacked.can_prepack(torch.float32), reason="needs oneDNN on x86")

ROWS = tiny.rows(12)
WITHOUT_COPIES = prepacked._TRAINS_WITHOUT_COPIES
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


@pytest.fixture(autouse=True)
def used(monkeypatch):
    """Counts the calls of fused blocks, and the copies that are made."""
    counts = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([label]) or original(*args))

    monkeypatch.setattr(fusions, "_MIN_PREPACKED_BYTES", 0)
    monkeypatch.setattr(prepacked, "_TRAINS_WITHOUT_COPIES", set())  # only fp32 is precise enough to test the copies
    count(block.FusedBlock, "_attend", "blocks")
    count(mlp, "Gate", "MLPs")
    count(prepacked, "prepack", "copies")
    return counts


def with_lora(family, changes=None, **lora):
    """With no weight at its neutral start, where a mistake would not show."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": family == "gpt2", **lora}
    torch.manual_seed(0)
    model = get_peft_model(tiny.model(family, **changes or {}), LoraConfig(**options))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def fit(model, trainer=None, **options):
    module = CausalLM(model, tokenizer=tiny.tokenizer(), optim=SGD, **options)
    tiny.trainer(**trainer or {}).fit(module, FineTuneData(ROWS, batch_size=6, shuffle=False))
    return module


def difference_from_plain_loop(model, trainer=None, before_step=lambda plain: None):
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD([p for p in plain.parameters() if p.requires_grad], 0.1)
    reference.train(plain, tiny.tokenizer(), ROWS, 6, [optimizer], before_step=lambda: before_step(plain))
    module = fit(model, trainer)
    assert module.network.route is Route.PACKED  # a wrong block fails the trial, and the padded route would hide it
    return tiny.largest_difference(tiny.weights(module), reference.trained(plain))


@pytest.mark.parametrize(
    ("family", "changes", "lora", "fuses"),
    [
        ("llama", {}, {}, True),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}, {}, True),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj", "up_proj"]}, True),
        ("llama", {}, {"target_modules": ["k_proj"], "layers_to_transform": [1]}, True),
        ("llama", {}, {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 3}}, True),
        ("mistral", {}, {}, True),
        ("qwen2", {}, {}, True),
        ("qwen3", {}, {}, True),
        ("llama", {}, {"alpha_pattern": {"k_proj": 1}}, False),
        ("llama", {}, {"use_dora": True}, False),
        ("llama", {}, {"modules_to_save": ["input_layernorm"]}, False),
        ("llama", {"mlp_bias": True}, {"bias": "all"}, False),
        ("llama", {"hidden_act": "gelu"}, {}, False),
        ("granite", {}, {}, False),
        ("gpt2", {}, {"target_modules": ["c_attn"]}, False),
    ],
    ids=str,
)
def test_a_run_equals_plain_peft(family, changes, lora, fuses, used):
    assert difference_from_plain_loop(with_lora(family, changes, **lora)) < 1e-5
    assert used["copies"] and bool(used["blocks"]) == fuses


@pytest.mark.parametrize(("family", "changes"), [("qwen2", {}), ("qwen3", {}), ("llama", {"mlp_bias": True})], ids=str)
def test_blocks_on_their_stored_weights_equal_plain_peft(family, changes, used, monkeypatch):
    monkeypatch.setattr(fusions, "MAX_PREPACKED_BYTES", 0)
    assert difference_from_plain_loop(with_lora(family, changes)) < 1e-5
    assert used["blocks"] and not used["copies"]


@pytest.mark.parametrize("kind", ["prepacked", "stored", "full"])
def test_another_block_with_llamas_mlp_has_that_fused(kind, used, monkeypatch):
    if kind == "stored":
        monkeypatch.setattr(fusions, "MAX_PREPACKED_BYTES", 0)
    model = (tiny.model if kind == "full" else with_lora)("granite")
    assert difference_from_plain_loop(model) < 1e-5
    assert used["MLPs"] and not used["blocks"]


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_training_in_fp32_keeps_no_copies(family, used, monkeypatch):
    monkeypatch.setattr(prepacked, "_TRAINS_WITHOUT_COPIES", WITHOUT_COPIES)
    monkeypatch.setattr(prepacked, "_HAS_AVX512", True)
    assert difference_from_plain_loop(with_lora(family)) < 1e-5
    assert not used["copies"] and bool(used["blocks"]) == (family == "qwen2")


def test_a_family_with_another_rotation_keeps_its_own_code(monkeypatch, used):
    monkeypatch.setattr("transformers.models.qwen2.modeling_qwen2.rotate_half", lambda x: x.flip(-1))
    assert difference_from_plain_loop(with_lora("qwen2")) < 1e-5
    assert not used["blocks"]


@pytest.mark.parametrize(("family", "changes"), [("qwen2", {}), ("qwen3", {}), ("llama", {"mlp_bias": True})], ids=str)
@pytest.mark.parametrize(("precision", "error"), [("32-true", 1e-4), ("bf16-mixed", 0.05)])
def test_a_full_fine_tune_of_fused_blocks_follows_the_plain_loop(family, changes, precision, error, used):
    model = tiny.model(family, **changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    start, plain = reference.trained(model), copy.deepcopy(model)
    reference.train(plain, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(plain.parameters(), 0.1)])
    module = fit(model, {"precision": precision})
    assert module.network.route is Route.PACKED and used["blocks"] >= 2 * 3  # blocks, and a trial with the steps
    for name, weight in tiny.weights(module).items():
        versions = [{name: tensor} for tensor in (start[name], weight, plain.get_parameter(name).detach())]
        assert tiny.update_error(*versions) < error * (4 if weight.ndim == 1 else 2), name


def test_trained_blocks_above_frozen_ones_equal_the_plain_loop(used):
    model = tiny.model()
    model.model.layers[1].requires_grad_(False)
    model.model.layers[0].input_layernorm.requires_grad_(False)
    assert difference_from_plain_loop(model) < 1e-5
    assert used["blocks"]


def test_a_trained_norm_gets_its_gradient():
    model = tiny.model().requires_grad_(False)
    model.model.layers[1].post_attention_layernorm.requires_grad_(True)
    assert difference_from_plain_loop(model) < 1e-5


def test_the_last_block_finishes_only_the_trained_positions(monkeypatch):
    sizes, finish = [], block.FusedBlock._finish
    monkeypatch.setattr(block.FusedBlock, "_finish", lambda *args: sizes.append(len(args[1])) or finish(*args))
    module = CausalLM(with_lora("llama"), tokenizer=tiny.tokenizer())
    tiny.trainer().fit(module, FineTuneData([{"prompt": "the red cat sat on", "completion": " a mat"}]))
    assert sizes[-2:] == [8, 3]  # "<s> the red cat sat on a mat", of which the last three predict something


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_weight_released_before_backward_is_freed(family):
    model = with_lora(family)
    layer = next(module for module in model.modules() if layers.is_lora_linear(module))
    storage = weakref.ref(layer.base_layer.weight.untyped_storage())
    output = layers.fused_forward(layer)(layer, torch.randn(3, layer.in_features, requires_grad=True))
    assert output.grad_fn and storage() is not None
    layer.base_layer.weight.data = torch.empty(0)  # as ZeRO 3 does
    assert storage() is None


def test_a_hook_inside_a_block_still_runs():
    model = with_lora("llama")
    model.base_model.model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: output.mul_(3))
    assert difference_from_plain_loop(model) < 1e-5


@pytest.mark.parametrize("write", [lambda weight: weight.data.mul_(1.5), lambda weight: weight.detach()[3].zero_()])
def test_a_callback_may_change_frozen_weights(write):
    def change(model):
        write(model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight)

    class Change(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            change(module.model)

    assert difference_from_plain_loop(with_lora("llama"), {"callbacks": [Change()]}, change) < 1e-5


@pytest.mark.parametrize(("changes", "lora"), [({"attention_dropout": 0.5}, {}), ({}, {"lora_dropout": 0.5})])
def test_dropout_takes_effect(changes, lora):
    without = tiny.weights(fit(with_lora("llama")))
    assert tiny.largest_difference(tiny.weights(fit(with_lora("llama", changes, **lora))), without) > 1e-3


def test_the_teacher_keeps_its_own_adapters(monkeypatch):
    def run():
        return tiny.weights(fit(with_lora("llama"), {"callbacks": [LwF()]}))

    fused = run()
    monkeypatch.setattr(fusions, "MAX_PREPACKED_BYTES", 0)
    assert tiny.largest_difference(fused, run()) < 1e-5


@pytest.mark.skipif(not prepacked.can_prepack(torch.bfloat16), reason="needs a CPU with bf16")
def test_bf16_follows_the_fp32_run(used):
    start = reference.trained(with_lora("qwen3"))
    runs = [tiny.weights(fit(with_lora("qwen3"), {"precision": precision})) for precision in ("32-true", "bf16-mixed")]
    moves = [torch.cat([(weight - start[name]).flatten() for name, weight in run.items()]) for run in runs]
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[0].norm()
    assert used["blocks"] == 2 * 2 * 6  # runs, blocks, and the trials with the steps


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gpt2"])
def test_predictions_are_those_of_generate(family, used):
    module = CausalLM(tiny.model(family), tokenizer=tiny.tokenizer(), generation={"max_new_tokens": 6})
    batches = tiny.trainer().predict(module, FineTuneData(predict=ROWS[:4]))
    expected = [reference.greedy(tiny.model(family), tiny.tokenizer(), row["prompt"], 6) for row in ROWS[:4]]
    assert [row.token_ids for batch in batches for row in batch] == expected
    assert used["copies"] == 2 * 4 + 1


def test_copies_stay_within_their_room_and_saving_memory_makes_none(used, monkeypatch):
    fit(with_lora("llama"), activation_checkpointing=True)
    assert not used["copies"] and used.pop("blocks")
    model = with_lora("llama").get_base_model()
    monkeypatch.setattr(fusions, "MAX_PREPACKED_BYTES", 2 * 4 * model.lm_head.weight.numel())
    fit(with_lora("llama"))
    assert used["copies"] == 2


def test_an_interrupted_run_leaves_the_model_as_it_was():
    model = with_lora("llama").get_base_model()
    model_fusions = fusions.Fusions()
    model_fusions.find(model, torch.float32, training=True)
    with pytest.raises(KeyboardInterrupt), overriding(model_fusions.overrides()):
        model.lm_head(torch.ones(1, 32))
        raise KeyboardInterrupt
    assert not any("forward" in vars(module) for module in model.modules())
    with overriding(copy.deepcopy(model_fusions).overrides()):
        assert "forward" not in vars(model.lm_head)


@pytest.mark.parametrize("hooked_in", ["forward", "backward"])
def test_a_recomputed_block_does_the_same_when_a_hook_has_come_or_gone(hooked_in):
    class Hook(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if hooked_in == "forward":
                self.add(module)

        def on_before_backward(self, trainer, module, loss):
            if hooked_in == "forward":
                self.handle.remove()
            else:
                self.add(module)

        def on_train_batch_end(self, *_):
            self.handle.remove()

        def add(self, module):
            self.handle = module.network.blocks()[-1].register_forward_pre_hook(lambda *_: None)

    plain = fit(tiny.model(), activation_checkpointing=False)
    hooked = fit(tiny.model(), {"callbacks": [Hook()]}, activation_checkpointing=True)
    assert tiny.largest_difference(tiny.weights(plain), tiny.weights(hooked)) < 1e-5
