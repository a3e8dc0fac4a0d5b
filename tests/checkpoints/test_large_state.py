"""Checkpoints in parts and exports in several files, as large models have them."""

import json
from pathlib import Path

import pytest
import torch

from lit_ft import CausalLM, Checkpoints
from lit_ft.checkpoints import parts
from tests import reference, tiny
from tests.parallel.cases import as_if_large
from tests.training.helpers import KillAt, Killed, fit, saved_steps

FULL = {"lora": None}


@pytest.fixture(autouse=True)
def large(no_plots):
    with as_if_large():
        yield


@pytest.mark.slow
def test_a_damaged_part_is_passed_over_and_the_run_ends_bit_equal(llama, capsys):
    with pytest.raises(Killed):
        fit(llama, "run", [KillAt(9)], FULL)
    [path] = Path("run/checkpoints/step-00000008.ckpt").glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    resumed = fit(llama, "run", model=FULL, ckpt_path="last")
    assert "step-00000008.ckpt is damaged" in capsys.readouterr().err
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(fit(llama, "unbroken", model=FULL))) == 0
    loaded = CausalLM.load_from_checkpoint("run/checkpoints/step-00000012.ckpt")
    assert tiny.largest_difference(tiny.weights(loaded), tiny.weights(resumed)) == 0


def test_a_save_that_fails_in_the_background_costs_only_that_checkpoint(llama, monkeypatch, capsys):
    def write(folder, *arguments):
        if "00000008" in folder.name:
            raise OSError(28, "No space left on device")
        return real_write(folder, *arguments)

    real_write = parts.write
    monkeypatch.setattr(parts, "write", write)
    fit(llama, "run", [checkpoints := Checkpoints()], FULL, max_epochs=2)
    assert "no space left on device" in capsys.readouterr().err
    assert saved_steps("run") == [0, 4] and checkpoints.best_step == 4


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", FULL),
        ("qwen3", FULL),
        ("llama", {}),
        ("mixtral", {"lora": {"experts": True, "modules_to_save": ["input_layernorm"]}}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_export_in_several_files_is_the_trained_model(saved, family, options, cli):
    trained = reference.logits(fit(saved(family), "run", model=options, max_epochs=1).model)
    flags = [] if options == FULL else ["--merge"]
    assert cli("export", "run", "out", *flags)[0] == 0
    folders = ["out", "run/model"] if options == FULL else ["out"]
    for folder in folders:
        files = set(json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"].values())
        assert len(files) > 2 and torch.allclose(reference.logits(reference.load(folder)), trained, atol=1e-4)
