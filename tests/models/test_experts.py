"""Quantized experts, of which a forward pass dequantizes only those that its tokens go to."""

import pytest
import torch

from lit_ft import CausalLM
from lit_ft.models import experts
from tests import architectures
from tests.stand_in.counts import counting

pytest.importorskip("bitsandbytes")
EXPERTS = 16
CHOSEN = torch.tensor([[9, 2], [2, 15], [9, 5]])


def adapted_experts(family, quantize):
    """Return the experts of one block, inside adapters that have random weights."""
    count = "n_routed_experts" if family == "nemotron_h" else "num_local_experts"
    folder = architectures.save(family, "base", **{count: EXPERTS})
    model = CausalLM(folder, quantize=quantize, lora={"r": 2, "experts": True}).model
    layer = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    torch.manual_seed(0)
    for name, parameter in layer.named_parameters():
        if "lora_" in name or "bias" in name:
            parameter.data.normal_(std=0.3)
    return layer


def output_and_gradients(layer, chosen):
    hidden = torch.linspace(-1, 1, 3 * 32, device=chosen.device).view(3, 32).requires_grad_()
    weights = torch.linspace(0.2, 0.9, 6, device=chosen.device).view(3, 2).requires_grad_()
    output = layer(hidden, chosen, weights)
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output.square().sum(), [hidden, weights, *trained])]


@pytest.fixture
def dequantized(monkeypatch):
    """The number of experts in each fused weight that has been dequantized."""
    counts = []
    dequantize = experts.dequantize_fused_weight

    def counted(*arguments):
        weight = dequantize(*arguments)
        counts.append(len(weight))
        return weight

    monkeypatch.setattr(experts, "dequantize_fused_weight", counted)
    return counts


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_moe", "nf4"), ("gpt_oss", "int8"), ("nemotron_h", "nf4")])
@pytest.mark.slow
def test_only_routed_experts_are_dequantized_and_give_what_all_would(family, quantize, dequantized, monkeypatch):
    layer = adapted_experts(family, quantize)
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        layer.get_base_layer().config._experts_implementation = implementation
        actual = output_and_gradients(layer, CHOSEN)
        assert set(dequantized) == {4}

        with monkeypatch.context() as patch:
            patch.setattr(experts, "_MAX_ROUTED_SHARE", 0)
            torch.testing.assert_close(actual, output_and_gradients(layer, CHOSEN), rtol=1e-4, atol=1e-4)
        assert dequantized[-1] == EXPERTS
        dequantized.clear()


@pytest.mark.stand_in
def test_on_a_gpu_the_routed_experts_are_chosen_without_a_host_sync(dequantized):
    layer = adapted_experts("qwen3_moe", "nf4")
    layer.get_base_layer().config._experts_implementation = "batched_mm"  # which has no sync of its own
    expected = output_and_gradients(layer, CHOSEN)
    layer, chosen = layer.cuda(), CHOSEN.cuda()

    dequantized.clear()
    with counting() as counts:
        actual = output_and_gradients(layer, chosen)
    assert set(dequantized) == {CHOSEN.numel()} and not counts.syncs, counts.describe()
    torch.testing.assert_close([tensor.cpu() for tensor in actual], expected, rtol=1e-4, atol=1e-4)
