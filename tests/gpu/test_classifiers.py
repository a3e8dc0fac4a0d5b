"""Classifiers and reward models give the CPU's update and the CPU's scores."""

import pytest

from lit_ft import EWC, CausalLM, FineTuneData, SequenceClassifier
from tests import tiny, tiny_classifier
from tests.gpu.test_objectives import as_pairs
from tests.gpu.test_runs import SGD, nothing_falls_back, on_stand_in, runs  # noqa: F401
from tests.objectives.grpo.helpers import objective

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_plots")]


@pytest.mark.parametrize("problem", [*on_stand_in("single_label_classification", "reward"), "regression"])
def test_a_score_head_gives_the_cpus_update_and_loss(runs, problem):  # noqa: F811
    folder = tiny_classifier.save_with_head(runs.folder("llama"), "start", problem)
    rows = as_pairs(runs.rows[:6])
    if problem != "reward":
        rows = [
            {"text": row["prompt"], "label": tiny_classifier.LABELS[problem](index)} for index, row in enumerate(rows)
        ]

    def fit(device, precision):
        module = SequenceClassifier(folder, optim={**SGD, "lr": 1e-3})
        guard = EWC(1, reference=rows, examples=2)
        trainer = tiny.trainer(accelerator=device, devices=1, precision=precision, callbacks=[guard])
        trainer.fit(module, FineTuneData(rows, batch_size=6))
        [batch] = trainer.predict(module, FineTuneData(predict=rows))
        return tiny.weights(module), [row.confidence or row.prediction for row in batch]

    start = tiny.weights(SequenceClassifier(folder))
    expected, expected_scores = fit("cpu", "32-true")
    for precision, tolerance in (("32-true", 1e-2), ("bf16-mixed", 0.15)):
        weights, scores = fit(runs.device, precision)
        assert tiny.update_error(start, weights, expected) < tolerance
        assert scores == pytest.approx(expected_scores, abs=2 * tolerance)


@pytest.mark.stand_in
def test_grpo_learns_from_a_reward_model_on_the_device(runs):  # noqa: F811
    judge = tiny_classifier.save_with_head(runs.folder("llama"), "judge", "reward")
    module = CausalLM(runs.folder("llama"), objective=objective(judge), optim=SGD)
    start = tiny.weights(module)
    tiny.trainer(accelerator=runs.device, devices=1).fit(module, FineTuneData(runs.rows[:2]))
    assert tiny.largest_difference(start, tiny.weights(module)) > 0
