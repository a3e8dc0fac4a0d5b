"""Passes, activation checkpointing and what happens when memory runs out."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

from lit_ft import CausalLM, FineTuneData
from lit_ft.common.batch import Batch, Encoded
from lit_ft.compute import activation_checkpointing, memory_plan
from lit_ft.compute.budget import MemoryOptions
from lit_ft.compute.passes import split_into_passes
from lit_ft.data.sampling.collate import pad_right
from tests import architectures, reference, tiny
from tests.modules.test_exactness import ROWS, SGD, fit, plain_loop
from tests.processes import ROOT, python

LLAMA_8B = {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**17,
}


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_no_pass_computes_more_than_its_budget_whatever_is_shared_or_padded(seed, packed):
    rng = random.Random(seed)

    def words(most):
        return rng.choices(range(4), k=rng.randint(1, most))

    documents = [words(80) for _ in range(4)]
    rows = [[rng.choice(documents) + words(9) for _ in range(rng.randint(1, 2))] for _ in range(10)]
    groups = [[Encoded(0, ids, ids) for ids in row] for row in rows]
    batch = Batch.from_collated(pad_right([sequence for group in groups for sequence in group], 0), groups)
    budget = rng.randint(60, 300)

    passes = split_into_passes(batch, budget, packed)

    assert sorted(group for pass_batch in passes for group in set(pass_batch.groups)) == list(range(10))
    for pass_batch in passes:
        sequences = [ids for group in set(pass_batch.groups) for ids in rows[group]]
        prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}
        computed_tokens = len(prefixes) if packed else pass_batch.labels.numel()
        assert computed_tokens <= budget or len(set(pass_batch.groups)) == 1


def test_as_few_blocks_are_checkpointed_as_it_takes_and_a_users_choice_wins(llama, monkeypatch, capsys):
    roomy = fit(llama)
    tokens = roomy.engine.memory_plan.estimator.config.batch_tokens
    needs = [roomy.engine.memory_plan.estimator.estimate(tokens, count).total / 0.94 + 1 for count in range(3)]
    assert not roomy.network.settings.checkpointed_blocks and needs[1] < needs[0]
    monkeypatch.setattr(memory_plan, "free_memory", lambda *_: needs[1])
    tight = fit(llama)
    assert tight.network.settings.checkpointed_blocks == tight.network.blocks()[:1]
    assert "activation checkpointing in 1 of 2 blocks" in capsys.readouterr().err
    assert tiny.largest_difference(tiny.weights(tight), plain_loop(llama)) < 1e-5
    chosen = fit(llama, activation_checkpointing=False, pass_tokens=999)
    assert (chosen.network.settings.checkpointed_blocks, chosen.engine.pass_tokens) == ([], 999)
    assert "may not fit. These take less" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "on_a_cpu"), [("llama", 2048), ("qwen3_5_text", 1024)])
def test_a_hybrid_has_the_passes_of_fp32_on_a_cpu_alone(family, on_a_cpu):
    estimator = fit(architectures.save(family, "base")).engine.memory_plan.estimator
    for device, tokens in [("cpu", on_a_cpu), ("cuda", 16384)]:
        estimator.config = replace(estimator.config, device=device, dtype=torch.bfloat16)
        assert MemoryOptions().budget(estimator, 1e12).pass_tokens == tokens


def test_offloaded_activations_give_the_same_run(llama, monkeypatch):
    moved_widths = []
    to_host = activation_checkpointing.to_host

    def note_and_move(tensor):
        moved_widths.append(tensor.shape[-1])
        return to_host(tensor)

    monkeypatch.setattr(activation_checkpointing, "to_host", note_and_move)
    assert tiny.largest_difference(tiny.weights(fit(llama, activation_offload=True)), plain_loop(llama)) < 1e-5
    assert moved_widths.count(32) >= 2 * 3  # each block's input, in each step


def small_device(limit, in_backward):
    """Return a model that, from the second micro-batch on, runs out of memory in a pass of over `limit` tokens."""
    model = tiny.model()
    calls = []

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. More about the allocator.")

    def hook(module, inputs, output):
        calls.append(module.training)
        if sum(calls) > 1 and output.shape[1] > limit:
            if not in_backward:
                run_out()
            output.register_hook(run_out)

    model.model.layers[0].register_forward_hook(hook)
    return model


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_is_redone_with_the_same_result(llama, in_backward, capsys):
    module = fit(small_device(30, in_backward), accumulation=2)
    assert "Out of memory. The step starts again" in capsys.readouterr().err
    assert tiny.largest_difference(tiny.weights(module), plain_loop(llama)) < 1e-5


@pytest.mark.slow
def test_otherwise_the_error_names_what_would_help():
    with pytest.raises(
        torch.OutOfMemoryError, match=r"2.00 GiB. These take less.*checkpointing.*lora.*nf4.*max_length"
    ):
        fit(small_device(5, False))


@pytest.mark.parametrize("family", ["mistral", "lfm2"])
def test_what_is_kept_for_backward_grows_as_the_length_does(family):
    def kept(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        module = CausalLM(tiny.model(family, max_position_embeddings=10**4), tokenizer=tiny.tokenizer())
        module.engine.prepare("auto", training=True)
        sequences = [Encoded(0, [5] * size, [5] * size) for size in (length, 9)]
        batch = Batch.from_collated(pad_right(sequences, 0))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            states = module.engine.run(lambda: module.network.states(batch.inputs, batch.trained))
        return states and sum(storages.values())

    assert kept(5000) < 11 * kept(500)


def test_the_heads_gradient_is_scaled_in_fp16_and_a_fused_optimizer_clips_the_unscaled_one():
    def run(optim, **trainer):
        model = tiny.model(vocab_size=20000)
        model.lm_head.weight.data *= 1e-5  # the gradient that leaves it is then below fp16's range
        start = reference.trained(model)
        moved = tiny.weights(fit(model, optim=optim, trainer={"max_steps": 1, **trainer}))
        return {name: moved[name] - start[name] for name in start}

    def scaled():
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2**14))

    fused = {"name": "torch.optim.SGD", "lr": 1e3, "args": {"fused": True}}
    in_fp16 = run(fused, plugins=scaled(), gradient_clip_val=1.0)
    expected = run(fused, gradient_clip_val=1.0)
    for name in ("model.norm.weight", "lm_head.weight"):
        assert (in_fp16[name] - expected[name]).norm() < 0.03 * expected[name].norm()


@pytest.mark.parametrize("pass_tokens", [None, 20])
@pytest.mark.slow
def test_what_a_subclass_does_to_the_loss_holds_for_every_pass(llama, pass_tokens):
    class Scaled(CausalLM):
        def training_step(self, batch, batch_idx):
            return self.factor * super().training_step(batch, batch_idx)

    def trained(factor, lr):
        module = Scaled(llama, optim={**SGD, "lr": lr}, pass_tokens=pass_tokens)
        module.factor = factor
        tiny.trainer(accumulate_grad_batches=2).fit(module, FineTuneData(ROWS, batch_size=3, shuffle=False))
        return tiny.weights(module)

    assert tiny.largest_difference(trained(0, 0.1), reference.trained(reference.load(llama))) == 0
    assert tiny.largest_difference(trained(4, 0.025), plain_loop(llama)) < 1e-5


def test_a_run_reports_its_peak_memory_and_speed(llama, capsys, no_plots):
    tiny.trainer("run").fit(CausalLM(llama, generation={"max_new_tokens": 1}), FineTuneData(ROWS))
    cost = json.loads(Path("run/run.json").read_text())["cost"]
    assert cost["peak_bytes"] > 1e8 and f"{cost['tokens_per_second']:,.0f} tokens a second" in capsys.readouterr().err


@pytest.fixture
def plan(cli):
    transformers.LlamaConfig(**LLAMA_8B).save_pretrained("8b")
    tiny.tokenizer().save_pretrained("8b")

    def run(*options):
        status, printed, message = cli("plan", "--model.pretrained=8b", *options)
        assert status == 0, message
        return json.loads(printed) if "--json" in options else printed

    return run


@pytest.mark.slow
def test_plan_needs_no_weights_and_counts_what_each_recipe_keeps(plan):
    full = plan("--json", "--device_memory=80GB", "--trainer.devices=8", "--trainer.strategy=deepspeed_stage_3")
    assert full["fits"] and full["checkpoint_bytes"] == 12 * 8_030_261_248
    lora = plan("--json", "--device_memory=24GB", "--model.lora.r=16")
    sizes = lora["device_bytes"]
    adapter = 41_943_040
    assert (sizes["weights"], sizes["gradients"]) == (2 * 8_030_261_248 + 4 * adapter, 4 * adapter)
    assert lora["fits"] and 0 < lora["checkpointed_blocks"] < 32 and sizes.pop("total") == sum(sizes.values())


@pytest.mark.slow
def test_plan_counts_gradients_twice_where_ddps_buckets_cant_hold_them(plan):
    def gradient_bytes(strategy):
        options = ["--device_memory=24GB", "--model.lora.r=16", "--trainer.devices=2", f"--trainer.strategy={strategy}"]
        return plan("--json", *options)["device_bytes"]["gradients"]

    own = {"class_path": "DDPStrategy", "dict_kwargs": {"gradient_as_bucket_view": True}}
    adapter_bytes = 4 * 41_943_040
    assert gradient_bytes(json.dumps(own)) == adapter_bytes
    assert gradient_bytes("{class_path: lightning.pytorch.strategies.DDPStrategy}") == 2 * adapter_bytes


@pytest.mark.slow
def test_plan_gives_the_steps_and_the_cheapest_change(plan):
    rows = tiny.write_jsonl("rows.jsonl", ROWS)
    text = plan("--device_memory=16GB", "--model.lora.r=16", f"--data.train={rows}", "--trainer.max_epochs=3")
    assert "6 steps" in text and "does not fit in 16 GB. The cheapest change that would: model.quantize=nf4." in text


@pytest.mark.slow
def test_plan_agrees_with_a_traced_step_of_an_8b_model():
    done = python(Path(ROOT, "benchmarks/simulated.py"), "--case", 1)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout.partition("RESULT")[2])
    assert figures["traced"] < 23e9 and figures["device_bytes"]["total"] == pytest.approx(figures["traced"], rel=0.15)
