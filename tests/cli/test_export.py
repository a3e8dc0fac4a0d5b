import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from lit_ft import CausalLM, FineTuneData
from lit_ft.checkpoints.checkpoint import Checkpoint
from tests import hub, reference, tiny


def fit(pretrained, **options):
    module = CausalLM(pretrained, optim={"lr": 1e-2}, generation={"max_new_tokens": 1}, **options)
    tiny.trainer("run").fit(module, FineTuneData(tiny.rows(6), {"a|<b>": tiny.rows(2)}, batch_size=2))
    return reference.logits(module.model)


@pytest.mark.parametrize(
    ("family", "options", "merge"),
    [
        ("llama", {"freeze_layers": 1}, False),
        ("llama", {"lora": {}}, False),
        ("llama", {"lora": {"use_dora": True}}, True),
        ("gpt2", {"lora": {}}, True),
        ("qwen3", {"lora": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}}, True),  # tied
        ("qwen3", {"lora": {"modules_to_save": ["lm_head"]}}, True),
        ("qwen3", {"lora": {}, "special_tokens": {"pad_token": "<pad>"}}, True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_export_gives_the_trained_logits(cli, saved, family, options, merge):
    trained = fit(saved(family), **options)
    flags = ["--merge"] if merge else []
    status, _, messages = cli("export", "run/checkpoints/step-00000003.ckpt", "out", *flags)
    assert status == 0, messages
    is_adapter = "lora" in options and not merge
    loaded = AutoPeftModelForCausalLM.from_pretrained("out") if is_adapter else reference.load("out")
    assert Path("out/adapter_config.json").exists() == is_adapter
    assert torch.allclose(reference.logits(loaded), trained, atol=1e-4)


@pytest.mark.slow
def test_the_dtype_is_chosen(cli, llama):
    fit(llama, lora={})
    cli("export", "run", "out", "--merge", "--dtype=bfloat16")
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.slow
def test_a_moved_base_is_named_and_another_one_is_refused(cli, llama, saved):
    shutil.copytree(llama, "base")
    trained = fit("base", lora={})
    Path("base").rename("moved")
    assert "does not exist" in cli("export", "run", "out")[2]
    assert "model.pretrained has changed" in cli("export", "run", "out", "--pretrained", saved("cohere"))[2]
    assert not Path("out").exists()
    assert cli("export", "run", "out", "--pretrained=moved", "--merge")[0] == 0
    assert torch.allclose(reference.logits(reference.load("out")), trained, atol=1e-4)
    assert "is not an empty folder" in cli("export", "run", "out")[2]


@pytest.mark.slow
def test_a_checkpoint_cannot_ask_for_code_to_be_run(cli, llama):
    fit(llama)
    path = "run/checkpoints/step-00000003.ckpt"
    checkpoint = torch.load(path)
    checkpoint["hyper_parameters"].update(optim={"name": "planted.X"}, loss="planted.x", trust_remote_code=True)
    torch.save(checkpoint, path)
    assert not {"optim", "loss", "trust_remote_code"} & Checkpoint.open(Path(path)).model_options().keys()
    assert cli("export", path, "out")[0] == 0


@pytest.mark.slow
def test_load_from_checkpoint(llama):
    trained = fit(llama, lora={"r": 2})
    assert torch.equal(
        reference.logits(CausalLM.load_from_checkpoint("run/checkpoints/step-00000003.ckpt").model), trained
    )


@pytest.mark.slow
def test_a_push_uploads_the_folder_with_a_model_card(llama):
    fit(llama, lora={})
    with hub.serving() as server:
        refused = hub.run_against(server, "export", "run", "kept", "--push=me/tuned", token="wrong")
        done = hub.run_against(server, "export", "run", "out", "--push=me/tuned")
    assert refused.returncode == 2 and "kept is written, but the push" in refused.stderr
    assert Path("kept/README.md").exists()
    assert done.returncode == 0, done.stderr
    assert server.created["name"] == "tuned"
    assert server.created.get("private") or server.created["visibility"] == "private"
    assert server.files == {path.name: path.read_bytes() for path in Path("out").iterdir()}
    card = server.files["README.md"].decode()
    assert "library_name: peft" in card and "| validation a&#124;&#60;b&#62; | loss |" in card and llama not in card


@pytest.mark.slow
def test_a_push_replaces_an_earlier_model_and_leaves_other_files(llama, cli):
    fit(llama, lora={})
    assert cli("export", "run", "adapter")[0] == 0
    others = {"results.json": b"{}", "old/config.json": b"{}"}
    earlier = {path.name: path.read_bytes() for path in Path("adapter").iterdir()}
    earlier |= dict.fromkeys(("model.safetensors.index.json", "model-00001-of-00002.safetensors", "model.gguf"), b"old")
    with hub.serving(earlier | others) as server:
        done = hub.run_against(server, "export", "run", "merged", "--merge", "--push=me/tuned")
    assert done.returncode == 0, done.stderr
    assert server.files == {path.name: path.read_bytes() for path in Path("merged").iterdir()} | others
