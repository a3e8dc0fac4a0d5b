"""The metrics of a task sequence whose rows are preference pairs."""

from pathlib import Path

import pytest
import torch

from lit_ft import DPO, CausalLM, FineTuneData, SimPO, UsageError, run_sequence
from tests import reference, tiny

PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " not one"} for row in tiny.rows(5)]


def run(llama, objective, metric):
    Path("task").mkdir(exist_ok=True)
    for stage in ("train", "test"):
        tiny.write_jsonl(f"task/{stage}.jsonl", PAIRS)
    model = CausalLM(llama, lora={"r": 2}, objective=objective, generation={"max_new_tokens": 1})
    return run_sequence(model, FineTuneData(), ["task"], metric=metric, accelerator="cpu", enable_progress_bar=False)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_an_objective_without_a_reference_is_scored_by_its_reward_accuracy(llama):
    model = reference.load(llama)

    def mean_loss(pair, side):
        ids, labels = reference.encode(tiny.tokenizer(), {"prompt": pair["prompt"], "completion": pair[side]})
        with torch.no_grad():
            return float(model(ids, labels=labels).loss)

    wins = sum(mean_loss(pair, "chosen") < mean_loss(pair, "rejected") for pair in PAIRS)
    assert run(llama, SimPO(), "reward_accuracy")["scores"][0] == [pytest.approx(wins / len(PAIRS))]


@pytest.mark.usefixtures("no_plots")
@pytest.mark.slow
def test_dpo_is_told_only_of_metrics_that_it_can_use(llama):
    with pytest.raises(UsageError, match=r"without the reference that reward_accuracy needs.*chosen_log_prob"):
        run(llama, DPO(), "reward_accuracy")
    with pytest.raises(UsageError, match="chosen_log_prob") as refusal:
        run(llama, DPO(), "token_accuracy")
    assert "reward" not in str(refusal.value)
    [before], [after] = run(llama, DPO(), "chosen_log_prob")["scores"]
    assert before != after
