import pytest

from tests.objectives.grpo.helpers import save_talker


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """Return the folder of a tiny Llama whose samples often end before they are cut off."""
    return save_talker(tmp_path_factory.mktemp("talker"))
