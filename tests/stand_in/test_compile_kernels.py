"""Every Triton kernel compiles for every card, and fits its shared memory. Without `triton`, this is skipped."""

import importlib.util
import os

import pytest

from tests.processes import ROOT, python
from tests.stand_in.cards import CARDS
from tests.stand_in.library import why_unavailable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton"),
    pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable())),
]


@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_compile_and_fit(card, tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")])),  # triton may be there
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
    }
    finished = python("-m", "tests.stand_in", "--card", card, "tests.stand_in.compile_kernels", **environment)
    print(finished.stdout)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert "cross_entropy fits" in finished.stdout
    assert ("FlexAttention" in finished.stdout) == (card != "T4")
