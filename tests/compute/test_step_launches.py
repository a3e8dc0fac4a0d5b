"""A training step on a GPU launches few kernels for each block, and still gives the gradients of plain peft."""

from unittest.mock import patch

import pytest
import torch
from lightning import Callback

from lit_ft import DPO, CausalLM, FineTuneData, LwF
from tests import tiny
from tests.compute.test_fused import difference_from_plain_loop, with_lora
from tests.objectives.ranking import pairs
from tests.stand_in.counts import counting

pytestmark = pytest.mark.stand_in

ON_GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True, scope="module")
def compiles_small_tensors():
    """A real step's tensors are large enough to be compiled. A function is compiled for only a few sizes of model."""
    torch.compiler.reset()
    with patch("lit_ft.compute.cuda.elementwise._MIN_COMPILED_ELEMENTS", 0):
        yield
    torch.compiler.reset()


def launches_of_a_step(blocks, rows=tiny.rows, keep=False, **options):
    """Count a whole step, with clipping and AdamW. It is the second, since the first has the kernels' trials."""
    folder = tiny.save("llama", f"base{blocks}", num_hidden_layers=blocks, hidden_size=64, intermediate_size=128)
    steps = []

    class TakeCounts(Callback):
        def on_train_batch_start(self, *_):
            steps.append(counts.take())

    callbacks = [TakeCounts(), *([LwF(reference=tiny.rows(5), examples_per_step=1)] if keep else [])]
    trainer = tiny.trainer(**ON_GPU, precision="bf16-mixed", gradient_clip_val=1.0, callbacks=callbacks)
    with counting() as counts:
        trainer.fit(CausalLM(folder, lora={"r": 16}, **options), FineTuneData(rows(24), batch_size=8))
    return steps[2].launches.total()


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 2400), ({"quantize": "nf4"}, 3750), ({"keep": True}, 3400), ({"rows": pairs, "objective": DPO()}, 3500)],
    ids=["LoRA", "QLoRA", "keep", "DPO"],
)
def test_a_step_of_32_blocks_takes_few_launches(options, most):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    two, three = (launches_of_a_step(blocks, **options) for blocks in (2, 3))
    assert two + 30 * (three - two) <= most  # all blocks between the first and the last take the same number


def test_tensors_that_are_copied_together_are_laid_out_for_one_launch(monkeypatch):
    """Otherwise CUDA copies them one at a time, which the stand-in would still count as one launch."""
    copy_together = torch._foreach_copy_
    calls = []

    def checked_copy(targets, sources):
        for tensors in (targets, sources):
            assert len({tensor.dtype for tensor in tensors}) == 1
            assert all(tensor.is_contiguous() for tensor in tensors)
        calls.append(len(targets))
        copy_together(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", checked_copy)
    launches_of_a_step(2)
    assert set(calls) == {14, 2}  # a block's adapters, and the gradients of its keys and values


@pytest.mark.parametrize(
    ("family", "lora"),
    [("qwen3", {}), ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"]})],
    ids=str,
)
def test_a_run_with_compiled_kernels_equals_plain_peft(family, lora):
    with counting() as counts:
        assert difference_from_plain_loop(with_lora(family, **lora), ON_GPU) < 1e-5
    assert "compiled rotary" in {site.name for site in counts.launches}
