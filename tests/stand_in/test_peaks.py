"""Each step's peak memory on the stand-in against `lit-ft plan`, for cells that cover each axis of the grid."""

import pytest

from tests.stand_in import peaks
from tests.stand_in.library import why_unavailable

CELLS = [
    "alone/lora/dpo/whole",
    "alone/qlora/keep/split",
    "alone/full/teacher/whole",
    "alone/lora/grpo/split",
    "ddp/sgd/plain/accumulated",
    "fsdp/qlora/teacher/split",
    "fsdp/lora/plain/split",
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("peaks"),
    pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable())),
]


@pytest.fixture(scope="module")
def figures(request):
    """Measure all the selected cells at once, so that their processes start once."""
    return peaks.measure([test.callspec.params["cell"] for test in request.session.items if test.path == request.path])


@pytest.mark.parametrize("cell", CELLS)
def test_no_step_takes_more_than_was_planned_or_much_less(figures, cell):
    assert figures[cell].holds, figures[cell]
