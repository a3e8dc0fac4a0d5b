"""The kernels themselves, against dense attention in fp32."""

import random
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from lit_ft import CausalLM, FineTuneData
from lit_ft.compute.attention import Scoring
from lit_ft.compute.cuda import attention as kernels
from tests import tiny
from tests.compute.test_kernels import RULES, case, dense, elementwise_cases

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_a_gpu(device, capsys):
    if device == "cpu":
        pytest.skip("these kernels have no CPU form")
    yield
    assert "is not used" not in capsys.readouterr().err


def assert_near(actual, expected):
    for tensor, reference in zip(actual, expected, strict=True):
        assert (tensor.float() - reference).norm() < 0.02 * reference.norm()


def assert_equals_dense(name, rule, shared, lengths, sizes=(64, 64, 64), softcap=None, sinks=False):
    tree, inputs = case(shared, lengths, (8, 2, 2), sizes)
    if sinks:
        inputs.append(torch.randn(2, 4, 1) + 3)
    results = []
    kernel = kernels.KernelMask(tree, RULES[rule], torch.device("cuda")).kernel(name)
    for attend, dtype in ((kernel, torch.bfloat16), (partial(dense, tree, RULES[rule]), torch.float32)):
        leaves = [tensor.bfloat16().to("cuda", dtype).requires_grad_() for tensor in inputs]
        output = attend(*leaves[:3], Scoring(0.1, 0.0, softcap, leaves[3] if sinks else None))
        results.append([output, *torch.autograd.grad(output, leaves, output.detach())])
    assert_near(*results)


@pytest.mark.parametrize("sinks", [False, pytest.param(True, marks=pytest.mark.stand_in)])
@pytest.mark.parametrize("rule", RULES)
def test_flash_attention_serves_any_tree(rule, sinks, monkeypatch):
    monkeypatch.setattr("lit_ft.compute.cuda.flash._KEYS_PER_CALL", 1)
    for shared, lengths in [(0, (700, 1, 255)), (1, (700, 31, 255)), (200, (700, 431, *[201] * 20, 260))]:
        assert_equals_dense(kernels.FLASH, rule, shared, lengths, sinks=sinks)


@pytest.mark.parametrize("sizes", [(192, 192, 128), (256, 256, 256)], ids=str)
def test_flash_attention_takes_large_and_latent_heads(sizes):
    assert_equals_dense(kernels.FLASH, "wide window", 100, (700, 431, 255), sizes)


def test_flex_attention_compiles_twice_for_fifty_trees_of_both_kinds_of_layer():
    torch.compiler.reset()
    rng, before = random.Random(0), counters["stats"]["unique_graphs"]
    for _ in range(50):
        lengths = [rng.randint(41, rng.choice([50, 900])) for _ in range(3)]
        for rule in ("full", "wide window"):
            assert_equals_dense(kernels.FLEX, rule, rng.randint(0, 20), lengths, softcap=2.0)
    assert counters["stats"]["unique_graphs"] - before <= 2


@pytest.mark.stand_in
def test_elementwise_steps_compile_once_for_all_lengths():
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    for tokens in (1024, 2048, 1531, 4099):
        for fused, *arguments in elementwise_cases(tokens, 2048):
            arguments = [argument.cuda() if torch.is_tensor(argument) else argument for argument in arguments]
            assert_near(fused.compiled(*arguments), fused.portable(*arguments))
    assert counters["stats"]["unique_graphs"] - before == len(elementwise_cases(1, 16))


@pytest.mark.stand_in
def test_a_pass_never_waits_for_the_device():
    class Strict(CausalLM):
        def on_train_batch_start(self, batch, index):
            torch.cuda.set_sync_debug_mode("error" if index else "default")  # the first has the kernels' trials

        def on_after_backward(self):
            torch.cuda.set_sync_debug_mode("default")

    module = Strict(tiny.model("mistral", hidden_size=256, head_dim=64), tokenizer=tiny.tokenizer(), lora={})
    try:
        trainer = tiny.trainer(accelerator="cuda", devices=1, precision="bf16-mixed")
        trainer.fit(module, FineTuneData(tiny.rows(24)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 3
