"""Cases of the strategy matrix on one and on two stand-in devices, against the one-process run on the CPU."""

import functools
from contextlib import chdir

import pytest

from tests.parallel.cases import CASES, Setting
from tests.parallel.test_matrix import alone, assert_same_run, outcomes_in, root  # noqa: F401
from tests.processes import together
from tests.stand_in.library import why_unavailable

pytestmark = pytest.mark.usefixtures("no_plots")
ON_ONE_RANK = ["lora", "dpo", "distill", "grpo_iterated", "adamw_8bit"]
ON_TWO_RANKS = ["ddp/full", "ddp/passes_lora", "fsdp/full", "fsdp/passes_lora", "nccl"]


def assert_same_as_on_cpu(models, name, folder):
    """Compare the exported weights, the metrics of every step and the predictions."""
    assert_same_run(folder, alone(models, name), CASES[name].tolerance)


@pytest.mark.stand_in
@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_one_device_gives_the_cpus_run(root, name):  # noqa: F811
    folder = root / "cuda" / name
    CASES[name].run(CASES[name], Setting(root, folder, device="cuda"))
    assert_same_as_on_cpu(root, name, folder)


@pytest.mark.stand_in
def test_a_tensor_that_is_left_on_the_cpu_fails_a_case_that_passes_on_a_cpu(root, monkeypatch):  # noqa: F811
    monkeypatch.setattr("lit_ft.compute.network.upload", lambda tensor, device: tensor)
    case = CASES["sgd"]
    case.run(case, Setting(root, root / "left" / "cpu"))
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        case.run(case, Setting(root, root / "left" / "cuda", device="cuda"))


@functools.cache
def launch(models, cells):
    """Run these cells on two ranks in one launch, and return the finished ranks."""
    out = models / "two_devices"
    out.mkdir()
    command = ["-m", "tests.stand_in", "--devices", 2, "tests.stand_in.two_ranks", models, out, *cells]
    with chdir(out):
        return together([{"LOCAL_RANK": rank} for rank in "01"], *command)


@pytest.mark.slow
@pytest.mark.xdist_group("stand_in")
@pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable()))
@pytest.mark.parametrize("cell", ON_TWO_RANKS)
def test_two_devices_give_the_cpus_run(root, cell, request):  # noqa: F811
    tests = [test for test in request.session.items if test.function is request.function]
    for rank in launch(root, tuple(test.callspec.params["cell"] for test in tests)):
        outcome = outcomes_in(rank.stdout).get(cell, f"The launch ended before this case:\n{rank.stderr[-3000:]}")
        assert outcome == "ran", outcome
    if cell != "nccl":
        assert_same_as_on_cpu(root, cell.partition("/")[2], root / "two_devices" / cell)
