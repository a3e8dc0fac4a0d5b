"""Objectives that see a step's groups before they are collated, or that count totals of their own."""

import copy
from collections import defaultdict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback

from lit_ft import KTO, CausalLM, Checkpoints, FineTuneData, LwF, Objective, UsageError
from lit_ft.common.batch import Batch
from lit_ft.objectives.supervised import Supervised
from tests import reference, tiny
from tests.modules.test_lightning import loader
from tests.modules.test_step import limit_memory
from tests.objectives import plain
from tests.objectives.best_of_two import BestOfTwo, reward
from tests.objectives.ranking import verdicts
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = tiny.rows(14)  # steps of 6, 6 and 2
OPTIONS = {"optim": {"name": "sgd", "lr": 0.05, "schedule": "constant"}, "generation": {"max_new_tokens": 1}}


class Recorded(BestOfTwo):
    """Keeps each step's prompts with their two answers, the weights that sampled them, and every seed."""

    def __init__(self):
        self.samples = []
        self.weights = []
        self.seeds = []

    def prepare_step(self, groups, context):
        answers = defaultdict(dict)

        def generate(requests):
            self.seeds += [request.seed for request in requests]
            for completion in context.sampler.generate(requests):
                index, sample = completion.key
                answers[index][sample] = completion.token_ids
                yield completion
            self.samples.append([(request.prompt_ids, answers[request.key[0]]) for request in requests[::2]])

        self.weights.append(reference.trained(context.engine.network.model))
        return super().prepare_step(groups, replace(context, get_sampler=lambda: SimpleNamespace(generate=generate)))


