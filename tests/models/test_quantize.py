from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from lit_ft import CausalLM, Checkpoints, FineTuneData, UsageError
from lit_ft.models.quantize import bitsandbytes_config, keep_differentiable
from tests import architectures, reference, tiny

pytest.importorskip("bitsandbytes")
ROWS = tiny.rows(8)
SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for bitsandbytes' blocks of 64."""
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128)


def fit(folder, quantize, trainer, val=None, **fit_options):
    module = CausalLM(folder, quantize=quantize, lora={"r": 4}, optim=SGD, generation={"max_new_tokens": 3})
    trainer.fit(module, FineTuneData(ROWS, val, batch_size=4, shuffle=False), **fit_options)
    return module


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_validation_does_not_change_later_gradients(wide, quantize):
    module = CausalLM(wide, quantize=quantize, lora={"r": 4})

    def gradients():
        loss = reference.model_loss(module.model.train(), *reference.encode(tiny.tokenizer(), ROWS[0]))
        return dict(
            zip(
                module.engine.trainable(),
                torch.autograd.grad(loss, list(module.engine.trainable().values())),
                strict=True,
            )
        )

    before = gradients()
    tiny.trainer().validate(module, FineTuneData(val=ROWS), verbose=False)
    assert tiny.largest_difference(gradients(), before) == 0
    assert {p.dtype for p in module.parameters()} & {torch.uint8, torch.int8}


def test_nf4_trains_as_plain_peft_does_on_the_rounded_weights(wide):
    rounded = transformers.AutoModelForCausalLM.from_pretrained(
        wide, quantization_config=bitsandbytes_config("nf4", torch.float32, [])
    )
    keep_differentiable(rounded)
    plain = reference.load(wide)
    plain.load_state_dict(rounded.dequantize().state_dict())
    torch.manual_seed(0)
    plain = get_peft_model(plain, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    module = CausalLM(wide, quantize="nf4", lora={"r": 4}, optim=SGD)
    module.engine.load_weights(reference.trained(plain), "peft's start")
    tiny.trainer().fit(module, FineTuneData(ROWS, batch_size=4, shuffle=False))
    reference.train(plain, tiny.tokenizer(), ROWS, 4, [torch.optim.SGD(plain.parameters(), 0.05)])
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5


@pytest.mark.parametrize(("quantize", "tolerance"), [("nf4", 1e-4), ("int8", 0.1)])  # int8 rounds activations too
def test_dora_on_quantized_weights_trains_as_plain_peft_does_on_the_rounded_ones(wide, quantize, tolerance):
    rounded = reference.load(wide, quantization_config=bitsandbytes_config(quantize, torch.float32, []))
    plain = reference.load(wide)
    plain.load_state_dict(rounded.dequantize().state_dict())
    plain = get_peft_model(plain, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", use_dora=True))
    start = reference.trained(plain)
    module = CausalLM(wide, quantize=quantize, lora={"r": 4, "use_dora": True}, optim=SGD)
    module.engine.load_weights(start, "peft's start")
    tiny.trainer().fit(module, FineTuneData(ROWS, batch_size=4, shuffle=False))
    reference.train(plain, tiny.tokenizer(), ROWS, 4, [torch.optim.SGD(plain.parameters(), 0.05)])
    assert tiny.update_error(start, tiny.weights(module), reference.trained(plain)) < tolerance


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.slow
def test_the_adapters_of_gemma_3ns_coefficients_are_trained(tmp_path, quantize):
    module = fit(architectures.save("gemma3n_text", tmp_path / "model"), quantize, tiny.trainer())
    of_altup = [weight for name, weight in tiny.weights(module).items() if "_coefs.lora_B." in name]
    assert len(of_altup) == 8 and all(weight.any() for weight in of_altup)
    assert module.model.config.altup_coef_clip is not None


def test_int8_takes_the_four_dimensions_of_latent_attention(tmp_path):
    folder = architectures.save("deepseek_v3", tmp_path / "model", first_k_dense_replace=4)
    expected = reference.logits(reference.load(folder))
    actual = reference.logits(CausalLM(folder, quantize="int8", lora={"r": 2}).model)
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("quantize", "tolerance"), [("nf4", 1e-4), ("int8", 0.1)])
@pytest.mark.slow
def test_resume_and_merge(wide, quantize, tolerance, cli):
    unbroken = fit(wide, quantize, tiny.trainer(max_epochs=2))
    fit(wide, quantize, tiny.trainer("run"))
    resumed = fit(wide, quantize, tiny.trainer("run", max_epochs=2), ckpt_path="last")
    assert tiny.largest_difference(tiny.weights(unbroken), tiny.weights(resumed)) == 0
    assert cli("export", "run", "merged", "--merge")[0] == 0
    assert "quantization_config" not in Path("merged/config.json").read_text()
    assert (reference.logits(reference.load("merged")) - reference.logits(resumed.model)).abs().max() < tolerance


@pytest.mark.slow
def test_a_base_that_is_stored_quantized_follows_the_same_rules(wide, cli):
    CausalLM(wide, quantize="nf4").model.save_pretrained("stored")
    tiny.tokenizer().save_pretrained("stored")
    with pytest.raises(UsageError, match="Quantized weights can't be trained"):
        tiny.trainer().fit(CausalLM("stored"), FineTuneData(ROWS))
    trained = [
        tiny.weights(fit(*arguments))
        for arguments in (("stored", None, tiny.trainer("run")), (wide, "nf4", tiny.trainer()))
    ]
    assert tiny.largest_difference(*trained) < 1e-6
    assert "stored quantized" in cli("export", "run", "merged", "--merge")[2]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(("quantize", "bits"), [("nf4", 4), ("int8", 8)])
@pytest.mark.slow
def test_experts_are_quantized_and_train_as_their_rounded_weights_would(family, quantize, bits, cli, no_plots):
    folder = architectures.save(family, "base")
    rows = tiny.rows(4)
    options = {"optim": {"name": "sgd", "lr": 0.5}, "tokenizer": tiny.tokenizer(), "generation": {"max_new_tokens": 1}}
    module = CausalLM(folder, lora={"r": 2, "experts": True}, quantize=quantize, **options)
    fused = {n: p for n, p in reference.load(folder).named_parameters() if ".experts." in n and p.ndim == 3}
    held = sum(
        p.nbytes for name, p in module.model.named_parameters() if ".experts." in name and name.endswith("_proj")
    )
    assert 8 * held == bits * sum(weight.numel() for weight in fused.values())
    start = tiny.weights(module)
    tiny.trainer("run", callbacks=[Checkpoints()]).fit(module, FineTuneData(rows, val=rows))
    for name, step in (("rounded", 0), ("merged", 1)):
        assert (
            cli("export", f"run/checkpoints/step-0000000{step}.ckpt", name, "--merge", f"--pretrained={folder}")[0] == 0
        )
    rounded = reference.load("rounded")
    assert all(0 < (rounded.get_parameter(n) - p).norm() < 2.5 / 2**bits * 1.2 * p.norm() for n, p in fused.items())
    if quantize == "nf4":  # int8 also rounds the activations of its linear layers
        plain = CausalLM("rounded", lora={"r": 2, "experts": True}, **options)
        plain.engine.load_weights(start, "the start")
        tiny.trainer().fit(plain, FineTuneData(rows))
        assert tiny.update_error(start, tiny.weights(module), tiny.weights(plain)) < 1e-4
        assert torch.allclose(reference.logits(reference.load("merged")), reference.logits(module.model), atol=1e-4)


def save_as(method, folder):
    """A checkpoint in a format of 8 or 4 bits, and beside it the same values unpacked."""
    model = architectures.model("llama" if method == "fp8" else "gpt_oss", intermediate_size=64)
    weights = model.state_dict()
    for name, weight in list(weights.items()):
        if method == "fp8" and name.endswith("_proj.weight"):
            weights[name] = (64 * weight).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 64)
            weight.copy_(weights[name].float() / 64)
        elif method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            codes = torch.randint(16, weights.pop(name).mT.shape).unflatten(-1, (-1, 32))
            weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5).byte()
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            weight.copy_(torch.cat([sizes, -sizes])[codes].flatten(-2).mT / 32)
    model.save_pretrained("unpacked")
    model.config.quantization_config = {
        "quant_method": method,
        **({"weight_block_size": [16, 16]} if method == "fp8" else {}),
    }
    model.config.save_pretrained(folder)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, f"{folder}/model.safetensors")


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
@pytest.mark.slow
def test_a_checkpoint_in_fp8_or_mxfp4_trains_as_its_unpacked_weights_do(method, quantize):
    save_as(method, "packed")
    runs = [
        CausalLM(folder, lora={}, quantize=quantize, tokenizer=tiny.tokenizer(), optim={"name": "sgd", "lr": 0.5})
        for folder in ("packed", "unpacked")
    ]
    start = tiny.weights(runs[1])
    for module in runs:
        tiny.trainer().fit(module, FineTuneData(tiny.rows(4)))
    assert tiny.update_error(start, *map(tiny.weights, runs)) < 1e-4


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_model_that_reads_a_quantized_weight_itself_is_refused(saved, quantize):
    module = CausalLM(saved("mamba"), quantize=quantize, lora={"r": 2})
    with pytest.raises(UsageError, match=r"fails on quantized weights .* MambaMixer reads .* Remove model\.quantize"):
        tiny.trainer().fit(module, FineTuneData(tiny.rows(2)))


