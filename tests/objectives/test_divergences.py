"""The hand-made gradients of the divergences equal autograd's."""

import math

import pytest
import torch

from lit_ft.objectives.divergences import ForwardKL, JensenShannon, ReverseKL
from tests.objectives import plain

KINDS = {"forward": ForwardKL, "reverse": ReverseKL, "jsd": JensenShannon}


@pytest.mark.parametrize(("name", "expected"), [("forward", 0.183787), ("reverse", 0.192042), ("jsd", 0.046201)])
def test_worked_values(name, expected):
    teacher, student = torch.tensor([[0.7, 0.2, 0.1]]).log(), torch.tensor([[0.4, 0.4, 0.2]]).log()
    assert float(KINDS[name]()(student, teacher)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("student_size", "teacher_size"), [(9, 9), (9, 12), (12, 9)])
def test_the_gradient_is_autograds(name, student_size, teacher_size):
    torch.manual_seed(0)
    student, teacher = torch.randn(4, student_size, requires_grad=True), torch.randn(4, teacher_size)
    divergence = JensenShannon(2.0, 0.3) if name == "jsd" else KINDS[name](2.0)
    expected = plain.divergences(name, student[:, :9], teacher[:, :9], heat=2.0, beta=0.3)
    expected.sum().backward()

    values, gradient = divergence.of_each_token(student.detach().clone(), teacher)
    torch.testing.assert_close(values, expected.detach())
    torch.testing.assert_close(gradient, student.grad)


def test_a_small_divergence_is_not_lost_in_rounding():
    torch.manual_seed(0)
    teacher = torch.randn(16, 1, 50_000)
    student = teacher + 1e-3 * torch.randn_like(teacher)
    first, second = teacher.double().log_softmax(-1), student.double().log_softmax(-1)
    expected = (first.exp() * (first - second)).sum((1, 2)).tolist()
    actual = [float(ForwardKL()(*pair)) for pair in zip(student, teacher, strict=True)]
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("name", KINDS)
def test_a_nan_of_the_teacher_reaches_the_loss_and_an_impossible_token_does_not(name):
    student = torch.tensor([[0.0, 1.0, -math.inf]] * 2)
    teacher = torch.tensor([[1.0, 0.0, -math.inf], [math.nan, 0.0, -math.inf]])
    (clean, broken), gradient = KINDS[name]().of_each_token(student.clone(), teacher)
    assert clean == pytest.approx(float(KINDS[name]()(student[:1, :2], teacher[:1, :2])))
    assert gradient[0].isfinite().all() and broken.isnan()
