from functools import partial

import pytest

from lit_ft import CausalLM, Distill, FineTuneData, UsageError
from tests import reference, tiny
from tests.objectives import plain

ROWS = tiny.rows(8)


@pytest.mark.parametrize(("divergence", "padding"), [("forward", 0), ("forward", 7), ("reverse", 0), ("jsd", 7)])
@pytest.mark.slow
def test_a_run_equals_the_plain_loop_however_a_step_is_divided(llama, divergence, padding):
    teacher = tiny.save("gemma2", "teacher", vocab_size=len(tiny.tokenizer()) + padding)
    model = reference.load(llama)
    start = reference.trained(model)
    plain.train(model, [ROWS[:6], ROWS[6:]], partial(plain.distill, divergence, model, reference.load(teacher)), 0.1)
    for accumulation, options in [(1, {}), (3, {"packing": False, "pass_tokens": 20})]:
        objective, optim = Distill(teacher, divergence, 0.7, 2.0), {"name": "sgd", "lr": 0.1, "schedule": "constant"}
        module, data = CausalLM(llama, objective=objective, optim=optim, **options), {"shuffle": False, "val": ROWS[:2]}
        tiny.trainer(accumulate_grad_batches=accumulation).fit(
            module, FineTuneData(ROWS, batch_size=6 // accumulation, **data)
        )
        assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


def test_a_quantized_teacher_is_near_its_original(llama):
    teacher = tiny.save("llama", "teacher", hidden_size=64, intermediate_size=64)

    def divergence(quantize):
        module = CausalLM(llama, objective=Distill(teacher, quantize=quantize))
        trainer = tiny.trainer()
        trainer.validate(module, FineTuneData(val={"held": ROWS}), verbose=False)
        return trainer.lit_ft_run.scores["val/held/divergence"]

    assert 0 < abs(divergence("nf4") / divergence(None) - 1) < 0.1


def test_another_tokenizer_is_refused(llama):
    tiny.save("llama", "teacher")
    tiny.tokenizer(bos_token="<a>").train_new_from_iterator(["other words"], 300).save_pretrained("teacher")
    with pytest.raises(UsageError, match="Distill needs one tokenizer"):
        tiny.trainer().fit(CausalLM(llama, objective=Distill("teacher")), FineTuneData(ROWS))
