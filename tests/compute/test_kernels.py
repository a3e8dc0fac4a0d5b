"""What can be known of the GPU's way on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from lit_ft import CausalLM
from lit_ft.common.batch import Batch
from lit_ft.compute.attention import Scoring, TreeMask
from lit_ft.compute.cuda import attention as kernels
from lit_ft.compute.network import Route
from lit_ft.compute.tree import build_tree
from lit_ft.data.sampling.collate import pad_right
from lit_ft.objectives.forward import StreamLoss, forward
from tests import tiny
from tests.data.helpers import load, sequences

CPU, PLAIN = torch.device("cpu"), Scoring(0.25, 0.0, None, None)
WINDOW = sliding_window_causal_mask_function(9)
CASES = [(0, causal_mask_function, None), (20, causal_mask_function, 2.0), (20, WINDOW, None), (0, WINDOW, None)]


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    monkeypatch.setattr(kernels, "_verdicts", {})


def case(shared, device=CPU, dtype=torch.float32, lengths=(70, 31, 55)):
    ids = np.arange(3 * 70).reshape(3, 70, 1)
    ids[:, :shared] = 0
    tree, generator = build_tree(ids, np.array(lengths)), torch.Generator().manual_seed(0)
    return tree, [torch.randn(heads, len(tree), 16, generator=generator).to(device, dtype) for heads in (4, 2, 2)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("shared", "rule", "softcap"), CASES)
def test_flex_attention_gives_the_portable_ways_output(shared, rule, softcap):
    (tree, inputs), scoring = case(shared), PLAIN._replace(softcap=softcap)
    found = kernels.KernelMask(tree, rule, CPU).flex(*inputs, scoring).transpose(0, 1)
    assert torch.allclose(found, TreeMask(tree, rule, CPU).attend(*inputs, scoring), atol=1e-5)


def test_only_plain_packing_goes_to_the_variable_length_kernel_with_each_examples_bounds():
    masks = [kernels.KernelMask(case(shared)[0], rule, CPU) for shared, rule, _ in CASES]
    assert [len(mask.candidates(torch.bfloat16, PLAIN)) for mask in masks] == [2, 1, 1, 1]
    assert not masks[0].candidates(torch.bfloat16, PLAIN._replace(dropout=0.1))
    (tree, inputs), bounds = case(0), masks[0].bounds[0].tolist()
    apart = [
        F.scaled_dot_product_attention(*examples, is_causal=True, scale=0.25, enable_gqa=True)
        for examples in zip(*(part.tensor_split(bounds[1:-1], 1) for part in inputs), strict=True)
    ]
    expected = TreeMask(tree, causal_mask_function, CPU).attend(*inputs, PLAIN)
    assert torch.allclose(torch.cat(apart, 1).transpose(0, 1), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_kernels_that_do_not_run_here_are_passed_over_with_one_line_each(capsys):
    tree, inputs = case(0, dtype=torch.bfloat16)
    for _ in range(2):
        found = kernels.KernelMask(tree, causal_mask_function, CPU).attend(*inputs, PLAIN)
    assert found.equal(TreeMask(tree, causal_mask_function, CPU).attend(*inputs, PLAIN))
    assert capsys.readouterr().err.count("is not used") == 2


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.01, False)])
def test_the_trial_accepts_only_a_kernel_that_agrees(factor, passes):
    tree, inputs = case(20)
    mask = kernels.KernelMask(tree, WINDOW, CPU)
    assert passes == mask._passes_trial(
        "It", lambda *given: factor * mask._portable.attend(*given).transpose(0, 1), inputs, PLAIN
    )


@pytest.mark.parametrize("lora", [None, {}])
def test_a_training_pass_never_reads_from_the_device(llama, lora):
    """The meta device has no values, so any copy from it to the host raises."""
    module = CausalLM(llama, lora=lora)
    network = module.engine.network.to("meta").train()
    network.route, network.device = Route.PACKED, torch.device("meta")
    batch = Batch.of(pad_right(sequences(load(tiny.rows(5))), 1))
    network.fusions.find(network.model, None, training=True)
    network(partial(forward, network, batch, {"loss": StreamLoss(module.objective)}))[0].backward()
    assert all(parameter.grad is not None for parameter in module.engine.trainable().values())
