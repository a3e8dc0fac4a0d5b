"""Every Triton kernel compiles for every card, and fits its shared memory. `make test` installs `triton` for it."""

import importlib.util
import os
from pathlib import Path

import pytest

from tests.processes import ROOT, python
from tests.stand_in.cards import CARDS
from tests.stand_in.library import why_unavailable

TRITON = Path(ROOT, "build", "triton")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (TRITON.exists() or importlib.util.find_spec("triton")), reason="needs `make build/triton`"),
    pytest.mark.skipif(why_unavailable() is not None, reason=str(why_unavailable())),
]


@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_compile_and_fit(card, tmp_path):
    environment = {
        "PYTHONPATH": os.pathsep.join([ROOT, str(TRITON)]),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        # These save time. A kernel's shared memory is laid out before the assembler runs.
        "TRITON_DISABLE_LINE_INFO": "1",
        "DISABLE_PTXAS_OPT": "1",
    }
    finished = python("-m", "tests.stand_in", "--card", card, "tests.stand_in.compile_kernels", **environment)
    print(finished.stdout)
    assert finished.returncode == 0, finished.stderr[-3000:]
    assert "cross_entropy fits" in finished.stdout
    assert ("FlexAttention" in finished.stdout) == (card != "T4")
