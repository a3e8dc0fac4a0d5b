"""GRPO beside the guards against forgetting and divergence, and in task sequences."""

import json
import math
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import LearningRateFinder
from safetensors.torch import load_file

from lit_ft import (
    EWC,
    CausalLM,
    Drift,
    EarlyStopWithRestart,
    FineTuneData,
    LwF,
    PredictionWriter,
    UsageError,
    run_sequence,
)
from lit_ft.generation.rollouts import RolloutSampler
from lit_ft.reporting import plots
from tests import reference, tiny
from tests.callbacks.test_early_stop import Scripted
from tests.objectives.grpo.helpers import PROMPTS, SGD, fit, objective
from tests.objectives.grpo.rewards import Recorded, graded, sparse
from tests.training.helpers import history

pytestmark = pytest.mark.usefixtures("no_plots")
slow = pytest.mark.slow
EARLIER = [{"id": f"old{index}", "prompt": row["prompt"]} for index, row in enumerate(tiny.rows(4, seed=3))]


def first_step_only(trainer_state, **kwargs):
    return [(reward or 0) * (trainer_state.global_step == 0) for reward in graded(**kwargs)]


@slow
def test_ewcs_fisher_is_that_of_the_models_answers_to_the_prompts(talker, monkeypatch):
    sample, sampled = RolloutSampler.sample, []

    def noted(self, prompts, *arguments):
        sampled[:] = zip(prompts.values(), answers := sample(self, prompts, *arguments), strict=False)
        return answers

    monkeypatch.setattr(RolloutSampler, "sample", noted)
    fit(talker, objective(sparse), folder="run", callbacks=[EWC(labels="empirical")])

    examples = [
        (torch.tensor([prompt.input_ids + rollout.token_ids]), torch.tensor([prompt.labels + rollout.token_ids]))
        for prompt, (rollout, _) in sampled
    ]
    assert len(examples) == len(PROMPTS)
    stored = load_file("run/ewc.safetensors")
    for name, expected in reference.fisher(reference.load("run/model"), examples).items():
        torch.testing.assert_close(stored[f"fisher/{name}"], expected, rtol=1e-3, atol=1e-7)


@slow
@pytest.mark.parametrize(
    ("guard", "data"),
    [
        (lambda: LwF(3, 1, reference="self", examples_per_step=1), {}),
        (lambda: LwF(reference="replay"), {"replay": EARLIER, "replay_share": 0.0}),
        (lambda: EWC(1, reference=tiny.rows(3)), {}),
    ],
    ids=["keep", "lwf_on_replay", "ewc"],
)
def test_a_guard_goes_on_pulling_back_in_steps_without_signal(talker, guard, data):
    callback = guard()
    fit(talker, objective(first_step_only), folder="run", data={"batch_size": 2, **data}, callbacks=[callback])
    _, _, *silent_steps = history("run")
    assert len(silent_steps) == 2
    for metrics in silent_steps:
        assert metrics["train/no_signal"] == 1
        assert metrics[f"train/{callback.guard_name.lower()}"] > 0 and metrics["train/grad_norm"] > 0


@slow
def test_replay_a_split_drift_and_predictions_all_take_prompts(talker):
    reward = Recorded(graded)
    rows = [{**row, "prompt": "the cat" if index < 5 else row["prompt"]} for index, row in enumerate(tiny.rows(6))]
    data = {"replay": EARLIER, "replay_share": 0.5, "val_split": 2, "batch_size": 4}
    callbacks = [Drift(), PredictionWriter(on_validation=True)]
    fit(talker, objective(reward), rows, "run", data=data, callbacks=callbacks, num_sanity_val_steps=0)

    *steps, validation = (set(call["id"]) for call in reward.calls)
    assert [sum(row_id.startswith("old") for row_id in ids) for ids in steps] == [2, 2]
    assert len(validation) == 2 and not validation & set().union(*steps)
    [predictions] = Path("run/predictions").glob("step-*/*.jsonl")
    assert {row["id"] for row in tiny.read_jsonl(predictions)} == validation
    assert history("run")[-1]["val/drift"] > 0
    assert sum(json.loads(Path("run/run.json").read_text())["leaks"].values()) == len(validation - {"r5"})


@slow
def test_replayed_rows_that_no_reward_suits_are_reported(talker, caplog):
    fit(talker, objective("rouge_l"), tiny.rows(3), data={"replay": EARLIER, "replay_share": 0.5})
    assert caplog.text.count("Every reward is None for each sample of the row old") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"replay": "self"}}, "data.replay=self is general text.* `-c keep`"),
        ({"callbacks": [LearningRateFinder()]}, "Compare the reward of a few short runs"),
    ],
    ids=["replay_of_self", "lr_finder"],
)
def test_what_rewards_make_meaningless_is_refused(talker, options, message):
    with pytest.raises(UsageError, match=message):
        fit(talker, objective(sparse), **options)


