"""Generation on two real processes: with sharded weights, and of self-generated data."""

import functools
import gc
import json
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode

from lit_ft import CausalLM, FineTuneData
from lit_ft.generation import across_ranks, local, self_generated
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.picking import fork_global_rng
from lit_ft.generation.sampler import SamplingParams
from lit_ft.parallel import Backend, single_device
from tests import reference, tiny
from tests.generation.test_sampler import PROMPTS, STOPS, TOKEN_BYTES, engine_of, requests_with, tokens_by_key
from tests.processes import together
from tests.stand_in import cards

pytestmark = pytest.mark.xdist_group("generation_on_ranks")
SHARDED = pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])
# With these, some batches of 64 end before the last step, and others don't.
ENDS_EARLY = {"do_sample": True, "top_k": 0, "max_new_tokens": 40, "eos_token_id": list(STOPS), "pad_token_id": 1}
BATCH_SIZES = [64, 64, 64, 64, 9]


class Collectives(TorchDispatchMode):
    """Counts the collectives that this rank takes part in."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.namespace == "c10d"
        return operator(*args, **(kwargs or {}))


class SampleUnevenly(Callback):
    """Samples between the first two steps: with all requests on one rank, split unevenly, and with a single token."""

    def __init__(self):
        self.samples = {}

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        if batch_index != 1:
            return
        self.samples["gathered"] = self.sample(trainer, module)
        with patch.object(local, "GATHERED_WEIGHTS_SHARE", 0.5 * trainer.global_rank):  # no room on rank 0 alone
            self.samples["sharded"] = self.sample(trainer, module)

    def sample(self, trainer, module):
        samples = []
        for split, max_tokens in ((0, 6), (6, 6), (6, 1)):
            requests = requests_with(SamplingParams(max_new_tokens=max_tokens, stop_token_ids=STOPS))
            share = requests[:split] if trainer.global_rank == 0 else requests[split:]
            if trainer.world_size == 1:
                share = requests
            with Collectives() as collectives:
                tokens = tokens_by_key(LocalSampler(module.engine, max_running=3), share)
            samples.append({"tokens": tokens, "collectives": collectives.count})
        return samples


def train_and_predict(folder, batch_size, **options):
    """Return the samples of a fit, its weights, and its predictions with the number of times that they were decoded."""
    sampling = SampleUnevenly()
    module = CausalLM(folder, optim={"name": "sgd", "lr": 0.1}, generation={"max_new_tokens": 3})
    data = FineTuneData(tiny.rows(8), predict=tiny.rows(9), batch_size=batch_size, eval_batch_size=1)
    trainer = tiny.trainer(callbacks=[sampling], **options)
    trainer.fit(module, data)
    norm = tiny.weights(module)["model.layers.0.input_layernorm.weight"]

    with patch.object(LocalSampler, "generate", autospec=True, side_effect=LocalSampler.generate) as generate:
        predictions = {row.id: row.token_ids for batch in trainer.predict(module, data) for row in batch}
    return {**sampling.samples, "norm": norm.tolist(), "predictions": predictions, "decodings": generate.call_count}


def write_rows(folder, batch_size, **options):
    """Return the self-generated rows of two fits of one module, and the batches that this rank decoded for them."""
    module = CausalLM(folder, optim={"name": "sgd", "lr": 0.1})
    rows = []
    with (
        patch.dict(self_generated._SIZES, small=(130, 3)),
        patch.object(across_ranks, "continue_prompts", wraps=across_ranks.continue_prompts) as decode,
    ):
        for _ in range(2):
            data = FineTuneData(tiny.rows(4), replay="self", batch_size=batch_size, cache_dir="cache")
            tiny.trainer(max_steps=1, **options).fit(module, data)
            rows.append(tiny.read_jsonl(data.self_generated_files[0]))

    torch.manual_seed(0)
    prompts = [PROMPTS[0]] * sum(BATCH_SIZES)
    early = across_ranks.sample_across_ranks(engine_of(folder), module.engine.backend, prompts, ENDS_EARLY)
    return {"rows": rows, "batches": [len(call.args[1]) for call in decode.call_args_list], "early": early}


@functools.cache
def on_two_ranks(folder, strategy):
    """Return what each rank found."""
    work = Path(folder).with_name(f"ranks-{strategy}")
    work.mkdir()
    with chdir(work):
        ranks = together([{"LOCAL_RANK": rank} for rank in "01"], "-m", __name__, folder, strategy, timeout=280)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks[0].stderr[-3000:] + ranks[1].stderr[-3000:]
    return [json.loads((work / f"{rank}.json").read_text()) for rank in "01"]


@SHARDED
@pytest.mark.slow
def test_ranks_with_sharded_weights_decode_and_go_on_training_as_one_process_does(llama, strategy):
    first, second = on_two_ranks(llama, strategy)
    expected = json.loads(json.dumps(train_and_predict(llama, 4)))
    for way in ("gathered", "sharded"):
        tokens = [ours["tokens"] | theirs["tokens"] for ours, theirs in zip(first[way], second[way], strict=True)]
        assert tokens == [sample["tokens"] for sample in expected[way]]
    assert first["norm"] == pytest.approx(expected["norm"], abs=1e-5)
    assert first["predictions"] | second["predictions"] == expected["predictions"]


@SHARDED
@pytest.mark.slow
def test_weights_that_fit_are_gathered_once_for_all_prompts_and_tokens(llama, strategy):
    units = 3 if strategy == "fsdp" else len(list(reference.load(llama).parameters()))
    for rank in on_two_ranks(llama, strategy):
        gathered, sharded = ([sample["collectives"] for sample in rank[way]] for way in ("gathered", "sharded"))
        assert len(set(gathered)) == 1 and 2 < gathered[0] <= units + 2  # two exchange whether the weights fit
        assert sharded[1] > sharded[2] and sharded[1] > gathered[1]
        assert rank["decodings"] == 2  # of five batches, four are answered together


@pytest.mark.slow
def test_all_ranks_write_self_generated_data_and_its_rows_are_those_of_one_process(llama):
    first, second = on_two_ranks(llama, "fsdp")
    expected = write_rows(llama, 4)["rows"]
    assert first["rows"] == second["rows"] == expected and expected[0] != expected[1]
    assert (first["batches"], second["batches"]) == ([64, 2] * 2, [64, 0] * 2)


@pytest.mark.slow
def test_ranks_draw_what_transformers_does_even_where_a_batch_ends_early(llama):
    model = reference.load(llama)
    torch.manual_seed(0)
    outputs = [model.generate(torch.tensor([PROMPTS[0]] * size), **ENDS_EARLY) for size in BATCH_SIZES]
    answers = [output[:, len(PROMPTS[0]) :] for output in outputs]
    assert {batch.shape[1] == ENDS_EARLY["max_new_tokens"] for batch in answers[:-1]} == {True, False}

    expected = [[token for token in ids if token not in STOPS] for batch in answers for ids in batch.tolist()]
    assert [rank["early"] for rank in on_two_ranks(llama, "fsdp")] == [expected, expected]


def test_a_static_batch_of_long_prompts_is_split_until_its_prefill_fits(llama, monkeypatch):
    prompts = [[2 + index] * 500 for index in range(6)]
    monkeypatch.setattr(local, "spare_memory", lambda *_: 2 * 6 * 501 * TOKEN_BYTES)  # the KV cache of all would fit
    with patch.object(LocalSampler, "_decode_batch") as decode:
        across_ranks.continue_prompts(engine_of(llama), prompts, {"do_sample": True, "max_new_tokens": 1})
    assert [len(call.args[0].sequences) for call in decode.call_args_list] == [4, 2]


@pytest.mark.stand_in
def test_a_small_gpu_writes_the_rows_that_a_large_one_does(monkeypatch):
    def write(cache_dir):
        torch.cuda.reset_peak_memory_stats()
        generator = self_generated.SelfGenerator(spec, torch.float32, Backend(SingleDeviceStrategy("cuda:0")), None)
        path = generator.general_text_file(SimpleNamespace(cache_dir=Path(cache_dir)), held_out=False)
        return tiny.read_jsonl(path), torch.cuda.max_memory_allocated()

    # That warm-up takes it that a card has more than a gigabyte.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    monkeypatch.setitem(self_generated._SIZES, "small", (64, 30))
    spec = CausalLM(tiny.save("llama", "wide", head_dim=128, num_key_value_heads=4)).spec
    gc.collect()
    taken = torch.cuda.memory_allocated()
    rows, peak = write("large")
    with cards.using(memory=taken + (peak - taken) // 2):
        assert write("small")[0] == rows


@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)])
def test_an_unsharded_copy_computes_in_the_precision_of_its_run(precision, dtype):
    strategy = ModelParallelStrategy()
    strategy.parallel_devices = [torch.device("cpu")]
    strategy.precision_plugin = MixedPrecision(precision, "cpu")
    with single_device(Backend(strategy)).strategy.precision_plugin.forward_context():
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == dtype


def test_the_generator_of_an_mps_device_is_put_back(monkeypatch):
    states = {}
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: "before")
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: states.update({device: state}))
    with fork_global_rng(torch.device("mps")):
        assert not states
    assert states == {torch.device("mps"): "before"}


if __name__ == "__main__":
    model_folder, strategy_name = sys.argv[1:]
    findings = train_and_predict(model_folder, 2, devices=2, strategy=strategy_name)
    if strategy_name == "fsdp":
        findings |= write_rows(model_folder, 2, devices=2, strategy=strategy_name)
    Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(findings))
