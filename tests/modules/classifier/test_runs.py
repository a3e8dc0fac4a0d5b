"""A classifier's scores, predictions and report, and its runs: resumed, restarted, streamed and in a sequence."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_ft import (
    EWC,
    Checkpoints,
    EarlyStopWithRestart,
    FineTuneData,
    LwF,
    SequenceClassifier,
    UsageError,
    run_sequence,
)
from lit_ft.callbacks.ewc.state_file import EWCStateFile
from tests import tiny, tiny_classifier
from tests.callbacks.test_early_stop import Scripted
from tests.objectives.ranking import pairs
from tests.tiny_classifier import CLASSES, SGD, rows
from tests.training.helpers import KillAt, Killed, history

HEAD = "score.modules_to_save.default.weight"


def validate(folder, examples, **data):
    """Return lit-ft's scores of a set, by name."""
    trainer = tiny.trainer("scored")
    [scores] = trainer.validate(SequenceClassifier(folder), FineTuneData(val=examples, **data), verbose=False)
    return {name.rpartition("/")[2]: value for name, value in scores.items()}


@torch.no_grad()
def plain_scores(folder, texts):
    return tiny_classifier.scores(tiny_classifier.load(folder), tiny.tokenizer(), texts)


def f1(is_predicted, is_true):
    return 2 * (is_predicted & is_true).sum(0) / (is_predicted.sum(0) + is_true.sum(0))


def test_the_scores_of_classes_follow_their_definitions(with_head):
    examples = rows(30)
    probabilities = plain_scores(with_head(), [row["text"] for row in examples]).softmax(1).numpy()
    targets = np.array([CLASSES.index(row["label"]) for row in examples])
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == targets
    bins = (confidence * 10).astype(int)
    expected = {
        "loss": -np.log(probabilities[range(30), targets]).mean(),
        "accuracy": is_right.mean(),
        "macro_f1": f1(np.eye(3, dtype=bool)[probabilities.argmax(1)], np.eye(3, dtype=bool)[targets]).mean(),
        "calibration_error": sum(abs((confidence - is_right)[bins == number].sum()) for number in range(10)) / 30,
    }
    assert validate(with_head(), examples, batch_size=7) == pytest.approx(expected, abs=1e-5)

    with_unknown = validate(with_head(), [*examples, {"text": "the moon", "label": "moon"}])
    assert (with_unknown["loss"], with_unknown["accuracy"]) == pytest.approx((expected["loss"], is_right.sum() / 31))


def test_the_scores_of_several_classes_follow_their_definitions(with_head):
    problem = "multi_label_classification"
    examples = rows(20, problem)
    is_predicted = (plain_scores(with_head("llama", problem), [row["text"] for row in examples]) > 0).numpy()
    is_true = np.array([[name in row["label"] for name in CLASSES] for row in examples])
    scores = validate(with_head("llama", problem), examples)
    assert scores["accuracy"] == pytest.approx((is_predicted == is_true).all(1).mean())
    assert scores["macro_f1"] == pytest.approx(f1(is_predicted, is_true).mean())
    assert scores["micro_f1"] == pytest.approx(f1(is_predicted.ravel(), is_true.ravel()))


def mean_ranks(values):
    return (values[:, None] > values).sum(1) + (values[:, None] == values).sum(1) / 2


def test_the_scores_of_values_follow_their_definitions(with_head):
    folder, examples = with_head("llama", "regression"), rows(20, "regression")
    values = plain_scores(folder, [row["text"] for row in examples])[:, 0].numpy()
    targets = np.array([row["label"] for row in examples])
    expected = {
        "loss": np.square(values - targets).mean(),
        "mean_absolute_error": abs(values - targets).mean(),
        "correlation": np.corrcoef(values, targets)[0, 1],
        "rank_correlation": np.corrcoef(mean_ranks(values), mean_ranks(targets))[0, 1],
    }
    assert validate(folder, examples) == pytest.approx(expected, abs=1e-4)


def test_a_tie_is_half_a_pair(with_head):
    folder, examples = with_head("llama", "reward"), pairs(9)
    chosen, rejected = (
        plain_scores(folder, [row["prompt"] + row[side] for row in examples]) for side in ("chosen", "rejected")
    )
    scores = validate(folder, [*examples, {"prompt": "a", "chosen": " cat", "rejected": " cat"}])
    assert scores["accuracy"] == pytest.approx((int((chosen > rejected).sum()) + 0.5) / 10)
    assert scores["reward_margin"] == pytest.approx(float((chosen - rejected).sum()) / 10, abs=1e-5)


