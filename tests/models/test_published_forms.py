"""A whole export has the tensors of its base under their published names, and loads with none missing."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from lit_ft import CausalLM, FineTuneData
from lit_ft._compat.torch import persistent_buffers
from lit_ft.training.export import write_checkpoint
from tests import architectures, reference, tiny
from tests.models.test_quantize import save_as

_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VIT_FOR_SMALL_IMAGES = {**_VIT, "image_size": 28, "patch_size": 14}
_LLAMA4_PROJECTOR = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
_QWEN_VIT = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_GEMMA4_TOWERS = {
    "vision_config": {**_VIT, "num_key_value_heads": 2, "position_embedding_size": 8, "use_clipped_linears": True},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
}
_GEMMA3N_TOWERS = {
    "vision_config": {"model_args": {"channel_multiplier": 0.02}},
    "audio_config": {"hidden_size": 16, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2},
}

# The families that are published inside a multimodal model: that model's type, its language model and its other parts.
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": _VIT_FOR_SMALL_IMAGES, "mm_tokens_per_image": 4}),
    "gemma3n": ("gemma3n_text", _GEMMA3N_TOWERS),
    "gemma4": ("gemma4_text", _GEMMA4_TOWERS),
    "llama4": ("llama4_text", {"vision_config": {**_VIT_FOR_SMALL_IMAGES, **_LLAMA4_PROJECTOR}}),
    "mistral3": ("ministral3", {"vision_config": _VIT}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VIT}),
}
QUICK = ("llama4", "qwen3_5")
CASES = [
    *(pytest.param(name, False, marks=pytest.mark.slow) for name in (*architectures.ALL, *MULTIMODAL)),
    *(pytest.param(name, True, marks=() if name in QUICK else pytest.mark.slow) for name in ("mixtral", *MULTIMODAL)),
]


def is_of_a_tower(name):
    return any(word in name for word in ("vision", "visual", "audio", "projector"))


def save_base(family):
    """Save a tiny model of a family into `base`, and return the auto class that loads all of it."""
    if family not in MULTIMODAL:
        architectures.save(family, "base")
        return transformers.AutoModelForCausalLM

    if family == "gemma3n":
        pytest.importorskip("timm", reason="Gemma 3n's image encoder needs timm")
    text_family, parts = MULTIMODAL[family]
    config = transformers.AutoConfig.for_model(family, text_config=architectures.config(text_family).to_dict(), **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, buffer in persistent_buffers(model).items():
        if is_of_a_tower(name) and buffer.is_floating_point():
            buffer.uniform_()  # with its default value, one that was lost would go unnoticed
    model.save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return transformers.AutoModelForImageTextToText


def export(merge, **options):
    """Export `base` with a change to each trained weight, and return the changed model's logits."""
    module = CausalLM("base", **{"lora": {"r": 2} if merge else None, **options})
    weights = module.engine.trainable()
    for parameter in weights.values():
        parameter.data = parameter.data + 0.02 * torch.randn_like(parameter)
    weights = persistent_buffers(module.engine.loaded.model) | weights
    write_checkpoint(module.spec, weights, "the test", Path("out"), None, module.generation, merge)
    return reference.logits(module.model)


@pytest.mark.parametrize(("family", "merge"), CASES)
@pytest.mark.slow
def test_a_whole_export_has_the_bases_tensors_and_the_trained_logits(family, merge):
    auto_class = save_base(family)
    trained = export(merge)
    written, base = load_file("out/model.safetensors"), load_file("base/model.safetensors")
    assert written.keys() == base.keys()
    assert all(torch.equal(written[name], base[name]) for name in filter(is_of_a_tower, base))
    loaded, report = auto_class.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert torch.allclose(reference.logits(loaded), trained, atol=1e-3)


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.slow
def test_a_base_that_is_published_quantized_is_exported_with_its_unpacked_tensors(method, merge):
    save_as(method, "base")
    trained = export(merge, tokenizer=tiny.tokenizer())
    assert load_file("out/model.safetensors").keys() == load_file("unpacked/model.safetensors").keys()
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and not hasattr(loaded.config, "quantization_config")
    assert torch.allclose(reference.logits(loaded), trained, atol=1e-3)


