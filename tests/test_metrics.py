import pytest

from lit_ft.metrics import ExactMatch, RougeL


def test_exact_match_ignores_only_surrounding_space():
    assert ExactMatch()([" yes\n", "Yes", "a  b", "no"], ["yes", "yes", "a b", "no"]) == 0.5


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        ("police kill the gunman", "police killed the gunman", 0.75),  # the worked example of Lin (2004)
        ("the gunman kill police", "police killed the gunman", 0.5),
        ("我喜欢猫", "我喜欢狗", 0.75),
        ("Größe eins", "größe", 2 / 3),
        ("", "anything", 0.0),
    ],
)
def test_rouge_l(prediction, target, expected):
    assert RougeL()([prediction], [target]) == pytest.approx(expected)
