"""Decode steps with FlashAttention over the paged KV cache, and as CUDA graphs, give the model's own logits."""

import pytest
import torch

from lit_ft.compute.cuda import graphs
from lit_ft.generation.cache import KERNEL_PAGE, PAGE
from tests.generation.test_decoding import ALL_LINEAR, decoding_error, error_of, perturbed, with_4_bit_weights
from tests.gpu import copied_pages

pytestmark = [pytest.mark.gpu, pytest.mark.stand_in]


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with each replay of a graph."""
    calls = []
    replay = graphs._Graph.replay
    monkeypatch.setattr(graphs._Graph, "replay", lambda *args: calls.append(None) or replay(*args))
    return calls


def options_for(device):
    """Return whether the device has FlashAttention, and the options with which sequences grow into new pages on it."""
    has_flash = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    precision = "16-mixed" if device == "cuda" else "32-true"
    return has_flash, {"prefix_length": KERNEL_PAGE + 8, "steps": 7, "accelerator": device, "precision": precision}


@pytest.mark.parametrize(
    ("family", "lora", "suits_flash", "suits_graphs"),
    [
        ("llama", None, True, True),
        ("qwen3", ALL_LINEAR, True, True),
        ("mistral", ALL_LINEAR, True, True),  # a sliding window
        ("gpt2", None, True, False),  # the model's own blocks
        ("lfm2", None, True, False),  # a hybrid
        ("gemma2", None, False, False),  # soft-capping
    ],
    ids=str,
)
def test_a_step_gives_the_models_own_logits(family, lora, suits_flash, suits_graphs, device, replays):
    has_flash, options = options_for(device)
    error, decoder = error_of(perturbed(family, {"max_position_embeddings": 1024}, lora), devices=1, **options)
    assert error < 0.01
    assert decoder.cache.page_size == (KERNEL_PAGE if has_flash and suits_flash else PAGE)
    assert len(replays) == (5 if has_flash and suits_graphs else 0)


def test_a_step_on_4_bit_weights_gives_the_logits_of_the_layers_own_code(device, replays):
    pytest.importorskip("bitsandbytes")
    has_flash, options = options_for(device)
    module = with_4_bit_weights()
    error, _ = decoding_error(module, None, devices=1, **options)
    assert error < 0.01
    assert len(replays) == (5 if has_flash else 0)


def test_copied_pages_can_take_the_place_of_the_paged_kernel(device, replays):
    has_flash, options = options_for(device)
    with copied_pages.copying_pages(True):
        error, _ = error_of(perturbed("mistral", {"max_position_embeddings": 1024}), devices=1, **options)
    assert error < 0.01
    assert len(replays) == (5 if has_flash else 0)