@pytest.mark.parametrize("family", MULTIMODAL)
@pytest.mark.slow
def test_a_language_model_starts_as_it_is_in_its_multimodal_model_and_its_adapter_loads_there(family):
    auto_class = save_base(family)
    base = auto_class.from_pretrained("base")
    assert torch.allclose(reference.logits(CausalLM("base").model), reference.logits(base), atol=1e-4)
    trained = export(merge=False, lora={"r": 2})
    assert torch.allclose(reference.logits(PeftModel.from_pretrained(base, "out")), trained, atol=1e-3)


def add_to_base(tensors, **config_changes):
    """Add tensors to the file of `base`, and fields to its config."""
    save_file(load_file("base/model.safetensors") | tensors, "base/model.safetensors", {"format": "pt"})
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | config_changes))


@pytest.mark.parametrize(
    ("family", "name", "merge"),
    [
        ("qwen3_5", "mtp.fc.weight", True),
        pytest.param("qwen3_next", "mtp.fc.weight", False, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "model.layers.61.eh_proj.weight", False, marks=pytest.mark.slow),
        pytest.param("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight", True, marks=pytest.mark.slow),
    ],
)
def test_tensors_that_only_other_programs_read_are_kept(family, name, merge, monkeypatch):
    monkeypatch.setattr("lit_ft.training.export.FILE_BYTES", 50_000)
    save_base(family)
    tensor = torch.randn(128, 128)
    add_to_base({name: tensor})
    export(merge)
    files = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == load_file("base/model.safetensors").keys()
    assert torch.equal(load_file(Path("out", files[name]))[name], tensor)


@pytest.mark.slow
def test_quantized_prediction_layers_are_left_out_of_the_weights_and_the_config(capsys):
    save_base("qwen3_next")
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    layer = {"mtp.fc.weight": torch.ones(16, 16).to(torch.float8_e4m3fn), "mtp.fc.weight_scale_inv": torch.ones(1, 1)}
    add_to_base(layer, quantization_config=fp8, mtp_num_hidden_layers=1)
    export(merge=False)
    assert "multi-token prediction" in capsys.readouterr().err
    assert not layer.keys() & load_file("out/model.safetensors").keys()
    assert json.loads(Path("out/config.json").read_text())["mtp_num_hidden_layers"] == 0


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "adapter"])
def test_an_export_has_the_bases_files_and_others_may_read_them(lora):
    tiny.save("llama", "base")
    for name in ("tokenizer.model", "LICENSE"):
        Path("base", name).write_text(name)
    umask = os.umask(0o027)
    try:
        export(merge=False, lora=lora, special_tokens={"extra": ["<new>"]})
    finally:
        os.umask(umask)

    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}
    assert all(Path("out", name).read_text() == name for name in ("tokenizer.model", "LICENSE"))
    new_id = transformers.AutoTokenizer.from_pretrained("out").convert_tokens_to_ids("<new>")
    config = json.loads(Path("out/tokenizer_config.json").read_text())
    assert config["add_bos_token"] is True
    listed = config["added_tokens_decoder"][str(new_id)]
    assert new_id == len(tiny.tokenizer()) and (listed["content"], listed["special"]) == ("<new>", True)


@pytest.mark.parametrize(("legacy", "tokens"), [(True, ["<s>", "▁", "a"]), (False, ["<s>", "a"])])
def test_an_export_tokenizes_as_its_base_does_after_a_special_token(legacy, tokens):
    tiny.model().save_pretrained("base")
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a"])}
    transformers.LlamaTokenizer(vocabulary).save_pretrained("base")
    config_file = Path("base/tokenizer_config.json")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"legacy": legacy}))
    export(merge=False)
    for folder in ("base", "out"):
        assert transformers.AutoTokenizer.from_pretrained(folder).tokenize("<s>a") == tokens


def test_the_bases_vocabulary_file_is_not_copied_beside_another_tokenizer(llama):
    tiny.save("llama", "base")
    Path("base/tokenizer.model").write_text("another vocabulary")
    export(merge=False, tokenizer=llama)
    assert not Path("out/tokenizer.model").exists()


def test_a_model_whose_folder_is_gone_is_still_exported(no_plots):
    folder = tiny.save("llama", Path("base").resolve())
    module = CausalLM(reference.load(folder), generation={"max_new_tokens": 1})
    assert module.tokenizer.name_or_path == folder
    shutil.rmtree(folder)
    tiny.trainer("run").fit(module, FineTuneData(tiny.rows(2)))
    assert torch.allclose(reference.logits(reference.load("run/model")), reference.logits(module.model), atol=1e-5)
