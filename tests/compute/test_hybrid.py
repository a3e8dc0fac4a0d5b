"""Convolutions and recurrences on a tree equal those of each example alone, a token at a time."""

import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from lit_ft.compute.hybrid import mixers
from lit_ft.compute.hybrid.scan import TreeConvolution, TreeScan
from lit_ft.compute.tree import build_tree
from tests import architectures

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def random_tree(seed):
    """Examples branch off each other anywhere, and may be a copy or a prefix of another."""
    draw = np.random.default_rng(seed)
    width = int(draw.choice([3, 40, 150]))
    keys = draw.integers(0, 1000, (6, width, 1))
    for example in range(1, 6):
        shared = draw.choice([0, 1, 2, 16, 32, 64, width, draw.integers(width)])
        keys[example, :shared] = keys[draw.integers(example), :shared]
    lengths = draw.integers(0, width + 1, 6)
    lengths[0] = width
    return build_tree(keys, lengths, multiple=int(draw.choice([1, 16])))


def check(tree, tree_overrides, on_one_example, inputs, weights=()):
    actual = tree_overrides(*inputs)
    expected = torch.zeros_like(actual)
    for path in (torch.from_numpy(index[index >= 0]) for index in tree.index if index[0] >= 0):
        expected[path] = on_one_example(*(tensor[path].double() for tensor in inputs)).float()
    assert actual.isfinite().all()
    outer = torch.randn_like(actual[: tree.real_tokens])
    results = [
        [output[: tree.real_tokens], *torch.autograd.grad(output[: tree.real_tokens], [*inputs, *weights], outer)]
        for output in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def token_by_token(query, key, value, log_decay, beta=None):
    query, key = (heads.repeat_interleave(value.shape[1] // heads.shape[1], 1) for heads in (query, key))
    state, outputs = value.new_zeros(value.shape[1], key.shape[2], value.shape[2]), []
    for at in range(len(value)):
        state, new = state * log_decay[at].exp()[:, None, None], value[at]
        if beta is not None:
            new = beta[at, :, None] * (new - torch.einsum("hk,hkv->hv", key[at], state))
        state = state + torch.einsum("hk,hv->hkv", key[at], new)
        outputs.append(torch.einsum("hk,hkv->hv", query[at], state))
    return torch.stack(outputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_a_scan_equals_the_recurrence(seed, delta, device):
    torch.manual_seed(seed)
    tree = random_tree(seed)
    query, key = nn.functional.normalize(torch.randn(2, len(tree), 2, 5), dim=-1)
    log_decay = -torch.rand(len(tree), 4) * torch.tensor([0, 0.05, 1, 10])
    inputs = [query, key, torch.randn(len(tree), 4, 3), log_decay]
    if delta:
        inputs.append(torch.rand(len(tree), 4))
    inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
    check(tree, TreeScan(tree, torch.device(device)).scan, token_by_token, inputs)


@pytest.mark.parametrize("width", [1, 3, 4])
@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_sees_each_tokens_ancestors(seed, width):
    torch.manual_seed(seed)
    tree, layer = random_tree(seed), nn.Conv1d(6, 6, width, groups=6, padding=width - 1)
    convolution, inputs = (
        TreeConvolution(tree, width, torch.device("cpu")),
        [torch.randn(len(tree), 6, requires_grad=True)],
    )
    check(
        tree,
        lambda hidden: convolution.convolve(layer, hidden),
        lambda hidden: layer(hidden.float().T).T[: len(hidden)],
        inputs,
        [*layer.parameters()],
    )


def test_a_shared_prompts_chunks_are_computed_once():
    keys = np.random.default_rng(0).integers(0, 1000, (8, 350, 1))
    keys[:, :320] = keys[0, :320]
    tree = build_tree(keys, np.full(8, 350))
    assert TreeScan(tree, torch.device("cpu")).slots_per_token * len(tree) == pytest.approx(320 + 8 * 32)


@pytest.mark.parametrize("family", architectures.HYBRIDS)
def test_common_mixers_run_on_the_packed_sequence(family):
    answers = {mixers.can_run_packed(mixer) for mixer in mixers.mixers_of(architectures.model(family))}
    assert answers == {family != "jamba"}


@pytest.mark.slow
def test_every_family_means_the_same_by_the_functions_that_we_replace():
    def source(function):
        code = inspect.unwrap(getattr(function, "forward", function)).__code__
        return code.co_code, code.co_names, code.co_varnames

    names = "causal_conv1d_forward", "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_scan_forward"
    variants = {name: {} for name in (*names, "mamba2_chunk_scan")}
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "def causal_conv1d_forward" in file.read_text():
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for name in variants.keys() & vars(module).keys():
                variants[name].setdefault(source(getattr(module, name)), []).append(file.parent.name)
    assert {name: len(kinds) for name, kinds in variants.items()} == dict.fromkeys(variants, 1), variants
