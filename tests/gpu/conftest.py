"""The GPU tests take their device from this fixture. Without a GPU, those marked `stand_in` run on the stand-in."""

import pytest


@pytest.fixture(scope="session")
def device(pytestconfig):
    """Return `cuda`, or `cpu` under `--rehearse`."""
    return "cpu" if pytestconfig.getoption("rehearse") else "cuda"
