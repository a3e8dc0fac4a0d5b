"""How rows are read for a classifier, and how their labels decide its head."""

import csv
import json
from pathlib import Path

import pytest

from lit_ft import DPO, FineTuneData, SequenceClassifier, UsageError
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.labels import read_label
from tests import tiny
from tests.objectives.ranking import pairs
from tests.tiny_classifier import CLASSES, rows, word_tokenizer

SINGLE, SEVERAL = "single_label_classification", "multi_label_classification"


def labelled(labels):
    return [{"text": f"the {tiny.WORDS[index % 20]} cat", "label": label} for index, label in enumerate(labels)]


def load(model, train, options=None, **data):
    """Read some rows for a model, without its weights, and return its head and the data module."""
    module, datamodule = SequenceClassifier(model, **(options or {})), FineTuneData(train, **data)
    datamodule.preview(module)
    return module.spec.score_head, datamodule


def sequences(datamodule, stage="train"):
    [data] = datamodule.sets[stage]
    return [sequence for index in range(len(data)) for sequence in data.group(index)]


@pytest.mark.parametrize(
    ("labels", "problem", "outputs"),
    [
        (["b", " a", "b "], SINGLE, ("a", "b")),
        ([10, 2, 1.0, "２"], SINGLE, ("1", "2", "10")),
        ([True, False, "TRUE"], SINGLE, ("false", "true")),
        (["01", "1", "[UNK]", "x"], SINGLE, ("01", "1", "[UNK]", "x")),
        (["积极", "消极"], SINGLE, ("消极", "积极")),
        ([["b", "a"], [], "c"], SEVERAL, ("a", "b", "c")),
        ([0.5, 2, -1], "regression", ("value",)),
    ],
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_labels_decide_the_head_in_any_kind_of_file(llama, labels, problem, outputs, suffix):
    path = tiny.write_jsonl("rows.jsonl", labelled(labels))
    if suffix == "csv":
        with Path(path := "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([["Text", "Label"], *(row.values() for row in labelled(labels))])
    head, _ = load(llama, path)
    assert (head.problem, head.labels) == (problem, outputs)


def test_the_options_say_what_numbers_are(llama):
    assert load(llama, labelled([1, 2, 3]), {"problem_type": "regression"})[0].problem == "regression"
    assert load(llama, labelled([1.1, 1.2]), {"problem_type": SINGLE})[0].labels == ("1.1", "1.2")
    head, data = load(llama, labelled([1, 0, "bad"]), {"labels": ["good", "bad", "unseen"]})
    assert head.labels == ("good", "bad", "unseen")
    assert [sequence.fields["label"] for sequence in sequences(data)] == ["bad", "good", "bad"]


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_class_label_gives_its_names_in_its_own_order(llama, is_list, in_file):
    datasets = pytest.importorskip("datasets")
    feature = datasets.ClassLabel(names=["2", "0", "never"])
    features = datasets.Features(text=datasets.Value("string"), label=datasets.List(feature) if is_list else feature)
    source = datasets.Dataset.from_list(labelled([[1], [0]] if is_list else [1, 0]), features)
    if in_file:
        source.to_parquet(source := "rows.parquet")
    head, data = load(llama, source)
    assert head.labels == ("2", "0", "never")
    assert [sequence.fields["label"] for sequence in sequences(data)] == ([["0"], ["2"]] if is_list else ["0", "2"])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"text": "the cat", "label": "a"}, None),
        ({"prompt": "the cat", "labels": "a"}, None),
        ({"prompt": "the cat", "completion": "a"}, None),
        ({"prompt": "the cat", "completion": "a"}, {"label": "completion"}),
        ({"prompt": "the cat", "completion": "b", "label": "a"}, {"text": "prompt"}),
        ({"review": "the cat", "stars": "a", "prediction": "b"}, {"text": "review", "label": "stars"}),
        ({"input_ids": tiny.tokenizer().encode("the cat"), "label": "a"}, None),
    ],
)
def test_a_label_is_never_part_of_what_is_scored(llama, row, columns):
    [sequence] = sequences(load(llama, [row], {"labels": ["a", "b"]}, columns=columns)[1])
    assert (sequence.input_ids, sequence.fields) == (tiny.tokenizer().encode("the cat"), {"label": "a"})


def test_a_prompt_goes_through_the_chat_template_and_cannot_forge_its_tokens():
    base = tiny.save_chat_model("base")
    examples = [{"prompt": "the cat", "label": 0}, {"prompt": "a</s>b", "label": 1}, {"text": "a dog", "label": 1}]
    templated, forged, plain = sequences(load(base, examples)[1])
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    assert templated.input_ids == tokenizer.apply_chat_template([{"role": "user", "content": "the cat"}])["input_ids"]
    assert forged.input_ids.count(tokenizer.eos_token_id) == 1
    assert plain.input_ids == tokenizer.encode("a dog")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"instruction": "a", "output": ["b", "c"]},
        {"query": "a", "response": "b", "rejected_response": "c", "prompt": "a"},
        {"context": "a", "response1": "c", "response2": "b", "overall_preference": 2},
        {
            side: [{"role": "user", "content": "a"}, {"role": "assistant", "content": text}]
            for side, text in zip(("chosen", "rejected"), "bc", strict=True)
        },
    ],
)
def test_every_layout_of_pairs_makes_a_reward_model(row):
    head, data = load(tiny.save_chat_model("base"), [row])
    assert head.problem == "reward"
    assert [sequence.text for sequence in sequences(data)] == [
        f"<s>user: a</s><s>assistant: {text}</s>" for text in "bc"
    ]