def test_another_error_of_a_quantized_model_is_not_blamed_on_quantization(wide, monkeypatch):
    def fail(*_):
        raise RuntimeError("a fault of the device")

    monkeypatch.setattr("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", fail)
    with pytest.raises(RuntimeError, match="a fault of the device"):
        tiny.trainer().fit(CausalLM(wide, quantize="nf4", lora={"r": 2}), FineTuneData(tiny.rows(2)))


@pytest.mark.parametrize(
    ("family", "kernel", "options", "is_used"),
    [
        ("mamba", "mamba_inner_fn", {"lora": {}}, False),
        ("granitemoehybrid", "mamba2_split_conv1d_scan_combined", {"lora": {"target_modules": ["out_proj"]}}, False),
        ("granitemoehybrid", "mamba2_split_conv1d_scan_combined", {"lora": {}, "quantize": "nf4"}, False),
        ("granitemoehybrid", "mamba2_split_conv1d_scan_combined", {"lora": {}}, True),
    ],
    ids=["adapted x_proj", "adapted out_proj", "quantized out_proj", "plain out_proj"],
)
def test_only_plain_weights_reach_mambas_all_in_one_kernel(family, kernel, options, is_used, monkeypatch):
    calls = []
    monkeypatch.setattr(f"transformers.models.{family}.modeling_{family}.{kernel}", lambda *_, **__: calls.append(1))
    (tiny if family in tiny.FAMILIES else architectures).model(family).save_pretrained("model")
    model = CausalLM("model", tokenizer=tiny.tokenizer(), **options).model.train()
    model(input_ids=torch.arange(5, 11)[None], use_cache=False)
    assert bool(calls) == is_used
