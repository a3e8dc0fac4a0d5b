import copy

import pytest
import torch
import torch.nn.functional as F

from lit_ft import LwF, UsageError
from lit_ft.data.sampling.plan import Plan
from tests import reference, tiny
from tests.callbacks.test_ewc import OTHERS, ROWS, encoded, fit, plain_model
from tests.training.helpers import history

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.mark.parametrize(
    ("family", "lora", "on_reference", "options"),
    [
        ("llama", None, False, {}),
        ("llama", {}, False, {"accumulation": 3, "packing": False}),
        ("llama", {"modules_to_save": ["lm_head"]}, True, {"accumulation": 2}),
        ("qwen3", None, True, {"pass_tokens": 30, "activation_checkpointing": True}),
        ("gemma2", None, True, {"accumulation": 6, "packing": False}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_equals_a_plain_loop_with_a_copy_of_the_starting_model(saved, family, lora, on_reference, options):
    plain = plain_model(saved(family), lora)  # its adapter is not zero, so the base model would be another teacher
    teacher = copy.deepcopy(plain).eval()
    terms = []
    lwf = LwF(3, 2, OTHERS if on_reference else None, examples_per_step=3)
    lora = None if lora is None else {"r": 4, **lora}
    module = fit(saved(family), [lwf], "run", start=plain, lora=lora, trainer={"max_epochs": 2}, **options)

    def distil():
        step = len(terms)
        rows = [OTHERS[(3 * step + i) % 7] for i in range(3)] if on_reference else ROWS[step % 2 * 6 :][:6]
        ours, theirs = (
            torch.cat([model(ids).logits[0, :-1][labels[0, 1:] != -100] for ids, labels in encoded(rows)]) / 2
            for model in (plain, teacher)
        )
        term = 3 * 2**2 * F.kl_div(ours.log_softmax(-1), theirs.detach().softmax(-1), reduction="batchmean")
        term.backward()
        terms.append(term.item())

    reference.train(plain, tiny.tokenizer(), ROWS, 6, [torch.optim.SGD(plain.parameters(), 0.1)], 2, before_step=distil)
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert [row["train/lwf"] for row in history("run")[1:]] == pytest.approx(terms, abs=1e-5)
    assert terms[-1] > 1e-3


def test_under_lora_the_teacher_holds_the_adapter_alone_and_has_no_dropout(llama):
    class Inspected(LwF):
        def on_train_start(self, trainer, module):
            self.held = sum(weight.numel() for weight in self._teacher.state_dict().values())

    lwf = Inspected()
    still = {"name": "sgd", "lr": 0.0}
    module = fit(llama, [lwf], "run", lora={"r": 2}, config={"attention_dropout": 0.5}, optim=still)
    assert lwf.held == sum(parameter.numel() for parameter in module.engine.trainable().values())
    assert history("run")[1]["train/lwf"] > 1e-3  # the student's dropout is all that differs
    assert list(module.step.losses) == ["loss"]


def test_a_reference_that_is_not_there_is_refused(llama):
    with pytest.raises(UsageError, match=r"Set data.replay"):
        fit(llama, [LwF(reference="replay")])


def test_every_reference_example_comes_before_any_comes_again():
    plan = Plan([12], 4, seed=0)
    drawn = [number for epoch in range(2) for step in range(3) for number in plan.stream_examples(7, epoch, step, 2)]
    assert sorted(drawn[:7]) == list(range(7))
