"""`lit-ft merge` writes the base plus the combined changes, and a card with every model's history."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import PeftModel

from lit_ft import CausalLM, FineTuneData
from lit_ft.reporting import report
from tests import reference, tiny


@pytest.fixture(scope="module")
def runs(llama, tmp_path_factory):
    """Return a folder with the runs of two adapters of different ranks, and of a full fine-tune."""
    root = tmp_path_factory.mktemp("runs")
    with patch.object(report, "write_report"):
        for seed, (name, lora) in enumerate({"a": {"r": 2}, "b": {"r": 3, "use_dora": True}, "full": None}.items()):
            module = CausalLM(llama, lora=lora, optim={"lr": 0.01}, generation={"max_new_tokens": 1})
            data = FineTuneData({f"rows_{name}": tiny.rows(8, seed)}, batch_size=4, cache_dir=root / "cache")
            tiny.trainer(root / name).fit(module, data)
    return root


def changes(llama, folder):
    """Return how a model's weights differ from the base's, by name, in plain transformers and peft."""
    base = reference.load(llama).state_dict()
    if Path(folder, "adapter_config.json").exists():
        model = PeftModel.from_pretrained(reference.load(llama), folder).merge_and_unload()
    else:
        model = reference.load(folder)
    return {name: weight - base[name] for name, weight in model.state_dict().items()}


def test_a_linear_merge_adds_up_the_weighted_changes(cli, llama, runs):
    status, _, messages = cli("merge", runs / "a", runs / "b", runs / "full", "out", "--weights", 1, 0.5, -0.25)
    assert status == 0, messages
    a, b, full = (changes(llama, runs / name / "model") for name in ("a", "b", "full"))
    expected = {name: a[name] + 0.5 * b[name] - 0.25 * full[name] for name in a}
    assert tiny.largest_difference(changes(llama, "out"), expected) < 1e-6

    card = Path("out/README.md").read_text()
    assert (
        "after 6 steps in 3 stages" in card
        and "| model 3, 1 | supervised | rows_full (8 rows) | 2 | all weights |" in card
    )
    assert Path("out/generation_config.json").read_text() == (runs / "a/model/generation_config.json").read_text()


def test_ties_averages_the_largest_changes_that_agree_in_sign(cli, llama, runs):
    assert cli("merge", runs / "a", runs / "b", "out", "--method", "ties", "--density", 0.25)[0] == 0
    name = "model.layers.1.mlp.down_proj.weight"
    both = torch.stack([changes(llama, runs / run / "model")[name].flatten() for run in "ab"])
    kept = both * (both.abs() > both.abs().quantile(0.75, dim=1, keepdim=True))
    agrees = (kept.sign() == kept.sum(0).sign()) & (kept != 0)
    expected = (kept * agrees).sum(0) / agrees.sum(0).clamp(min=1)
    assert torch.allclose(changes(llama, "out")[name].flatten(), expected, atol=1e-6)


def test_dare_keeps_a_seeded_share_and_scales_it_up(cli, llama, runs):
    for out, seed in (("out", 0), ("again", 0), ("other", 1)):
        options = ["--method=dare", "--density=0.25", f"--seed={seed}", "--weights", 1, 0]
        assert cli("merge", runs / "full", runs / "a", out, *options)[0] == 0
    name = "lm_head.weight"
    merged, whole = changes(llama, "out")[name], changes(llama, runs / "full/model")[name]
    assert float((merged != 0).float().mean()) == pytest.approx(0.25, abs=0.02)
    assert torch.allclose(merged[merged != 0], 4 * whole[merged != 0], atol=1e-6)
    assert merged.equal(changes(llama, "again")[name]) and not merged.equal(changes(llama, "other")[name])


def test_models_that_cannot_be_merged_are_refused_and_nothing_is_written(cli, runs):
    other_base = tiny.save("llama", "other", initializer_range=0.05)
    attempts = {
        "needs one base": [runs / "a", tiny.save_adapter(str(Path(other_base).resolve()), "adapter")],
        "Name it with --base": [other_base, tiny.save("llama", "another")],
        "doesn't match its base": [runs / "a", tiny.save("llama", "wide", intermediate_size=64)],
        "two models or more": [runs / "a"],
        "a number for each model": ["--weights", 1, "--method=ties", runs / "a", runs / "b"],
        "--density is for": ["--density=0.5", runs / "a", runs / "b"],
    }
    for message, arguments in attempts.items():
        status, _, messages = cli("merge", *arguments, "out")
        assert status == 2 and message in messages and not Path("out").exists(), messages


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("family", ["mixtral", "qwen3"])
def test_experts_and_tied_embeddings_merge_too(cli, saved, family):
    base = saved(family)
    for name, lora in (("a", {"r": 2, "experts": family == "mixtral" or None}), ("b", None)):
        module = CausalLM(base, lora=lora, optim={"lr": 0.01}, generation={"max_new_tokens": 1})
        tiny.trainer(name).fit(module, FineTuneData(tiny.rows(8), batch_size=4))
    assert cli("merge", "a", "b", "out")[0] == 0
    a, b = changes(base, "a/model"), changes(base, "b/model")
    assert tiny.largest_difference(changes(base, "out"), {name: a[name] + b[name] for name in a}) < 1e-6