@pytest.mark.slow
def test_the_commands_train_predict_and_report(llama, cli):
    examples = [{**row, "source": "<b>x</b>", "confidence": "high"} for row in rows(48)]
    wrong = {"id": "mislabelled", "text": "<i>the</i> cat", "label": "sun"}
    train, held_out = tiny.write_jsonl("train.jsonl", examples), tiny.write_jsonl("held.jsonl", [*examples[:6], wrong])
    options = ["-c", "lora", "--model", "SequenceClassifier", f"--model.pretrained={llama}", "--model.optim.lr=0.02"]
    options += [f"--data.train={train}", f"--data.val={held_out}", "--trainer.max_epochs=4"]
    status, _, messages = cli("fit", *options, "--trainer.default_root_dir=run")
    assert status == 0, messages
    assert history("run")[0]["val/held/loss"] == pytest.approx(np.log(3))
    assert history("run")[-1]["val/held/accuracy"] == pytest.approx(6 / 7)

    unlabelled = tiny.write_jsonl("new.jsonl", [{"text": row["text"], "source": row["source"]} for row in examples[:5]])
    from_checkpoint = ["--ckpt_path=last", "--trainer.default_root_dir=run"]
    assert cli("predict", *from_checkpoint, f"--data.predict={unlabelled}")[0] == 0
    assert cli("test", *from_checkpoint, f"--data.test={held_out}")[0] == 0
    predictions = tiny.read_jsonl("run/predictions/new.jsonl")
    assert [line["prediction"] for line in predictions] == [row["label"] for row in examples[:5]]
    first = predictions[0]
    assert first.keys() == {"id", "text", "prediction", "confidence", "probabilities", "source"}
    assert first["confidence"] == first["probabilities"]["blue"] and sum(
        first["probabilities"].values()
    ) == pytest.approx(1)
    assert tiny.read_jsonl("run/predictions/held.jsonl")[0]["row_confidence"] == "high"

    page = Path("run/report.html").read_text()
    assert page.count("mislabelled") == 2 and "&lt;i&gt;the" in page and "<h2>Confusion" in page


def test_a_reward_model_predicts_for_pairs_and_for_single_answers(with_head):
    folder, [pair, _] = with_head("llama", "reward"), pairs(2)
    expected = plain_scores(folder, [pair["prompt"] + pair[side] for side in ("chosen", "rejected")])[:, 0].tolist()
    sets = {"pair": [pair], "single": [{"prompt": pair["prompt"], "completion": pair["rejected"]}]}
    [[[of_pair]], [[single]]] = tiny.trainer().predict(SequenceClassifier(folder), FineTuneData(predict=sets))
    assert [of_pair.pair["chosen_reward"], of_pair.pair["rejected_reward"]] == pytest.approx(expected, abs=1e-5)
    assert of_pair.text + of_pair.pair["chosen"] == pair["prompt"] + pair["chosen"]
    assert single.prediction == pytest.approx(expected[1], abs=1e-5)


def test_predictions_take_many_rows_at_a_time_unless_told_otherwise(with_head):
    def predict(**options):
        return tiny.trainer(None).predict(SequenceClassifier(folder), FineTuneData(predict=rows(20), **options))

    folder = with_head("llama")
    [at_once], in_fours = predict(), predict(eval_batch_size=4)
    assert len(in_fours) == 5
    assert [row.confidence for batch in in_fours for row in batch] == pytest.approx([row.confidence for row in at_once])


def test_a_model_without_a_trained_head_does_not_predict(llama):
    for options in ({}, {"labels": CLASSES}):
        with pytest.raises(UsageError, match="no trained head"):
            tiny.trainer().predict(SequenceClassifier(llama, **options), FineTuneData(predict=[{"text": "a"}]))


