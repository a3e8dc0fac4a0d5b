"""Mixtures of experts, models inside larger ones, tokens that a base never learnt, and other people's adapters."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.common.errors import as_usage_error
from lit_ft.compute.network import Route
from tests import architectures, reference, tiny
from tests.conftest import SMOLLM
from tests.data.helpers import templates, with_template
from tests.models.test_loading import DIALOGUE, fit
from tests.processes import python

pytestmark = pytest.mark.usefixtures("no_plots")
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def assert_same_logits(model, expected):
    assert torch.allclose(reference.logits(model), reference.logits(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "lora", "adapts_experts"),
    [
        ("qwen3_moe", {}, False),
        ("deepseek_v3", {}, True),
        ("deepseek_v3", {"experts": False}, False),
        ("qwen2_moe", {"dropout": 0.1}, False),
        ("qwen2_moe", {"use_dora": True}, False),
        *((family, {"target_modules": SEVEN}, True) for family in ("qwen3_moe", "mixtral", "gpt_oss")),
        ("mixtral", {"target_modules": SEVEN, "experts": False, "dropout": 0.1}, False),
        *((family, {"experts": True}, True) for family in ("llama4_text", "granitemoe", "qwen2_moe")),
    ],
    ids=str,
)
@pytest.mark.slow
def test_users_choose_the_experts_and_are_told(family, lora, adapts_experts, capsys):
    module = fit(architectures.save(family, "base"), lora={"r": 2, **lora})
    moved = [name for name, weight in tiny.exported("run").items() if "lora_B" in name and weight.any()]
    assert any(".experts." in name for name in moved) == adapts_experts and any("o_proj" in name for name in moved)
    assert ("and the experts" if adapts_experts else "The experts are frozen") in capsys.readouterr().err
    plain = PeftModel.from_pretrained(reference.load("base"), "run/model")
    assert plain.get_nb_trainable_parameters()[1] == module.engine.loaded.size
    assert_same_logits(plain, module.model)


def test_adapters_that_experts_cannot_have_are_refused(llama, saved):
    with pytest.raises(UsageError, match=r"no dropout. Remove it, or set model.lora.experts=false"):
        fit(saved("mixtral"), lora={"target_modules": SEVEN, "dropout": 0.1})
    with pytest.raises(UsageError, match="no fused expert weights"):
        fit(llama, lora={"experts": True})


@pytest.mark.parametrize("packing", ["auto", False])
def test_padding_gives_no_nan_where_the_embedding_of_token_0_is_zero(packing):
    model = architectures.model("gemma3n_text", pad_token_id=0)
    tokenizer = tiny.tokenizer(pad_token="<s>")
    tokenizer.backend_tokenizer.post_processor = None
    module = CausalLM(model, tokenizer=tokenizer, packing=packing)
    tiny.trainer(precision="bf16-mixed").fit(module, FineTuneData(tiny.rows(3)))
    assert module.network.route is (Route.PACKED if packing else Route.PADDED)
    assert module.engine.backend.gradient_norm() < float("inf")


def test_a_route_with_the_right_logits_and_a_wrong_gradient_is_caught(capsys):
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda _, x, y: y if len(y) > 1 else 2 * y - y.detach())
    assert fit(model, tokenizer=tiny.tokenizer()).network.route is Route.PADDED
    assert "another gradient" in capsys.readouterr().err


def test_a_run_that_learnt_nothing_has_failed(llama):
    with pytest.raises(UsageError, match=r"learnt nothing.* 3 steps of 3"):
        fit(llama, loss=lambda logits, labels: logits.sum(-1) * torch.nan)
    assert not Path("run/model").exists()
    assert json.loads(Path("run/run.json").read_text())["status"].startswith("failed")


def with_tower(family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    text = architectures.config("qwen3_5_text" if family == "qwen3_5" else "mistral", vocab_size=320)
    if family == "mistral3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    Path("base/preprocessor_config.json").write_text("{}")
    return lambda folder: transformers.AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.slow
def test_an_export_works_wherever_its_base_does(family, lora, cli):
    loaders = [with_tower(family)]
    if family == "qwen3_5":  # it also has a class for text alone
        loaders.append(reference.load)
    trained = fit("base", lora=lora).model
    flags = [] if lora is None else ["--merge"]
    assert cli("export", "run", "whole", *flags)[0] == 0
    for load in loaders:
        assert_same_logits(
            load("run/model") if lora is None else PeftModel.from_pretrained(load("base"), "run/model"), trained
        )
        assert_same_logits(load("whole"), trained)
    assert_same_logits(CausalLM("run/model").model, trained)
    base, whole = (loaders[0](folder).get_encoder("image").state_dict() for folder in ("base", "whole"))
    assert tiny.largest_difference(base, whole) == 0 and Path("whole/preprocessor_config.json").exists()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    ("rows", "whole"), [(0, None), (7, None), (7, ["embed_tokens", "lm_head"]), (-1, None)], ids=str
)
@pytest.mark.slow
def test_an_adapter_that_peft_made_after_a_resize_trains_on_and_exports(family, rows, whole):
    tokenizer = tiny.tokenizer()
    spare_tokens = 16 if rows < 0 else 0  # a base with spare embeddings shrinks
    tiny.save(family, "base", vocab_size=len(tokenizer) + spare_tokens)
    tokenizer.add_tokens(["<new>"])

    def resized():
        model = reference.load("base")
        model.resize_token_embeddings(len(tokenizer) + max(rows, 0), mean_resizing=False)
        return model

    theirs = get_peft_model(
        resized(), LoraConfig(target_modules=["v_proj"], modules_to_save=whole, init_lora_weights=False)
    )
    theirs.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    assert_same_logits(CausalLM("adapter").model, theirs)
    trained = fit("adapter").model
    assert_same_logits(PeftModel.from_pretrained(resized(), "run/model"), trained)
    assert_same_logits(CausalLM("run/model").model, trained)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.slow
def test_template_tokens_that_the_base_never_learnt_are_trained(family, cli, capsys):
    tokenizer = with_template("qwen2_5")
    model = tiny.model(family, vocab_size=len(tokenizer) + 2)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[end] = layer.weight.data[-1]
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    trained = fit("base", DIALOGUE * 4, lora={}).model
    assert "never learnt <|im_end|>, so" in capsys.readouterr().err
    assert cli("export", "run", "merged", "--merge")[0] == 0
    [path] = Path("run/checkpoints").glob("*2.ckpt")
    for other in (
        AutoPeftModelForCausalLM.from_pretrained("run/model"),
        reference.load("merged"),
        CausalLM.load_from_checkpoint(path).model,
    ):
        assert_same_logits(other, trained)
    moved = (reference.load("merged").lm_head.weight != model.lm_head.weight).any(1)
    assert moved.nonzero().tolist() == [[end]]
    assert not any(
        "trainable_tokens" in name for name in fit("base", [{"text": "the cat"}], "text", lora={}).engine.trainable()
    )


@pytest.mark.slow
@pytest.mark.download
def test_a_real_base_model_learns_to_stop_under_its_chat_template():
    words = "lamp door kettle river stone apple chair cloud".split()  # noqa: SIM905
    rows = [{"prompt": f"Repeat: {word}", "completion": f"The word is {word}."} for word in words]
    template = str((templates() or pytest.skip("needs trl"))["smollm2"])
    module = CausalLM(SMOLLM, lora={}, chat_template=template, generation={"max_new_tokens": 12})
    data = FineTuneData(rows, test=rows, batch_size=4)
    trainer = tiny.trainer("run", max_epochs=12, enable_checkpointing=False)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/test/exact_match"] == 1


def test_greedy_decoding_does_not_inherit_the_models_penalties(llama):
    def answers(folder, **generation):
        module = CausalLM(folder, generation={"max_new_tokens": 24, **generation})
        return [row.token_ids for row in tiny.trainer().predict(module, FineTuneData(predict=tiny.rows(6)))[0]]

    shutil.copytree(llama, "base")
    Path("base/generation_config.json").write_text(
        '{"repetition_penalty": 3.0, "num_beams": 2, "no_repeat_ngram_size": 1}'
    )
    assert answers("base") == answers(llama) != answers("base", repetition_penalty=3.0)


def test_a_gated_repository_says_how_to_get_in():
    cause = OSError("You are trying to access a gated repo.\nMake sure to have access to it.")
    with pytest.raises(UsageError, match=r"gated repo. Ask for access .*hf auth login"), as_usage_error("Can't load"):
        raise cause


@pytest.mark.slow
def test_no_hub_kernel_is_asked_for(llama):
    code = "import kernels, lit_ft, sys; kernels.get_kernel = lambda *a, **k: sys.exit(7); "
    done = python("-c", f"{code}lit_ft.CausalLM({llama!r}, lora={{}}).model; import kernels, bitsandbytes")
    assert done.returncode == 0 and "kernel" not in done.stderr, done.stderr


@pytest.mark.slow
def test_lora_doesnt_import_bitsandbytes_and_qlora_still_works_afterwards(llama):
    code = (
        f"import lit_ft, sys; lit_ft.CausalLM({llama!r}, lora={{}}).model; assert 'bitsandbytes' not in sys.modules; "
    )
    code += f"model = lit_ft.CausalLM({llama!r}, lora={{}}, quantize='nf4').model; "
    done = python("-c", f"{code}assert any(type(m).__module__ == 'peft.tuners.lora.bnb' for m in model.modules())")
    assert done.returncode == 0, done.stderr
