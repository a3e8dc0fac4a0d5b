"""Where models come from, and that an export is the trained model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import reference, tiny

DIALOGUE = [{"messages": [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]}]


def fit(pretrained, rows=None, folder="run", **options):
    module = CausalLM(pretrained, **{"optim": {"lr": 1e-2}, "generation": {"max_new_tokens": 2}, **options})
    tiny.trainer(folder).fit(module, FineTuneData(rows or tiny.rows(6), batch_size=2))
    return module


@pytest.mark.parametrize("family", ["llama", "qwen3", "mixtral"])
@pytest.mark.slow
def test_a_full_export_gives_the_trained_logits_in_plain_transformers(saved, family):
    trained = reference.logits(fit(saved(family)).model)
    assert torch.allclose(reference.logits(reference.load("run/model")), trained, atol=1e-5)
    assert not torch.allclose(reference.logits(reference.load(saved(family))), trained, atol=1e-2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"lora": {}}),
        ("gpt2", {"lora": {}}),
        ("mamba", {"lora": {}}),
        ("llama", {"lora": {}, "freeze_layers": 1}),
        ("llama", {"lora": {"use_dora": True, "modules_to_save": ["lm_head"]}}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_adapter_gives_the_trained_logits_in_plain_peft(saved, family, options, monkeypatch, tmp_path):
    shutil.copytree(saved(family), "base")
    trained = reference.logits(fit("base", **options).model)
    monkeypatch.chdir("/")  # the adapter must find a base that was named by a relative path
    assert torch.allclose(
        reference.logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")), trained, atol=1e-5
    )
    assert not torch.allclose(reference.logits(reference.load(saved(family))), trained, atol=1e-2)


@pytest.mark.slow
def test_an_exported_adapter_trains_on(llama):
    first = fit(llama, lora={"r": 4})
    second = CausalLM("run/model")
    assert tiny.largest_difference(tiny.weights(second), tiny.weights(first)) == 0
    third = fit("run/model", folder="again", lora={"r": 4})
    assert tiny.largest_difference(tiny.weights(third), tiny.weights(first)) > 1e-3
    assert json.loads(Path("again/model/adapter_config.json").read_text())["base_model_name_or_path"] == llama
    with pytest.raises(UsageError, match=r"r=4.*--merge"):
        fit("run/model", folder="refused", lora={"r": 8})


def test_an_adapter_keeps_its_fp32_weights_on_a_bf16_base(llama):
    first = fit(llama, lora={"modules_to_save": ["lm_head"]})
    second = CausalLM("run/model")
    tiny.trainer(precision="bf16-mixed").validate(second, FineTuneData(val=tiny.rows(1)), verbose=False)
    assert tiny.largest_difference(tiny.weights(second), tiny.weights(first)) == 0


def test_a_peft_object_trains_its_own_adapter(llama):
    peft_model = get_peft_model(reference.load(llama), LoraConfig(r=2, target_modules=["v_proj"]))
    fit(peft_model)
    loaded = PeftModel.from_pretrained(reference.load(llama), "run/model")
    assert torch.allclose(reference.logits(loaded), reference.logits(peft_model), atol=1e-5)
    assert not torch.allclose(reference.logits(loaded), reference.logits(reference.load(llama)), atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_added_tokens_are_trained_and_saved(saved, family, lora):
    rows = [{"prompt": "the <new> cat", "completion": "<new>"}] * 60
    module = fit(
        saved(family), rows, lora=lora, special_tokens={"extra": ["<new>"], "pad_token": "<pad>"}, optim={"lr": 3e-2}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    loaded = AutoPeftModelForCausalLM.from_pretrained("run/model") if lora is not None else reference.load("run/model")
    assert tokenizer.pad_token == "<pad>"
    ids = torch.tensor([tokenizer.encode("the <new> cat")])
    assert torch.allclose(loaded(ids).logits, module.model.eval()(ids).logits, atol=1e-4)
    assert loaded(ids).logits[0, -1].argmax() == tokenizer.convert_tokens_to_ids("<new>")


def test_an_undeclared_end_token_must_be_named_and_adds_no_row(llama):
    with pytest.raises(UsageError, match="special_tokens"):
        fit(llama, tokenizer=tiny.tokenizer(eos_token=None))
    module = fit(llama, tokenizer=tiny.tokenizer(eos_token=None), special_tokens={"eos_token": "</s>"})
    assert module.model.get_input_embeddings().num_embeddings == len(tiny.tokenizer())


@pytest.mark.slow
def test_the_builtin_template_is_exported_if_it_was_used(llama):
    fit(llama, folder="pairs")
    assert transformers.AutoTokenizer.from_pretrained("pairs/model").chat_template is None
    module = fit(llama, DIALOGUE)
    exported = transformers.AutoTokenizer.from_pretrained("run/model")
    prompt = exported.apply_chat_template(DIALOGUE[0]["messages"][:1], add_generation_prompt=True)["input_ids"]
    sequence = module.trainer.datamodule.sets["train"][0].group(0)[0]
    assert sequence.input_ids[: len(prompt)] == prompt
    assert sequence.labels.count(-100) == len(prompt)


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_the_bases_stop_tokens_are_exported_and_its_temperature_is_not(llama, lora):
    shutil.copytree(llama, "base")
    Path("base/generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 7}')
    fit("base", lora=lora)
    exported = json.loads(Path("run/model/generation_config.json").read_text())
    assert "temperature" not in exported and exported["eos_token_id"] == [1, 7]


@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_a_vision_tower_that_comes_with_the_model_is_left_alone(lora):
    text = {**tiny.FAMILIES["llama"], "head_dim": 8, "vocab_size": len(tiny.tokenizer())}
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    module = fit(transformers.AutoModelForCausalLM.from_config(config), tokenizer=tiny.tokenizer(), lora=lora)
    assert module.engine.trainable() and all("language_model" in name for name in module.engine.trainable())


@pytest.mark.slow
def test_pickled_weights_are_read_only_when_asked(llama):
    shutil.copytree(llama, "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.model().state_dict(), "old/pytorch_model.bin")
    with pytest.raises(UsageError, match="allow_pickle"):
        fit("old")
    assert fit("old", allow_pickle=True).trainer.global_step == 3


def test_remote_code_is_not_run(llama):
    shutil.copytree(llama, "custom")
    Path("custom/code.py").write_text("open('ran', 'w')")
    Path("custom/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}))
    with pytest.raises(UsageError, match="trust_remote_code"):
        fit("custom")
    assert not Path("ran").exists()


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "bloom", "mamba"])
def test_freeze_layers_freezes_the_embeddings_and_the_first_blocks(saved, family, capsys):
    module = CausalLM(saved(family), freeze_layers=1)
    embeddings = {layer.weight for layer in module.model.modules() if isinstance(layer, torch.nn.Embedding)}
    for name, parameter in module.model.named_parameters():
        assert parameter.requires_grad == (".0." not in name and parameter not in embeddings), name
    assert ("freezes it too" in capsys.readouterr().err) == module.model.config.tie_word_embeddings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze_layers": 3}, "has 2 blocks"),
        ({"freeze": ["*.attn.*"]}, "matches no trainable parameter"),
        ({"freeze": ["*"]}, "nothing to train"),
        ({"lora": {"rank": 4}}, "'rank' is not one of"),
        ({"lora": {"target_modules": ["q_proj", "v_prj"]}}, "no layer is called 'v_prj'"),
        ({"lora": {"args": {"init_lora_weights": "pissa"}}}, "changes the base weights"),
        ({"config": {"attention_dropuot": 0.1}}, "Did you mean 'attention_dropout'"),
    ],
    ids=str,
)
def test_options_that_would_not_take_effect_are_refused(llama, options, message):
    with pytest.raises(UsageError, match=message):
        fit(llama, **options)
