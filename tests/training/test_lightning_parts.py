"""Lightning's weight averaging, loggers that upload checkpoints, and `CheckpointIO` plugins."""

import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lit_ft import CausalLM, Checkpoints, FineTuneData, UsageError
from lit_ft.checkpoints import checkpointer
from tests import reference, tiny
from tests.training.helpers import KillAt, Killed, history, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = tiny.rows(8)
SGD = {"name": "sgd", "lr": 0.3, "schedule": "constant"}


def fit(llama, folder, *callbacks, data=None, **options):
    """Take four steps of two rows, with a validation and a checkpoint after the second and the fourth."""
    module = CausalLM(llama, optim=SGD, generation={"max_new_tokens": 1})
    data = FineTuneData(ROWS, val=ROWS[:1], batch_size=2, shuffle=False, **(data or {}))
    trainer = tiny.trainer(folder, callbacks=list(callbacks), val_check_interval=2, **options)
    trainer.fit(module, data, ckpt_path="last" if folder else None)
    return module


def plain_average(llama):
    """Return a model with the moving average, at a decay of 0.5, of the weights after each step of a plain loop."""
    model = reference.load(llama)
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    average = None
    for start in range(0, len(ROWS), 2):
        reference.train(model, tiny.tokenizer(), ROWS[start : start + 2], 2, [optimizer])
        weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        average = {name: (weights[name] + (average or weights)[name]) / 2 for name in weights}
    model.load_state_dict(average)
    return model


def test_the_average_is_scored_saved_and_exported_also_after_a_resume(llama):
    with pytest.raises(Killed):
        fit(llama, "run", EMAWeightAveraging(decay=0.5), KillAt(3))
    module = fit(llama, "run", EMAWeightAveraging(decay=0.5))

    plain = plain_average(llama)
    stored = torch.load("run/checkpoints/step-00000004.ckpt")["state_dict"]
    for weights in (tiny.exported("run"), stored, tiny.weights(module)):
        assert tiny.largest_difference(weights, reference.trained(plain)) < 1e-5
    ids, labels = reference.encode(tiny.tokenizer(), ROWS[0])
    assert history("run")[-1]["val/loss"] == pytest.approx(plain(ids, labels=labels).loss.item(), abs=1e-4)


def test_an_average_that_never_started_does_not_undo_the_training(llama):
    averaged = fit(llama, None, EMAWeightAveraging(update_starting_at_step=99))
    assert tiny.largest_difference(tiny.weights(averaged), tiny.weights(fit(llama, None))) == 0


class Uploader(CSVLogger):
    """Finds the checkpoints to upload as Lightning's loggers for W&B and MLflow do."""

    _log_model = "all"

    def __init__(self):
        super().__init__("logs")
        self.uploaded = {}

    def after_save_checkpoint(self, checkpoint_callback):
        assert checkpoint_callback.save_top_k == 2
        self.uploaded |= {Path(path).name: score for _, path, score, _ in _scan_checkpoints(checkpoint_callback, {})}


def test_a_logger_gets_each_checkpoint_with_its_score_however_large(llama, monkeypatch):
    monkeypatch.setitem(checkpointer.ONE_FILE_BYTES, "replicated", 0)
    logger = Uploader()
    fit(llama, "run", logger=logger)
    losses = {f"step-{int(row['step']):08d}.ckpt": row["val/loss"] for row in history("run") if "val/loss" in row}
    assert len(losses) == 3 and logger.uploaded == pytest.approx(losses)


class Elsewhere(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, Path("bucket/checkpoints", Path(path).name))

    def remove_checkpoint(self, path):
        super().remove_checkpoint(Path("bucket/checkpoints", Path(path).name))


@pytest.mark.slow
def test_a_plugin_saves_and_removes_checkpoints_and_the_run_can_still_resume(llama, capsys):
    with pytest.raises(Killed):
        fit(llama, "run", Checkpoints(keep=1, monitor="val/loss", mode="max"), KillAt(3), plugins=[Elsewhere()])
    fit(llama, "run", Checkpoints(keep=1, monitor="val/loss", mode="max"), plugins=[Elsewhere()])
    assert "after step 2" in capsys.readouterr().err
    assert saved_steps("bucket") == saved_steps("run") and len(saved_steps("run")) < 3


def test_a_plugin_with_a_format_of_its_own_is_refused_before_the_first_step(llama):
    class Pickled(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_bytes(pickle.dumps(checkpoint["global_step"]))

    with pytest.raises(UsageError, match="can't resume from what Pickled wrote"):
        fit(llama, "run", KillAt(0), plugins=[Pickled()], num_sanity_val_steps=0)


def test_a_fit_says_that_it_does_not_score_the_test_set(llama, capsys):
    fit(llama, None, data={"test": ROWS}, max_steps=1)
    assert "A fit doesn't read data.test" in capsys.readouterr().err
