"""A teacher that can't score a row says so, and never leaves a loss that looks right."""

import math

import pytest
import torch

from lit_ft import CausalLM, Distill, FineTuneData, UsageError
from tests import tiny

SHORT = {"prompt": "the cat", "completion": " sat"}
LONG = {"prompt": "the cat", "completion": " sat" * 30}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_row_past_the_teachers_table_of_positions_is_refused(llama, streaming):
    module = CausalLM(llama, objective=Distill(tiny.save("gpt2", "teacher", n_positions=16)))
    rows = tiny.write_jsonl("rows.jsonl", [SHORT, LONG])
    order = {"streaming": True} if streaming else {"shuffle": False}
    trainer = tiny.trainer(max_steps=2)
    with pytest.raises(UsageError, match=r"takes 16 tokens at most, and a row has 34\. Set data.max_length"):
        trainer.fit(module, FineTuneData(rows, batch_size=1, **order))
    assert streaming or trainer.global_step == 0


@pytest.mark.parametrize(("family", "row", "warnings"), [("gpt2", SHORT, 0), ("llama", LONG, 1)])
@pytest.mark.slow
def test_a_teacher_with_a_short_context_teaches_the_rows_that_it_can_read(llama, family, row, warnings, capsys):
    context = {"n_positions" if family == "gpt2" else "max_position_embeddings": 16}
    module = CausalLM(llama, objective=Distill(tiny.save(family, "teacher", **context)))
    trainer = tiny.trainer()
    trainer.fit(module, FineTuneData([row, row], batch_size=1))
    assert trainer.global_step == 2
    assert capsys.readouterr().err.count("was made for 16 tokens") == warnings


def test_a_teacher_that_gives_nan_is_named(llama, capsys):
    teacher = tiny.model()
    torch.nn.init.constant_(teacher.model.norm.weight, math.nan)
    teacher.save_pretrained("teacher")
    tiny.tokenizer().save_pretrained("teacher")

    trainer = tiny.trainer()
    module = CausalLM(llama, objective=Distill("teacher", "reverse"))
    trainer.validate(module, FineTuneData(val={"held": [SHORT]}), verbose=False)
    assert math.isnan(trainer.lit_ft_run.scores["val/held/divergence"])
    assert "gives NaN or infinite values" in capsys.readouterr().err