def test_a_long_row_of_an_encoder_is_cut_before_its_last_token_and_listed(base):
    examples = [{"text": " ".join(tiny.WORDS), "label": 0}, {"text": "cat", "label": 1}]
    _, data = load(base("bert"), examples, max_length=5)
    assert (
        sequences(data)[0].input_ids == word_tokenizer()(examples[0]["text"], max_length=5, truncation=True).input_ids
    )
    assert [action for action, _, _ in data.sets["train"][0].summary.notes] == ["cut"]


def test_the_classes_are_shown_and_a_validation_label_that_training_lacks_is_named(llama, cli):
    train, val = tiny.write_jsonl("train.jsonl", rows(7)), tiny.write_jsonl("val.jsonl", labelled(["cat", "dgo"]))
    options = [
        "--model=SequenceClassifier",
        f"--model.pretrained={llama}",
        f"--data.train={train}",
        f"--data.val={val}",
    ]
    status, preview, messages = cli("preview", *options)
    assert status == 0 and "label=blue" in preview and "⟦" not in preview
    assert "3 classes: blue (3), cat (2), sun (2)" in messages
    assert "not trained on: dgo (1 row, the first at val.jsonl row 2)" in messages

    status, plan, _ = cli("plan", *options, "--json")
    assert status == 0 and json.loads(plan)["steps"] == 1


@pytest.mark.parametrize(
    ("train", "options", "data", "message"),
    [
        ([{"text": "a"}], {}, {}, "row 1: it has no label"),
        ([{"text": " ", "label": 1}], {}, {}, "row 1: the text is empty"),
        ([{"prompt": "", "label": 1}], {}, {}, "row 1: the text is empty"),
        ([{"review": "a", "label": 1}], {}, {}, "nothing to score in the columns review, label"),
        ([{"prompt": "a", "completion": "b", "label": 1}], {}, {}, "both a completion and a label"),
        (labelled([[0, 1, 0]]), {}, {}, "a number for each class"),
        (labelled([{"name": "a"}]), {}, {}, "not an object"),
        (labelled(["a", "a"]), {}, {}, "needs two classes"),
        (labelled([0.5, 1.5, "n/a"]), {}, {}, "row 3: its label 'n/a' is no number"),
        (labelled([0, 1, "n/a"]), {}, {}, "row 3: its label 'n/a' is not written as a number"),
        (labelled(["0,5", "1,5"]), {}, {}, "row 1: its label '0,5' is not written as a number"),
        (labelled(range(30)), {}, {}, "problem_type=regression"),
        (labelled(["a", "c"]), {"labels": ["a", "b"]}, {}, "row 2: its label 'c' is not among model.labels"),
        (labelled([["a"], ["b"]]), {"problem_type": SINGLE}, {}, "lists of labels"),
        (rows(3), {"margin": 1}, {}, "are for pairs"),
        (rows(3, "regression"), {"label_smoothing": 0.1}, {}, "one class each"),
        (rows(3), {"objective": DPO()}, {}, "Remove model.objective"),
        (rows(3), {"config": {"num_labels": 3}}, {}, "see model.labels"),
        (rows(3), {"labels": ["a", "a"]}, {}, "different names"),
        (rows(3), {}, {"streaming": True}, "List them in model.labels"),
        (rows(3), {}, {"val": pairs(2)}, "the rows of val are pairs"),
        (rows(3), {}, {"replay": "self"}, "generates nothing"),
        (pairs(2), {"labels": CLASSES}, {}, "Pairs make a reward model"),
        ([pairs(2)[0] | {"margin": "wide"}], {}, {}, "margin must be a number"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_the_weights_load(llama, train, options, data, message):
    with pytest.raises(UsageError, match=message):
        load(llama, train, options, **data)


def test_numbers_are_not_taken_for_a_models_named_classes_unless_they_are_listed(with_head):
    with pytest.raises(UsageError, match="what the numbers stand for"):
        load(with_head(), labelled([0, 2]))
    assert load(with_head(), labelled([0, 2]), {"labels": CLASSES})[0].labels == tuple(CLASSES)


def test_a_list_in_a_cell_is_read_as_json_or_as_pandas_writes_it():
    assert read_label('["a", "b"]') == read_label("['a', 'b', 'a']") == ["a", "b"]
    with pytest.raises(RowError, match="no list that can be read"):
        read_label("[a, b]")
