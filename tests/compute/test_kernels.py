"""What can be known of the GPU's way on a CPU."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function
from transformers.models.llama.modeling_llama import rotate_half

from lit_ft import CausalLM
from lit_ft.common.batch import Batch
from lit_ft.compute.attention import Scoring, TreeMask
from lit_ft.compute.cuda import attention as kernels
from lit_ft.compute.cuda import elementwise as on_gpu
from lit_ft.compute.cuda import trial
from lit_ft.compute.fused import elementwise
from lit_ft.compute.network import NetworkSettings, Route
from lit_ft.compute.tree import build_tree
from lit_ft.data.sampling.collate import pad_right
from lit_ft.objectives.forward import StreamLoss, forward
from tests import tiny
from tests.data.helpers import load, sequences

CPU, PLAIN = torch.device("cpu"), Scoring(0.25, 0.0, None, None)
RULES = {"full": causal_mask_function, "window": sliding_window_causal_mask_function(9)}
RULES["wide window"] = sliding_window_causal_mask_function(300)


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})


def case(shared, lengths=(70, 31, 55), heads=(4, 2, 2), sizes=(16, 16, 16)):
    ids = np.arange(len(lengths) * max(lengths)).reshape(len(lengths), -1, 1)
    ids[:, :shared] = 0
    ids[:2, shared : 2 * shared] = 1
    tree = build_tree(ids, np.array(lengths))
    generator = torch.Generator().manual_seed(0)
    return tree, [torch.randn(n, len(tree), size, generator=generator) for n, size in zip(heads, sizes, strict=True)]


def dense(tree, rule, query, key, value, scoring):
    """With the whole matrix of scores, and each example's own mask."""
    allowed, zero = torch.zeros(len(tree), len(tree), dtype=torch.bool), torch.tensor(0)
    for path in (torch.from_numpy(index[index >= 0]) for index in tree.index):
        positions = torch.arange(len(path))
        allowed[path[:, None], path] = rule(zero, zero, positions[:, None], positions)
    key, value = (tensor.repeat_interleave(len(query) // len(tensor), 0) for tensor in (key, value))
    scores = query @ key.mT * scoring.scale
    scores = scores if scoring.softcap is None else (scores / scoring.softcap).tanh() * scoring.softcap
    weights = scores.exp() * allowed.to(query.device)
    sinks = 0 if scoring.sinks is None else scoring.sinks.view(-1, 1, 1).exp()
    return (weights / (weights.sum(-1, keepdim=True) + sinks) @ value).transpose(0, 1)


@pytest.mark.parametrize("most_keys", [0, 1000], ids=["recomputed", "kept"])
@pytest.mark.parametrize("rule", RULES)
def test_the_portable_way_equals_dense_attention(rule, most_keys, monkeypatch):
    monkeypatch.setattr("lit_ft.compute.attention._MAX_KEPT_KEYS_PER_TOKEN", most_keys)
    tree, inputs = case(60, (500, 131, 255))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    ours = TreeMask(tree, RULES[rule], CPU).attend(*inputs, PLAIN)
    reference = dense(tree, RULES[rule], *inputs, PLAIN)
    results = [[output, *torch.autograd.grad(output, inputs, reference)] for output in (ours, reference)]
    for actual, expected in zip(*results, strict=True):
        assert torch.allclose(actual, expected, atol=1e-4)


def test_what_the_portable_way_keeps_grows_with_the_length():
    def kept(length):
        tree, inputs = case(0, (length,))
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = TreeMask(tree, causal_mask_function, CPU).attend(*(p.requires_grad_() for p in inputs), PLAIN)
        assert output.requires_grad
        return sum(sizes.values())

    assert kept(6000) <= 11 * kept(600)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("shared", [0, 1, 200])
def test_flexs_blocks_are_those_that_torch_finds_or_more(shared, rule):
    tree, _ = case(shared, (900, 431, 555))
    ours = kernels.KernelMask(tree, RULES[rule], CPU).kernel(kernels.FLEX)._mask
    theirs = create_block_mask(ours.mask_mod, None, None, *ours.seq_lengths, "cpu")
    assert (ours.to_dense() >= theirs.to_dense()).all() and ours.to_dense().sum() < 2 * theirs.to_dense().sum()
    assert ours.full_kv_num_blocks.equal(theirs.full_kv_num_blocks)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("shared", "rule", "softcap"), [(0, "full", None), (20, "full", 2.0), (20, "window", 2.0)])
def test_flex_attention_equals_dense_attention(shared, rule, softcap):
    tree, inputs = case(shared)
    scoring = PLAIN._replace(softcap=softcap)
    actual = kernels.KernelMask(tree, RULES[rule], CPU).kernel(kernels.FLEX)(*inputs, scoring)
    assert torch.allclose(actual, dense(tree, RULES[rule], *inputs, scoring), atol=1e-5)


@pytest.mark.parametrize("rule", ["full", "window"])
@pytest.mark.parametrize("shared", [0, 1, 12])
def test_each_branch_is_given_the_keys_that_it_sees(shared, rule, monkeypatch):
    monkeypatch.setattr("lit_ft.compute.cuda.flash._KEYS_PER_CALL", 1)
    tree, (query, key, value) = case(shared, (70, 31, *[shared + 1] * 30))
    flash, outputs = kernels.KernelMask(tree, RULES[rule], CPU).kernel(kernels.FLASH), []
    for call in flash.calls:
        queries, keys = (bounds[1:-1].tolist() for bounds in call.layout[:2])
        gathered = (tensor[:, call.keys].tensor_split(keys, 1) for tensor in (key, value))
        for q, k, v in zip(query[:, call.queries].tensor_split(queries, 1), *gathered, strict=True):
            behind = torch.arange(k.shape[1])[-q.shape[1] :, None] - torch.arange(k.shape[1])
            allowed = (behind >= 0) & ((behind <= flash.window) | (flash.window < 0))
            outputs.append(F.scaled_dot_product_attention(q, k, v, allowed, scale=0.25, enable_gqa=True))
    expected = dense(tree, RULES[rule], query, key, value, PLAIN)
    assert torch.allclose(torch.cat(outputs, 1).transpose(0, 1), expected, atol=1e-5)
    assert shared < 12 or len(flash.calls) > 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_kernels_that_do_not_run_here_are_passed_over_with_one_line_each(capsys):
    tree, inputs = case(0)
    inputs = [tensor.bfloat16() for tensor in inputs]
    for _ in range(2):
        actual = kernels.KernelMask(tree, causal_mask_function, CPU).attend(*inputs, PLAIN)
    assert actual.equal(TreeMask(tree, causal_mask_function, CPU).attend(*inputs, PLAIN))
    assert capsys.readouterr().err.count("is not used") == 2


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.05, False), (torch.nan, False)])
def test_the_trial_accepts_only_a_kernel_that_agrees(factor, passes):
    ones = torch.ones(4)
    assert passes == trial.passes_trial("It", (), lambda: [ones, factor * ones], lambda: [ones, ones])


