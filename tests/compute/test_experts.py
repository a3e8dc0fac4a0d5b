"""The tokens that round up the experts' rows on a CPU change nothing."""

import pytest
import torch

from lit_ft.models import experts
from tests import architectures, reference


def routing(tokens, count, top_k, width):
    weights, chosen = torch.randn(tokens, count).softmax(1).topk(top_k)
    return torch.randn(tokens, width, requires_grad=True), chosen, weights.requires_grad_()


@pytest.mark.parametrize("top_k", [1, 2, 6])
@pytest.mark.parametrize("tokens", [0, 3, 700])
def test_experts_get_round_numbers_of_rows(tokens, top_k):
    torch.manual_seed(0)
    hidden, chosen, weights = routing(tokens, 8, top_k, 4)
    filled = experts.with_fillers(hidden, chosen, weights)[1]
    before, after = (one.flatten().bincount(minlength=8).tolist() for one in (chosen, filled))
    sizes = [*range(16), *(digits << shift for shift in range(1, 8) for digits in range(8, 16))]
    wanted = [min(size for size in sizes if size >= count) for count in before]
    assert after[1:] == wanted[1:] and 0 <= after[0] - wanted[0] < top_k


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # the second has biases
def test_outputs_and_gradients_are_those_of_the_layer_itself(family):
    torch.manual_seed(0)
    model = reference.load(architectures.save(family, "base"), dtype=torch.bfloat16)
    layer = next(iter(experts.experts_of(model).values()))
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    hidden, chosen, weights = routing(301, layer.num_experts, 2, model.config.hidden_size)
    rows, found, grad = [], [], torch.randn_like(hidden)
    for forward in (type(layer).forward, experts.forward):
        with torch.autograd.graph.saved_tensors_hooks(lambda one: rows.extend(one.shape[:1]) or one, lambda one: one):
            output = forward(layer, hidden.bfloat16(), chosen, weights.bfloat16())
        found.append([output, *torch.autograd.grad(output, [hidden, weights, *layer.parameters()], grad.bfloat16())])
    assert max(rows) > chosen.numel()
    for wanted, ours in zip(*found, strict=True):
        assert (ours - wanted).float().norm() < 0.01 * wanted.float().norm()
