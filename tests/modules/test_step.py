"""A step that runs out of memory starts again, whatever a user has added to it."""

import pytest
import torch
from lightning import Callback

from lit_ft import EWC, CausalLM, FineTuneData
from tests import reference, tiny

ROWS = tiny.rows(12)
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


def limit_memory(model, tokens, in_backward, free_passes=0):
    """Make training passes of more tokens run out of memory, after the first few, in forward or half-way back."""
    passes = []

    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def hook(module, inputs, output):
        if not module.training:
            return
        passes.append(output.shape[1])
        if len(passes) <= free_passes or output.shape[1] <= tokens:
            return
        if in_backward:
            output.register_hook(run_out)
        else:
            run_out()

    model.model.layers[0].register_forward_hook(hook)
    return model


class SeesTheGraph(Callback):
    def on_before_backward(self, trainer, module, loss):
        assert loss.grad_fn is not None
        self.before = self.gradient(module)

    def on_after_backward(self, trainer, module):
        assert not torch.equal(self.gradient(module), self.before)

    def gradient(self, module):
        weight = module.model.model.norm.weight
        return torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()


class OwnBackward(CausalLM):
    def backward(self, loss, *_):
        loss.backward()


class ChangesTheLoss(CausalLM):
    def training_step(self, batch, batch_idx):
        return 0.25 * super().training_step(batch, batch_idx) + self.model.lm_head.weight.square().mean()


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("kind", "make_callbacks"),
    [
        (CausalLM, lambda: [SeesTheGraph()]),
        (OwnBackward, list),
        (ChangesTheLoss, list),
        (CausalLM, lambda: [EWC(30, reference=ROWS[:2], labels="empirical")]),
    ],
    ids=["hook", "backward", "training_step", "penalty"],
)
@pytest.mark.slow
def test_a_step_is_redone_with_the_same_result(llama, kind, make_callbacks, in_backward, capsys):
    def fit(model):
        module = kind(model, optim=SGD, tokenizer=tiny.tokenizer())
        trainer = tiny.trainer(accumulate_grad_batches=2, callbacks=make_callbacks())
        trainer.fit(module, FineTuneData(ROWS, batch_size=3, shuffle=False))
        assert "_make_closure" not in vars(trainer.fit_loop.epoch_loop.automatic_optimization)
        return tiny.weights(module)

    expected = fit(reference.load(llama))
    # The first failure comes in the second step's second micro-batch, when there is a gradient to lose.
    weights = fit(limit_memory(reference.load(llama), 30, in_backward, free_passes=3))
    assert "Out of memory. The step starts again" in capsys.readouterr().err
    assert tiny.largest_difference(weights, expected) < 1e-6
