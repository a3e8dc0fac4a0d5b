from pathlib import Path

import pytest

from tests.processes import python
from tests.training.helpers import history


@pytest.mark.slow
@pytest.mark.parametrize("one_file_bytes", [10**9, 0], ids=["one file", "parts in the background"])
def test_a_run_that_is_killed_twenty_times_ends_bit_equal(llama, one_file_bytes):
    done = python("-m", "tests.training.killable", llama, 20, one_file_bytes)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) >= 3, "too few kills fell inside a save"
    assert Path("run/model/model.safetensors").read_bytes() == Path("unbroken/model/model.safetensors").read_bytes()
    assert history("run") == history("unbroken")
    assert not list(Path("run").rglob(".*"))
