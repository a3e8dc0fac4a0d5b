"""What an earlier release's checkpoint lets a resume change of the data."""

import pytest

from tests import tiny
from tests.compatibility.test_releases import release  # noqa: F401


@pytest.mark.parametrize("release", ["v2"], indirect=True)
@pytest.mark.usefixtures("release")
def test_a_resume_on_another_number_of_rows_is_refused(cli):
    tiny.write_jsonl("pairs.jsonl", tiny.read_jsonl("pairs.jsonl")[1:])
    status, _, messages = cli("fit", "--ckpt_path=last", "--trainer.default_root_dir=dpo")
    assert status != 0 and "the number of training rows has changed (10 then, 9 now)" in messages, messages
