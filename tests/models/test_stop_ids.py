import pytest

from lit_ft.models.source import ModelSource
from tests import tiny


@pytest.mark.parametrize(("eos", "expected"), [(0, [0]), ([0, 1], [0, 1]), (None, [])])
def test_every_end_token_of_the_config_is_a_stop_token(eos, expected):
    assert ModelSource(tiny.model(eos_token_id=eos), {}).stop_ids == expected
