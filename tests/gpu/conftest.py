import pytest


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cpu" if pytestconfig.getoption("rehearse") else "cuda"
