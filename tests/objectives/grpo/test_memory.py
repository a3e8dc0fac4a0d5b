"""The memory that `lit-ft plan` and a run count for GRPO's samples."""

import gc
import json
import re

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.tuner import Tuner

from lit_ft import CausalLM, FineTuneData
from lit_ft.generation.vllm.client import VllmClient
from tests import tiny
from tests.objectives.grpo.helpers import PROMPTS, SGD, objective
from tests.objectives.grpo.rewards import alternating
from tests.stand_in import cards

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 2**17,
}
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # layers, keys and values, their heads, a head's size, bf16
SAMPLE_TOKENS = 24
MEMORY = 24_000_000


@pytest.fixture
def plan(llama, cli):
    """Return a function that prints the plan of GRPO on an 8B model, with eight prompts of 512 tokens."""
    prompt = "cat" + " cat" * 510
    assert len(tiny.tokenizer().encode(prompt)) == 512
    rows = tiny.write_jsonl("rows.jsonl", [{"prompt": prompt}] * 8)

    def run(*options, **config):
        model = ["--model.pretrained", llama, f"--model.config={json.dumps(LLAMA_8B | config)}"]
        grpo = ["-c", "lora", "-c", "grpo", "--model.objective.reward_funcs=tests.objectives.grpo.rewards.sparse"]
        data = ["--data.train", rows, "--data.batch_size=2", "--trainer.max_epochs=1"]
        status, output, errors = cli("plan", *grpo, *model, *data, *options)
        assert status == 0, errors
        return json.loads(output) if "--json" in options else output

    return run


@pytest.mark.slow
def test_a_plan_counts_the_samples_and_their_cache(plan):
    options = ["--model.objective.max_completion_length=4096", "--trainer.accumulate_grad_batches=2"]
    roomy = plan(*options, "--device_memory=80GB", "--model.objective.num_iterations=3", "--json")
    assert (roomy["steps"], roomy["tokens"]) == (6, 3 * 8 * (512 + 8 * 4096))
    assert roomy["sampling"]["samples"] == roomy["sampling"]["samples_at_once"] == 32
    needed = (4 * 512 + 32 * 4096) * TOKEN_BYTES
    assert needed <= roomy["sampling"]["kv_cache_bytes"] <= 1.25 * needed

    # Half of the 8.9 GB beside the weights, the optimizer and CUDA holds two prompts and 16 such samples.
    text = plan(*options, "--device_memory=24GB", "--data.max_length=2560")
    assert "longest prompt with its sample has 2,560 tokens" in text and "at most 135,168 tokens" in text
    assert "16 of a device's 32 samples of a step decode at once" in text and "It fits" in text


@pytest.mark.slow
def test_a_plan_says_if_not_even_one_sample_fits(plan):
    options = ["--model.objective.max_completion_length=19968", "--model.activation_offload=true"]
    text = plan(*options, "--model.pass_tokens=512", "--device_memory=25GB", num_key_value_heads=32)
    assert float(re.search(r"total +([\d.]+)", text)[1]) < 22.5, "the training pass alone would fit"
    assert "Not even one sample fits" in text and f"cache of {20480 * 4 * TOKEN_BYTES / 1e9:.2f} GB" in text
    assert "does not fit" in text and "nf4" in text


@pytest.mark.slow
def test_a_plan_needs_no_running_server(plan, monkeypatch):
    monkeypatch.setattr(VllmClient, "models", lambda *_: pytest.fail("The server was asked."))
    assert "It fits" in plan("--model.objective.server=http://localhost:8000", "--device_memory=80GB")


class StopsEnding(Callback):
    """Makes the model's answers end at once in the first step, and never in the later ones."""

    def on_train_start(self, trainer, module):
        self.end_weights = module.model.lm_head.weight.data[module.tokenizer.eos_token_id]
        self.end_weights[0] = 100

    def on_train_batch_end(self, *_):
        self.end_weights[0] = -100


@pytest.mark.stand_in
def test_memory_does_not_run_out_when_answers_have_grown(caplog):
    lengths = []

    def reward(completion_ids):
        lengths.append(min(map(len, completion_ids)))
        return alternating(completion_ids)

    grpo = objective(reward, num_generations=32, max_completion_length=SAMPLE_TOKENS)
    model = tiny.model(num_hidden_layers=8, intermediate_size=512, initializer_range=0.02)
    model.model.embed_tokens.weight.data[:, 0] = 1  # a constant feature, through which `StopsEnding` sets one logit
    options = {"optim": {**SGD, "lr": 1e-9}, "generation": {"max_new_tokens": 1}, "tokenizer": tiny.tokenizer()}
    module = CausalLM(model, objective=grpo, **options)
    trainer = tiny.trainer(accelerator="cuda", precision="bf16-mixed", max_epochs=2, callbacks=[StopsEnding()])
    gc.collect()
    with cards.using("H100", memory=torch.cuda.memory_allocated() + MEMORY):
        trainer.fit(module, FineTuneData([{"prompt": "the cat"}] * 2, batch_size=2))

    assert lengths == [1, SAMPLE_TOKENS]
    assert "Out of memory" not in caplog.text and "may not fit" not in caplog.text
    assert module.engine.pass_tokens < 64 * SAMPLE_TOKENS


def test_the_tuner_counts_a_prompt_once_and_each_of_its_samples(llama):
    rows = PROMPTS[:1] * 8
    group_tokens = len(tiny.tokenizer().encode(rows[0]["prompt"])) + 4 * 5
    module = CausalLM(llama, objective=objective(alternating), pass_tokens=3 * group_tokens)
    assert Tuner(tiny.trainer()).scale_batch_size(module, FineTuneData(rows), mode="binsearch") == 3
