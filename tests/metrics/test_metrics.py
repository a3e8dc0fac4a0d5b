import pytest

from lit_ft.metrics.text import BoxAccuracy, ExactMatch, RougeL
from lit_ft.reporting.sequence_file import compute_summary_metrics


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


def test_the_figures_of_a_sequence_follow_a_worked_example():
    scores = [[0.1, 0.2, 0.0], [0.8, 0.3, 0.1], [0.9, 0.7, 0.4], [0.5, 0.6, 1.0]]
    expected = {"average": 0.7, "backward_transfer": -0.2, "forward_transfer": 0.25, "forgetting": 0.25}
    assert compute_summary_metrics(scores) == pytest.approx(expected)
    assert compute_summary_metrics(scores[:2]) == {**dict.fromkeys(expected), "average": 0.8}
    assert compute_summary_metrics(scores[:1]) == compute_summary_metrics([]) == dict.fromkeys(expected)


def test_a_box_is_a_hit_above_half_overlap():
    metric, target = BoxAccuracy(), "It is at [0.0,0.0,0.5,1.0]."
    answers = ["[0, 0, .5, .51]", "[0,0,0.5,0.5]", "[0.5,1,0,0]", "no box", "[0,0,1,1]"]
    metric.update(answers, [target] * 4 + ["another task"])
    assert metric.compute() == 0.25