def fit(model, folder, callbacks=(), examples=None, data=None, **options):
    module = SequenceClassifier(model, lora={"r": 2, "dropout": 0.2}, optim={"lr": 0.01}, **options)
    datamodule = FineTuneData(examples or rows(10), rows(3), batch_size=4, **(data or {}))
    trainer = tiny.trainer(folder, max_epochs=2, max_steps=6, callbacks=[Checkpoints(every_steps=1), *callbacks])
    trainer.fit(module, datamodule, ckpt_path="last")
    return module


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("is_streamed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_resumed_run_is_the_unbroken_one_and_refuses_other_labels(llama, is_streamed):
    options = {"data": {"streaming": True}, "labels": CLASSES} if is_streamed else {}
    fit(llama, "plain", **options)
    with pytest.raises(Killed):
        fit(llama, "run", [KillAt(2)], **options)
    relabelled = [rows(10)[0] | {"label": "sun"}, *rows(10)[1:]]
    with pytest.raises(UsageError, match="has changed"):
        fit(llama, "run", examples=relabelled, **options)
    fit(llama, "run", **options)
    assert tiny.largest_difference(tiny.exported("run"), tiny.exported("plain")) == 0
    assert history("run") == history("plain")


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_restart_goes_back_to_the_head_of_the_last_good_step(llama):
    script = Scripted([5, 5, 5, 4, 9, 9, 9], [1])
    fit(llama, "run", [script, EarlyStopWithRestart("val/val/scripted", patience=1, max_restarts=1)])
    assert tiny.largest_difference(script.weights[1, 3], script.weights[0, 3]) == 0
    assert script.weights[0, 3][HEAD].any()


def with_classes(names, seed):
    return [
        row | {"text": f"{row['text']} {name}", "label": name}
        for row, name in zip(rows(12, seed=seed), names * 6, strict=True)
    ]


@pytest.mark.usefixtures("no_plots")
def test_a_second_fit_adds_its_classes_and_keeps_the_others(llama):
    module = SequenceClassifier(llama, lora={"r": 2}, optim=SGD)
    tiny.trainer().fit(module, FineTuneData(with_classes(["red", "blue"], 0)))
    first = tiny.weights(module)[HEAD]

    FineTuneData(with_classes(["one", "two"], 1)).preview(module)
    module.set_optim(type(module.optim)(**SGD | {"lr": 1e-12}))
    tiny.trainer().fit(module, FineTuneData(with_classes(["cat", "red"], 1)))
    assert list(module.model.config.id2label.values()) == ["blue", "red", "cat"]
    assert torch.allclose(tiny.weights(module)[HEAD], torch.cat([first, torch.zeros(1, 32)]), atol=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_in_a_sequence_the_head_and_its_fisher_grow(llama, lora):
    for seed, (task, names) in enumerate({"colours": ["red", "blue"], "animals": ["cat", "dog"]}.items()):
        Path(task).mkdir()
        for stage in ("train", "test"):
            tiny.write_jsonl(f"{task}/{stage}.jsonl", with_classes(names, seed))

    model = SequenceClassifier(llama, lora=lora, optim={"lr": 0.02 if lora else 0.005})
    options = {"accelerator": "cpu", "enable_progress_bar": False, "max_epochs": 5, "callbacks": [EWC(1, examples=4)]}
    data = FineTuneData(batch_size=6, replay_share=0.3)
    results = run_sequence(model, data, ["colours", "animals"], default_root_dir="all", **options)

    assert results["metric"] == "accuracy" and results["scores"][1:] == [[1, 0], [1, 1]]
    assert json.loads(Path("all/model/lit_ft.json").read_text())["score_head"]["labels"] == [
        "blue",
        "red",
        "cat",
        "dog",
    ]
    first, second = (EWCStateFile(path).load_tensors() for path in sorted(Path("all/tasks").glob("*/ewc.safetensors")))
    name = HEAD if lora else "score.weight"
    assert (second["fisher"][name][:2] >= first["fisher"][name]).all() and len(second["anchor"][name]) == 4


@pytest.mark.parametrize(
    ("callback", "message"), [(LwF(), "use EWC or replay"), (EWC(labels="empirical"), r"EWC\.labels=sampled")]
)
def test_guards_that_cannot_serve_a_reward_model_are_refused(llama, callback, message):
    with pytest.raises(UsageError, match=message):
        tiny.trainer("run", callbacks=[callback]).fit(SequenceClassifier(llama), FineTuneData(pairs(2)))