def elementwise_cases(tokens, width):
    inputs = torch.randn(tokens, width)
    other = torch.randn(tokens, width)
    weight = torch.randn(width)
    factor = torch.rand(tokens, 1)
    heads = inputs.view(tokens, 4, -1).split([2, 1, 1], 1)
    cos, sin = (torch.randn(tokens, 1, width // 4) for _ in range(2))
    return [
        (elementwise.NORM, inputs, weight, 1e-5),
        (elementwise.NORM_BACKWARD, inputs, other, factor, weight),
        (elementwise.GATE, inputs),
        (elementwise.GATE_BACKWARD, torch.randn(tokens, width // 2), inputs),
        *((elementwise.ROTARY, *heads, cos, *sin.chunk(2, -1), sign) for sign in (1.0, -1.0)),
    ]


def test_the_gpus_elementwise_steps_equal_the_portable_ones():
    for fused, *arguments in elementwise_cases(5, 16):
        torch.testing.assert_close(fused.on_gpu(*arguments), fused.portable(*arguments))
    logits, targets = torch.randn(5, 9, requires_grad=True), torch.tensor([0, 8, 3, 3, 1])
    losses = F.cross_entropy(logits, targets, reduction="none")
    expected = losses[:, None], *torch.autograd.grad(losses.sum(), logits)
    torch.testing.assert_close(on_gpu.cross_entropy(logits, targets[:, None]), expected)


def test_the_rotation_and_its_gradient_are_llamas():
    heads = torch.randn(5, 7, 8, requires_grad=True)
    cos, sin = torch.randn(2, 5, 1, 8)  # with halves that differ, so that a mix-up shows
    query, key, value = heads.split([3, 2, 2], 1)
    expected = *(states * cos + rotate_half(states) * sin for states in (query, key)), value
    actual = elementwise.Rotary.apply(heads, [3, 2, 2], cos, sin)
    torch.testing.assert_close(actual, expected)
    grads = [torch.randn_like(states) for states in expected]
    torch.testing.assert_close(*(torch.autograd.grad(outputs, heads, grads) for outputs in (actual, expected)))


@pytest.mark.parametrize("lora", [None, {}])
def test_a_training_pass_never_reads_from_the_device(llama, lora):
    """The meta device has no values, so any copy from it to the host raises."""
    module = CausalLM(llama, lora=lora)
    network = module.engine.network.to("meta").train()
    network.settings = NetworkSettings(torch.device("meta"), route=Route.PACKED)
    batch = Batch.from_collated(pad_right(sequences(load(tiny.rows(5))), 1))
    network.fusions.find(network.model, None, training=True)
    network(partial(forward, network, batch, {"loss": StreamLoss(module.objective)}))[0].backward()
    assert all(parameter.grad is not None for parameter in module.engine.trainable().values())
