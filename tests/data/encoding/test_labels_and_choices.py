import json

import pytest

from lit_ft import UsageError
from tests.data.helpers import load, marked, sequences

TREES = ["oak", "elm", "yew"]
LETTERED = "<s>Which?\nA. oak\nB. elm\nC. yew\n"
NUMBERED = "<s>Which?\n0. oak\n1. elm\n2. yew\n"
FROM_ONE = {"text": TREES, "label": ["1", "2", "3"]}


def test_a_true_or_false_label_can_be_the_answer(capsys):
    rows = [{"text": "Rain?", "label": True}, {"text": "Snow?", "label": False}]
    columns = {"prompt": "text", "completion": "label"}
    assert marked(rows, columns=columns) == ["<s>Rain?⟦true</s>⟧", "<s>Snow?⟦false</s>⟧"]
    assert load(rows, stage="val", columns=columns).sets["val"][0].kind == "examples"
    assert "KTO" not in capsys.readouterr().err


@pytest.mark.parametrize(("good", "bad"), [(True, False), (1, 0), ("True", "False"), (1.0, 0.0)])
def test_answers_that_are_labelled_as_bad_are_trained_with_a_warning(good, bad, capsys):
    rows = [{"prompt": "a", "completion": "b", "label": good}, {"prompt": "a", "completion": "c", "label": bad}]
    assert marked(rows[:1]) == ["<s>a⟦b</s>⟧"]
    assert "KTO" not in capsys.readouterr().err
    assert marked(rows) == ["<s>a⟦b</s>⟧", "<s>a⟦c</s>⟧"]
    assert "has 1 row whose label is false or 0" in capsys.readouterr().err
    assert [sequence.role for sequence in sequences(load(rows, rows="verdicts"))] == ["chosen", "rejected"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"answer": "B"}, f"{LETTERED}⟦B</s>⟧"),
        ({"answer": "elm"}, f"{LETTERED}⟦elm</s>⟧"),
        ({"answer": 1, "completion": "So it is B."}, f"{LETTERED}⟦So it is B.</s>⟧"),
        ({"completion": "1999"}, f"{LETTERED}⟦1999</s>⟧"),
        ({"answer": 1}, f"{NUMBERED}⟦1</s>⟧"),
        ({"label": 0}, f"{NUMBERED}⟦0</s>⟧"),
        ({"choices": json.dumps(TREES), "answer": "2"}, f"{NUMBERED}⟦2</s>⟧"),
        ({"choices": FROM_ONE, "answerKey": "1"}, "<s>Which?\n1. oak\n2. elm\n3. yew\n⟦1</s>⟧"),
        ({"choices": [7, 9], "answer": 9}, "<s>Which?\nA. 7\nB. 9\n⟦9</s>⟧"),
        ({"question": "oak, elm or yew?", "answer": "elm"}, "<s>oak, elm or yew?⟦elm</s>⟧"),
        ({"question": "oak, elm or yew?", "answer": "B"}, "<s>oak, elm or yew?\nA. oak\nB. elm\nC. yew\n⟦B</s>⟧"),
        ({"question": "(1) oak (2) elm (3) yew", "answer": 3}, "<s>(1) oak (2) elm (3) yew⟦3</s>⟧"),
        ({"choices": 3, "answer": 1}, "<s>Which?⟦1</s>⟧"),
    ],
)
def test_a_question_is_trained_with_its_choices_in_sight(cells, expected):
    assert marked([{"question": "Which?", "choices": TREES, **cells}]) == [expected]


def test_a_hidden_label_is_no_answer():
    rows = [{"question": "Which?", "choices": TREES, "label": -1}]
    assert load(rows, stage="predict").sets["predict"][0].query(0, 0)[0].target is None
    with pytest.raises(UsageError, match="row 1: no completion"):
        load(rows)


def test_a_completion_beside_an_answer_key_is_scored_as_a_completion():
    rows = [{"question": "Which?", "choices": FROM_ONE, "answerKey": "2", "completion": "The elm."}]
    assert load(rows, stage="val").sets["val"][0].kind == "examples"


def test_a_question_is_asked_as_it_was_trained():
    data = load([{"question": "Which?", "choices": TREES, "answer": 1}], stage="predict")
    query, _ = data.sets["predict"][0].query(0, 0)
    assert (f"<s>{query.prompt}", query.target) == (NUMBERED, "1")


@pytest.mark.parametrize("stage", ["train", "val"])
@pytest.mark.parametrize("cells", [{"choices": TREES, "answer": 3}, {"choices": FROM_ONE, "answerKey": "0"}])
def test_a_number_that_names_no_choice_is_refused(stage, cells):
    with pytest.raises(UsageError, match=r"row 1: the answer .* must name one of the 3 choices"):
        load([{"question": "Which?", **cells}], stage=stage)


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"choices": FROM_ONE, "answerKey": "2"}, {}),
        ({"choices": FROM_ONE, "answerKey": 2}, {}),
        ({"choices": FROM_ONE, "answerKey": "2"}, {"choices": "choices.text", "answer": "answerKey"}),
        ({"choices": FROM_ONE, "index": 1}, {"choices": "choices.text", "answer": "index"}),
        ({"choices": {"text": TREES, "label": list("ABC")}, "answerKey": "B"}, {}),
        ({"choices": [{"text": tree, "label": tree[0]} for tree in TREES], "answerKey": "e"}, {}),
    ],
)
def test_an_answer_is_looked_up_in_the_rows_own_labels(cells, columns):
    data = load([{"question": "Which?", **cells}], stage="val", columns=columns)
    assert [sequence.fields["is_right"] for sequence in sequences(data, "val")] == [False, True, False]
