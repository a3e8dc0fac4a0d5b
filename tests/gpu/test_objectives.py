"""Every objective gives the CPU's update. To add one, add an entry to `CASES`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pytest

import lit_ft
from lit_ft import DPO, GRPO, KTO, ORPO, CausalLM, Distill, FineTuneData, LwF, Recover, SimPO
from tests import tiny
from tests.gpu.test_runs import LORA, SGD, nothing_falls_back, runs  # noqa: F401
from tests.objectives.best_of_two import BestOfTwo


def as_pairs(rows):
    others = [*rows[1:], rows[0]]
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows, others, strict=True)
    ]


def as_good_and_bad(rows):
    return [{**row, "label": index % 3 > 0} for index, row in enumerate(rows)]


def as_prompts(rows):
    return [{"prompt": row["prompt"]} for row in rows]


def length_reward(completions, **_):
    return [float(len(completion)) for completion in completions]


class Case(NamedTuple):
    objective: Callable
    """Makes the objective, given a teacher's folder."""
    rows: Callable = list
    """Makes the data from rows with a prompt and a completion."""
    callbacks: Callable = list
    samples: bool = False
    """Whether it trains on the model's own samples, which are others after rounding to 16 bits."""
    data: Mapping = {}


CASES = {
    "DPO": Case(lambda teacher: DPO(), as_pairs),
    "DPO, precomputed": Case(lambda teacher: DPO(precompute=True), as_pairs),
    "ORPO": Case(lambda teacher: ORPO(), as_pairs),
    "SimPO": Case(lambda teacher: SimPO(), as_pairs),
    "KTO": Case(lambda teacher: KTO(), as_good_and_bad),
    "Distill": Case(Distill),
    "Distill, jsd": Case(lambda teacher: Distill(teacher, "jsd")),
    "Distill, on-policy": Case(
        lambda teacher: Distill(teacher, "reverse", on_policy=0.5, max_completion_length=6), samples=True
    ),
    "Recover": Case(
        lambda teacher: Recover(teacher, max_completion_length=6, general_length=6),
        samples=True,
        data={"replay": tiny.rows(4), "replay_share": 0.3},
    ),
    "keep": Case(lambda teacher: None, callbacks=lambda: [LwF(3, reference=tiny.rows(4), examples_per_step=1)]),
    "GRPO": Case(
        lambda teacher: GRPO(length_reward, num_generations=4, max_completion_length=10, beta=0.1),
        as_prompts,
        samples=True,
    ),
    "a user's, on samples": Case(lambda teacher: BestOfTwo(), samples=True),
}


def fit(runs, name, device, precision):  # noqa: F811
    """Return the trained weights after a case's fit."""
    case = CASES[name]
    module = CausalLM(runs.folder("llama"), lora=LORA, optim=SGD, objective=case.objective(runs.folder("qwen3")))
    module.engine.load_weights(runs.plain_update("llama", True)[0], "The start")
    trainer = tiny.trainer(accelerator=device, devices=1, precision=precision, callbacks=case.callbacks())
    trainer.fit(module, FineTuneData(case.rows(runs.rows), batch_size=6, shuffle=False, **case.data))
    return tiny.weights(module)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_an_objective_gives_the_cpus_update(runs, name):  # noqa: F811
    start = runs.plain_update("llama", True)[0]
    expected = fit(runs, name, "cpu", "32-true")
    assert tiny.update_error(start, fit(runs, name, runs.device, "32-true"), expected) < 1e-2

    in_bf16 = fit(runs, name, runs.device, "bf16-mixed")
    if CASES[name].samples:
        assert tiny.largest_difference(start, in_bf16) > 0
    else:
        assert tiny.update_error(start, in_bf16, expected) < 0.1


def test_every_public_objective_has_a_case():
    public = {getattr(lit_ft, name) for name in lit_ft.__all__}
    objectives = {cls for cls in public if isinstance(cls, type) and lit_ft.Objective in cls.__mro__[1:]}
    assert objectives and objectives <= {type(case.objective("teacher")) for case in CASES.values()}
