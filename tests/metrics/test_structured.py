import pytest

from lit_ft.common.batch import Prediction
from lit_ft.metrics.structured import StructuredScores
from lit_ft.metrics.text import RougeL
from lit_ft.processing.chat import Chat
from lit_ft.processing.tool_calls import split_calls
from tests import tiny


def scores(*rows):
    """Return the scores of rows that are dealt out to two ranks."""
    ranks = [StructuredScores(), StructuredScores()]
    for index, (answer, target, *calls) in enumerate(rows):
        row = Prediction("set", index, index, "", answer, target, [], answer=answer, target_answer=target)
        if calls:
            row.tool_calls, target_calls = calls
            row.request = {"target_calls": target_calls, "tools": [{"name": "a"}, {"name": "b"}]}
        ranks[index % 2].update(row)
    return {name: values.mean() for name, values in StructuredScores.measure(ranks).items()}


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def test_calls_are_scored_as_valid_of_the_right_function_and_with_the_right_arguments():
    wanted = [call("a", x=1, y=True)]
    predicted = [[call("a", y=True, x=1.0)], [call("a", x=1, y=1)], [call("b")], [call("c")], []]
    expected = {"call_valid": 0.6, "call_function": 0.4, "call_arguments": 0.2, "no_call_when_none_is_due": 0}
    assert scores(*(("", "", calls, wanted) for calls in predicted), ("", "", wanted, [])) == expected


def test_json_is_compared_as_json():
    answers = ['{"b": [2], "a": 1}', '```json\n{"a":1,"b":[2]}\n```', '{"a": 2}', '{"a": 1,']
    assert scores(*((answer, '{"a": 1, "b": [2]}') for answer in answers)) == {"json_valid": 0.75, "json_match": 0.5}


def test_a_few_labels_get_macro_f1_and_prose_does_not():
    rows = [("yes", "yes"), ("yes ", "yes"), ("yes", "no"), ("no", "no"), ("perhaps", "no")]
    assert scores(*rows) == pytest.approx({"macro_f1": (0.8 + 0.5) / 2, "no_label": 0.2})
    assert scores(*((f"text {at}", f"text {at}") for at in range(9))) == {}


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        ("किताब अच्छी है", "कातिब अच्छी है", 2 / 3),
        ("ดีมาก", "ดูมาก", 0.75),
        ("cafe\u0301 noir", "café noir", 1),
        ("你好。", "你们", 0.5),
    ],
)
def test_rouge_keeps_combining_marks(prediction, target, expected):
    assert RougeL().score(prediction, target) == pytest.approx(expected)


def test_a_call_in_xml_takes_its_types_from_the_schema():
    tools = [{"name": "a", "parameters": {"properties": {"zip": {"type": "string"}}}}]
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>" for k, v in {"zip": 12345, "on": True, "n": 2}.items())
    text = f"Sure.<tool_call><function=a>{values}</function></tool_call>"
    assert split_calls(Chat(tiny.tokenizer()), text, text, "", tools) == (
        "Sure.",
        [call("a", zip="12345", on=True, n=2)],
    )
