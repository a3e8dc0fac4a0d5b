"""GRPO's updates against a plain loop's and TRL's, on the same samples."""

import pytest
import torch

from lit_ft import CausalLM
from lit_ft.reporting.history import History
from tests import reference, tiny
from tests.objectives.grpo import plain
from tests.objectives.grpo.helpers import LR, PROMPTS, fit, objective
from tests.objectives.grpo.rewards import Recorded, graded, sparse

slow = pytest.mark.slow
SETTINGS = {
    "defaults": {},
    "grpo": {"loss_type": "grpo", "scale_rewards": "batch", "temperature": 0.7},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
    "masked_kl": {"mask_truncated_completions": True, "beta": 2.0, "temperature": 1.3},
    "iterated": {"num_iterations": 3, "epsilon": 0.01, "epsilon_high": 0.03, "beta": 0.5},
}


@pytest.mark.parametrize(
    "freeze", [pytest.param(None, id="trained_head"), pytest.param(["lm_head*"], id="frozen_head", marks=slow)]
)
@pytest.mark.parametrize("name", SETTINGS)
def test_updates_equal_a_plain_loops(talker, name, freeze):
    reward = Recorded(graded)
    grpo = objective(reward, **SETTINGS[name])
    module = fit(talker, grpo, model={"freeze": freeze})

    model, tokenizer = reference.load(talker), tiny.tokenizer()
    model.lm_head.requires_grad_(not freeze)
    start = reference.trained(model)
    plain.train(model, tokenizer, reward.calls, grpo, LR)
    assert len(reward.calls) == 2
    assert len({len(ids) for ids in reward.calls[0]["completion_ids"]}) > 2
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


@slow
@pytest.mark.parametrize("name", SETTINGS)
def test_updates_equal_trls(talker, name, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    reward = Recorded(graded)
    options = {"num_generations": 4, "max_completion_length": 5, **SETTINGS[name]}
    module = fit(talker, objective(reward, **options))

    model, tokenizer = reference.load(talker), tiny.tokenizer()
    start = reference.trained(model)
    recorded = iter(reward.calls)

    def replay(prompts, trainer):
        call = next(recorded)
        assert prompts == call["prompts"]
        return {
            "prompt_ids": [tokenizer.encode(prompt) for prompt in prompts],
            "completion_ids": call["completion_ids"],
            "logprobs": None,
        }

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    config = trl.GRPOConfig(
        str(tmp_path),
        per_device_train_batch_size=12,
        num_train_epochs=1,
        shuffle_dataset=False,
        **{"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": 0},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
        **options,
    )
    rows = Dataset.from_list([{"prompt": prompt} for call in reward.calls for prompt in call["prompts"][::4]])
    trl.GRPOTrainer(model, graded, config, rows, processing_class=tokenizer, rollout_func=replay).train()
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


@pytest.mark.parametrize(
    "division",
    [
        {"data": {"batch_size": 1}, "accumulate_grad_batches": 3},
        {"model": {"pass_tokens": 8}},
        pytest.param({"model": {"packing": False}}, marks=slow),
        pytest.param({"data": {"streaming": True, "shuffle": False}, "max_steps": 2}, marks=slow),
    ],
    ids=["accumulated", "passes", "padded", "streamed"],
)
def test_the_division_of_a_step_changes_nothing(talker, division):
    whole = fit(talker, objective(sparse, scale_rewards="batch"), data={"shuffle": False})
    data = {"shuffle": False, **division.get("data", {})}
    divided = fit(talker, objective(sparse, scale_rewards="batch"), **division | {"data": data})
    assert tiny.update_error(tiny.weights(CausalLM(talker)), tiny.weights(divided), tiny.weights(whole)) < 1e-4


def test_a_sample_without_advantage_takes_no_pass(talker):
    def first_group_only(completions, **kwargs):
        return [1, 0, 0.5, 0.5] + [1] * (len(completions) - 4)

    grpo = objective(first_group_only)
    trained_counts = []
    prepare_step = grpo.prepare_step

    def counted(groups, context):
        trained_counts.append(len(prepared := prepare_step(groups, context)))
        return prepared

    grpo.prepare_step = counted
    fit(talker, grpo)
    assert trained_counts == [2, 2]


def test_metrics_cover_all_samples(talker, tmp_path, no_plots):
    reward = Recorded()
    fit(talker, objective(reward, temperature=0.7, beta=0.1), PROMPTS[:3], tmp_path / "run")
    [call] = reward.calls
    logged = History.from_run_folder(tmp_path / "run").records[-1]

    model, tokenizer = reference.load(talker), tiny.tokenizer()
    samples = zip(call["prompts"], call["completion_ids"], strict=True)
    log_probs = torch.cat([plain.log_probs_of(model, tokenizer.encode(text), ids, 0.7) for text, ids in samples])
    rewards = torch.tensor(call["rewards"]).view(3, 4)
    expected = {
        "reward": rewards.mean(),
        "reward_Recorded": rewards.mean(),
        "group_std": rewards.std(1).mean(),
        "no_signal": (rewards.std(1) == 0).float().mean(),
        "completion_length": len(log_probs) / 12,
        "truncated": sum(ids[-1] != tokenizer.eos_token_id for ids in call["completion_ids"]) / 12,
        "entropy": -log_probs.detach().mean(),
        "sampler_gap": 0,
        "kl": 0,
    }
    for name, value in expected.items():
        assert logged[f"train/{name}"] == pytest.approx(float(value), abs=1e-5), name