@slow
def test_a_restart_between_two_iterations_goes_on_with_the_same_samples(talker):
    reward = Recorded(graded)
    script = Scripted([5, 4, 9, 9], [1])
    stopper = EarlyStopWithRestart("val/val/scripted", patience=2, lr_factor=1)
    options = {"data": {"val": {"val": EARLIER[:1]}, "batch_size": 2}, "val_check_interval": 1}
    fit(talker, objective(reward, num_iterations=2), folder="run", callbacks=[script, stopper], **options)

    [restart] = json.loads(Path("run/run.json").read_text())["restarts"]
    assert (restart["at_step"], restart["to_step"]) == (3, 1)
    assert tiny.largest_difference(script.weights[1, 2], script.weights[0, 2]) == 0
    first, _, *after_restart = (call["id"][::4] for call in reward.calls if "old0" not in call["id"])
    assert sorted(row_id for ids in (first, *after_restart) for row_id in ids) == [row["id"] for row in PROMPTS]


class Overflow(Callback):
    """Makes the model's logits NaN after the first step, with weights that are all finite."""

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *arguments):
        if trainer.global_step == 1:
            module.model.model.norm.weight.fill_(3e38)


@slow
def test_logits_that_are_not_finite_skip_the_step_and_then_stop_the_run(talker, caplog):
    options = {"data": {"val": PROMPTS[:1]}, "max_epochs": 9, "callbacks": [Overflow()]}
    with pytest.raises(UsageError, match="not finite in 10 steps in a row"):
        fit(talker, objective(sparse, mask_truncated_completions=True), folder="run", **options)
    assert "logits were not finite in 12 samples" in caplog.text
    assert math.isnan(history("run")[2]["val/loss"])


@slow
@pytest.mark.parametrize(
    ("token", "symptom"),
    [(5, "32 of a step's 32 samples end by repeating one token"), (1, "of the last 32 prompts was the same text")],
    ids=["one_token", "one_answer"],
)
def test_a_collapse_is_reported_once(talker, caplog, token, symptom):
    def run(model):
        grpo = objective(sparse, num_generations=2, max_completion_length=16)
        fit(model, grpo, tiny.rows(48), model={"tokenizer": tiny.tokenizer()}, data={"batch_size": 16})

    model = reference.load(talker)
    run(model)
    assert "collapsed" not in caplog.text
    model.lm_head.bias = torch.nn.Parameter(100.0 * (torch.arange(model.lm_head.out_features) == token))
    run(model)
    assert caplog.text.count("collapsed") == 1 and symptom in caplog.text


@slow
def test_a_sequence_scores_rewards_and_guards_earlier_tasks():
    tasks = [tiny.write_task(name, seed, count=4) for seed, name in enumerate("ab")]
    reward = Recorded(graded)
    model = CausalLM(
        tiny.save("llama", "base"), objective=objective(reward), optim=SGD, generation={"max_new_tokens": 1}
    )
    options = {"accelerator": "cpu", "enable_progress_bar": False, "default_root_dir": "run", "max_epochs": 1}
    callbacks = [EWC(1), LwF(reference="replay")]
    data = FineTuneData(batch_size=4, replay_share=0.25)
    results = run_sequence(model, data, tasks, metric="reward", callbacks=callbacks, **options)

    def mean_of(call):
        rewards = [value for value in call["rewards"] if value is not None]
        return sum(rewards) / len(rewards)

    assert results["scores"][0] == pytest.approx([mean_of(call) for call in reward.calls[:2]], abs=1e-6)
    assert results["scores"][2] == pytest.approx([mean_of(call) for call in reward.calls[-2:]], abs=1e-6)
    last_step = history("run/tasks/2-b")[2]
    assert last_step["train/ewc"] > 0 and last_step["train/lwf"] > 0


@pytest.mark.parametrize(
    ("metric", "data", "message"),
    [
        ("exact_match", {}, "has no targets.* Use the metric reward"),
        ("reward", {"replay_source": "generated", "replay_share": 0.5}, "replay_source=examples"),
    ],
    ids=["no_targets", "generated_replay"],
)
def test_a_sequence_refuses_what_prompts_alone_cannot_give(talker, metric, data, message):
    for name in "ab":
        Path(name).mkdir()
        for stage in ("train", "test"):
            tiny.write_jsonl(f"{name}/{stage}.jsonl", PROMPTS)
    with pytest.raises(UsageError, match=message):
        run_sequence(CausalLM(talker, objective=objective(sparse)), FineTuneData(**data), ["a", "b"], metric=metric)


@slow
def test_a_sequences_figure_shows_rewards_outside_0_to_1():
    _, over_time = plots.sequence_figure(["a"], [[-4.0], [7.0]], "reward").axes
    bottom, top = over_time.get_ylim()
    assert bottom < -4 and top > 7


def test_a_row_with_an_empty_prompt_is_named(llama):
    Path("rows.csv").write_text("prompt,answer\nthe cat,sat\n ,ran\n")
    with pytest.raises(UsageError, match=r"rows\.csv row \d: the prompt is empty"):
        fit(llama, objective(graded), "rows.csv")
