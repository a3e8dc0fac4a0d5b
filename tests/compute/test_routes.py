"""The trial of a route's gradient in 16 bits tells a fault from rounding."""

import pytest
import torch

from lit_ft import CausalLM, FineTuneData
from lit_ft.compute.network import Route
from tests import tiny


def route_in_bf16(model):
    module = CausalLM(model, tokenizer=tiny.tokenizer())
    tiny.trainer(precision="bf16-mixed").fit(module, FineTuneData(tiny.rows(2)))
    return module.network.route


def with_packed_gradient(change):
    """Return a model whose packed route has the right logits, and a gradient that went through `change`."""

    def hook(module, inputs, output):
        if len(output) == 1 and output.requires_grad:
            output.register_hook(change)

    model = tiny.model()
    model.model.norm.register_forward_hook(hook)
    return model


FAULTS = {
    "too large": lambda gradient: 1.1 * gradient,
    "too small": lambda gradient: 0.9 * gradient,
    "turned": lambda gradient: gradient + 0.1 * gradient.roll(1, -1),
    "not finite": lambda gradient: gradient * torch.nan,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_gradient_that_is_a_tenth_off_is_caught(fault, capsys):
    assert route_in_bf16(with_packed_gradient(FAULTS[fault])) is Route.PADDED
    assert "another gradient" in capsys.readouterr().err


@pytest.mark.slow
def test_noise_that_is_larger_than_such_a_fault_is_not_taken_for_one():
    generator = torch.Generator().manual_seed(0)

    def add_noise(gradient):
        return gradient * (1 + 0.3 * torch.randn(gradient.shape, generator=generator))

    assert route_in_bf16(with_packed_gradient(add_noise)) is Route.PACKED
