"""The GPU tests take their device from this fixture. Without a GPU, those marked `stand_in` run on the stand-in."""

import pytest

from tests.gpu.copied_pages import copying_pages


@pytest.fixture(scope="session")
def device(pytestconfig):
    """Return `cuda`, or `cpu` under `--rehearse`."""
    return "cpu" if pytestconfig.getoption("rehearse") else "cuda"


@pytest.fixture(autouse=True)
def paged_flash():
    """Let decoding take the GPU's path under any torch."""
    with copying_pages():
        yield