def fit(llama, objective, accumulation=1, data=None, trainer=None, **options):
    module = CausalLM(llama, objective=objective, **OPTIONS, **options)
    data = data or FineTuneData(ROWS, batch_size=6 // accumulation, shuffle=False)
    tiny.trainer(accumulate_grad_batches=accumulation, **(trainer or {})).fit(module, data)
    return tiny.weights(module)


def test_training_on_samples_equals_the_plain_loop_on_the_same_samples(llama):
    objective = Recorded()
    weights = fit(llama, objective, accumulation=2)

    model = reference.load(llama)
    start = reference.trained(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    all_leads = []
    for samples, sampling_weights in zip(objective.samples, objective.weights, strict=True):
        assert tiny.largest_difference(sampling_weights, reference.trained(model)) < 1e-6
        leads = [abs(reward(answers[0]) - reward(answers[1])) for _, answers in samples]
        for (prompt, answers), lead in zip(samples, leads, strict=True):
            best = max(answers.values(), key=reward)
            mean_loss = reference.model_loss(
                model, torch.tensor([prompt + best]), torch.tensor([[-100] * len(prompt) + best])
            )
            (mean_loss * len(best) * lead / max(1, sum(leads))).backward()
        optimizer.step()
        optimizer.zero_grad()
        all_leads += leads

    assert set(all_leads) == {0, 1, 2}
    assert len(set(objective.seeds)) == 2 * len(ROWS)
    assert tiny.update_error(start, weights, reference.trained(model)) < 1e-4


@pytest.mark.parametrize(
    ("accumulation", "options", "data"),
    [
        (3, {"packing": False, "pass_tokens": 20}, None),
        (6, {}, None),
        (2, {"pass_tokens": 30}, lambda: FineTuneData(ROWS, batch_size=3, shuffle=False, num_workers=1)),
        (2, {}, lambda: FineTuneData(ROWS, batch_size=3, shuffle=False, streaming=True)),
        (3, {}, lambda: loader(ROWS)),
    ],
    ids=["padded_passes", "one_by_one", "workers", "streaming", "own_loader"],
)
@pytest.mark.slow
def test_the_samples_and_weights_are_the_same_however_a_step_is_loaded_and_divided(llama, accumulation, options, data):
    two_steps = {"max_steps": 2}
    expected = fit(llama, BestOfTwo(), trainer=two_steps)
    weights = fit(llama, BestOfTwo(), accumulation, data and data(), two_steps, **options)
    assert tiny.update_error(reference.trained(reference.load(llama)), weights, expected) < 1e-4


@pytest.mark.slow
def test_a_resumed_run_with_replay_and_reference_data_is_the_unbroken_one(llama):
    def run(folder, *callbacks):
        callbacks = [Checkpoints(every_steps=1), LwF(reference=tiny.rows(3, seed=2)), *callbacks]
        data = FineTuneData(ROWS[:8], replay=tiny.rows(3, seed=1), batch_size=2)
        trainer = tiny.trainer(folder, accumulate_grad_batches=2, callbacks=callbacks)
        trainer.fit(CausalLM(llama, objective=BestOfTwo(), **OPTIONS), data, ckpt_path="last")
        return tiny.exported(folder)

    with pytest.raises(Killed):
        run("broken", KillAt(2))
    assert tiny.largest_difference(run("broken"), run("unbroken")) == 0
    assert max(row["train/lwf"] for row in history("unbroken")[1:]) > 0


@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_is_not_sampled_again(llama, capsys):
    objective = Recorded()
    model = limit_memory(reference.load(llama), tokens=30, in_backward=True)
    weights = fit(model, objective, tokenizer=tiny.tokenizer())
    assert "The step starts again" in capsys.readouterr().err
    assert len(objective.samples) == 3
    assert tiny.largest_difference(weights, fit(llama, BestOfTwo())) < 1e-6


class Prepared(Supervised):
    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def prepare_step(self, groups, context):
        return self.prepare(groups, context)


def test_more_groups_than_were_planned_reach_the_callbacks_as_batches(llama):
    class Sizes(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            assert isinstance(batch, Batch)
            sizes.append(len(batch))

    sizes = []
    weights = fit(llama, Prepared(lambda groups, context: groups * 3), 2, trainer={"callbacks": [Sizes()]})
    assert sizes == [9, 9, 9, 9, 3, 3]
    assert tiny.largest_difference(weights, fit(llama, None)) < 1e-6


def test_a_step_without_groups_changes_nothing(llama):
    class Nothing(BestOfTwo):
        def prepare_step(self, groups, context):
            return []

    assert tiny.largest_difference(fit(llama, Nothing(), 2), reference.trained(reference.load(llama))) == 0


def test_groups_that_are_left_out_may_stay_in_the_divisor(llama):
    def double_the_divisor(groups, context):
        context.extra_totals["tokens"] += context.collate(groups).totals["tokens"]
        return groups

    start = reference.trained(reference.load(llama))
    halved = fit(llama, Prepared(double_the_divisor), trainer={"max_steps": 1})
    whole = fit(llama, None, trainer={"max_steps": 1})
    assert tiny.update_error(start, halved, whole) == pytest.approx(0.5, abs=1e-4)


class PerPromptToken(Objective):
    total = "prompt_tokens"

    def counts(self, group):
        return {self.total: group[0].labels.count(-100)}

    def __call__(self, output, batch):
        return {"loss": (-output.log_probs, self.total)}


def test_an_objectives_own_total_divides_in_training_and_in_validation(llama):
    model = reference.load(llama)
    examples = [reference.encode(tiny.tokenizer(), row) for row in ROWS[:6]]
    summed = sum(reference.model_loss(model, ids, labels) * (labels != -100).sum() for ids, labels in examples)
    expected = summed.item() / sum(int((labels == -100).sum()) for _, labels in examples)

    data = FineTuneData(ROWS[:6], val=ROWS[:6], batch_size=3)
    fit(llama, PerPromptToken(), 2, data, {"folder": "run"}, pass_tokens=30)
    before, step = history("run")
    assert [before["val/loss"], step["train/loss"]] == pytest.approx([expected] * 2, abs=1e-5)


def test_a_total_with_a_built_in_name_and_a_result_that_is_no_groups_are_refused(llama):
    objective = PerPromptToken()
    objective.total = "tokens"
    with pytest.raises(UsageError, match="'tokens', which is a built-in total"):
        fit(llama, objective)
    with pytest.raises(UsageError, match="must return a list of groups"):
        fit(llama, Prepared(lambda groups, context: [sequence for [sequence] in groups]))


@pytest.mark.slow
def test_kto_has_its_baseline_on_streaming_data(llama):
    rows = verdicts(6)
    model = reference.load(llama)
    start = copy.deepcopy(model)
    plain.train(model, [rows] * 4, partial(plain.kto, model, start), 0.05)

    data = FineTuneData(rows, batch_size=3, shuffle=False, streaming=True)
    weights = fit(llama, KTO(desirable_weight=1.5), 2, data, {"max_steps": 4})
    assert tiny.update_error(reference.trained(start), weights, reference.trained(model)) < 1e-4
