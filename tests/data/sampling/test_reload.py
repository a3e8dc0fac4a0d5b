"""Loaders that Lightning builds anew for each epoch."""

import pytest

from lit_ft import Checkpoints
from tests import tiny
from tests.training.helpers import KillAt, Killed, fit


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_resume_in_the_middle_of_an_epoch_survives_a_reload(llama):
    options = {"reload_dataloaders_every_n_epochs": 1, "ckpt_path": "last", "max_epochs": 2}
    with pytest.raises(Killed):
        fit(llama, "run", [Checkpoints(every_steps=1), KillAt(6)], **options)
    resumed, unbroken = (tiny.weights(fit(llama, folder, **options)) for folder in ("run", "unbroken"))
    assert tiny.largest_difference(resumed, unbroken) == 0
