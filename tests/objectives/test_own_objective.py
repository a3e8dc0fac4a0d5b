import pytest
import torch

from lit_ft import CausalLM, FineTuneData, Objective, UsageError
from tests import reference, tiny
from tests.objectives.ranking import Ranking, pairs, plain_ranking
from tests.training.helpers import history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = pairs(8)  # steps of 6 and 2
SGD = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


@pytest.mark.parametrize(
    ("family", "accumulation", "options"),
    [
        ("llama", 1, {}),
        ("llama", 3, {"packing": False, "pass_tokens": 20}),
        ("qwen3", 2, {"pass_tokens": 30, "activation_checkpointing": True}),
        ("gemma2", 6, {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_objective_over_pairs_equals_the_plain_loop_however_a_step_is_divided(saved, family, accumulation, options):
    plain, expected = reference.load(saved(family)), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for rows in (ROWS[:6], ROWS[6:]):
        expected.append(plain_ranking(plain, rows))
        expected[-1][0].backward()
        optimizer.step()
        optimizer.zero_grad()
    module = CausalLM(saved(family), objective=Ranking(), optim=SGD, generation={"max_new_tokens": 1}, **options)
    data = FineTuneData(ROWS, {"pairs": ROWS[:5], "plain": tiny.rows(2)}, batch_size=6 // accumulation, shuffle=False)
    tiny.trainer("run", accumulate_grad_batches=accumulation).fit(module, data)
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    _, *steps = history("run")
    logged = [row[name] for row in steps for name in ("train/loss", "train/right")]
    logged += [steps[-1][name] for name in ("val/pairs/loss", "val/pairs/right")]
    expected.append(plain_ranking(plain, ROWS[:5]))
    assert logged == pytest.approx([value.item() for values in expected for value in values], abs=1e-5)
    assert steps[-1]["val/loss"] == steps[-1]["val/pairs/loss"] and "val/plain/perplexity" in steps[-1]


def test_rows_of_another_kind_and_unknown_totals_are_refused(llama):
    class Mistyped(Objective):
        def __call__(self, output, batch):
            return {"loss": (-output.log_probs, "token")}

    with pytest.raises(UsageError, match=r"model.objective takes pairs"):
        tiny.trainer().fit(CausalLM(llama, objective=Ranking()), FineTuneData(tiny.rows(2)))
    with pytest.raises(UsageError, match="Did you mean 'tokens'"):
        tiny.trainer().fit(CausalLM(llama, objective=Mistyped()), FineTuneData(tiny.rows(2)))
