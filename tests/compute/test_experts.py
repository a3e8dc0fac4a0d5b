"""The tokens that round up the experts' rows on a CPU change nothing."""

import pytest
import torch

from lit_ft.models import experts
from tests import architectures, reference

FAMILIES = ["mixtral", "gpt_oss"]  # the second has biases
TOKENS, TOP_K = 301, 2


def routing(tokens, count, top_k, width):
    weights, chosen = torch.randn(tokens, count).softmax(1).topk(top_k)
    return torch.randn(tokens, width, requires_grad=True), chosen, weights.requires_grad_()


@pytest.mark.parametrize("top_k", [1, 2, 6])
@pytest.mark.parametrize("tokens", [0, 3, 700])
def test_experts_get_round_numbers_of_rows(tokens, top_k):
    torch.manual_seed(0)
    hidden, chosen, weights = routing(tokens, 8, top_k, 4)
    filled = experts.append_filler_tokens(hidden, chosen, weights)[1]
    before, after = (ids.flatten().bincount(minlength=8).tolist() for ids in (chosen, filled))
    sizes = [*range(16), *(digits << shift for shift in range(1, 8) for digits in range(8, 16))]
    wanted = [min(size for size in sizes if size >= count) for count in before]
    assert after[1:] == wanted[1:] and 0 <= after[0] - wanted[0] < top_k


def results(family, forward, dtype):
    """The output and every gradient, for a layer and inputs that both dtypes hold exactly."""
    model = reference.load(architectures.save(family, "base"), dtype=torch.bfloat16)
    layer = next(iter(experts.experts_of(model).values()))
    torch.manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    hidden, chosen, weights = routing(TOKENS, layer.num_experts, TOP_K, model.config.hidden_size)
    output = forward(layer.to(dtype), hidden.bfloat16().to(dtype), chosen, weights.bfloat16().to(dtype))
    grad = torch.randn_like(hidden).bfloat16().to(dtype)
    gradients = torch.autograd.grad(output, [hidden, weights, *layer.parameters()], grad)
    return [tensor.float() for tensor in (output, *gradients)]


def own_forward(layer, *args):
    return type(layer).forward(layer, *args)


@pytest.mark.parametrize("family", FAMILIES)
def test_fillers_change_no_output_or_gradient(family):
    def filled(layer, *args):
        return own_forward(layer, *experts.append_filler_tokens(*args))[:TOKENS]

    actual = results(family, filled, torch.float32)
    expected = results(family, own_forward, torch.float32)
    for ours, wanted in zip(actual, expected, strict=True):
        assert (ours - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_has_fillers_and_is_as_close_to_fp32_as_the_layer_itself(family):
    exact = results(family, own_forward, torch.float32)
    plain_bf16 = results(family, own_forward, torch.bfloat16)
    saved_lengths = []

    def note_length(tensor):
        saved_lengths.extend(tensor.shape[:1])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_length, lambda tensor: tensor):
        actual = results(family, experts.forward, torch.bfloat16)
    assert max(saved_lengths) > TOKENS * TOP_K
    for wanted, theirs, ours in zip(exact, plain_bf16, actual, strict=True):
        assert (ours - wanted).norm() < 1.25 * (theirs - wanted).norm()
