"""Lightning's weight averaging, loggers that upload checkpoints, and `CheckpointIO` plugins."""

import pickle
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loggers.utilities import _scan_checkpoints
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO

from lit_ft import CausalLM, Checkpoints, FineTuneData
from lit_ft.checkpoints import checkpoint_file, checkpointer
from tests import reference, tiny
from tests.training.helpers import KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_plots")
ROWS = tiny.rows(8)
SGD = {"name": "sgd", "lr": 0.3, "schedule": "constant"}


def fit(llama, folder, *callbacks, optim=SGD, data=None, ckpt_path="last", **options):
    """Take four steps of two rows, with a validation and a checkpoint after the second and the fourth."""
    module = CausalLM(llama, optim=optim, generation={"max_new_tokens": 1})
    data = FineTuneData(ROWS, val=ROWS[:1], batch_size=2, shuffle=False, **(data or {}))
    trainer = tiny.trainer(folder, callbacks=list(callbacks), val_check_interval=2, **options)
    trainer.fit(module, data, ckpt_path=ckpt_path if folder else None)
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


@pytest.mark.slow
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


class PlainModule(LightningModule):
    """Takes the steps of `fit` under a linear schedule, with none of lit-ft's code."""

    def __init__(self, llama):
        super().__init__()
        self.model = reference.load(llama).train()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, batch_size=2, collate_fn=list)

    def training_step(self, rows, _):
        examples = [reference.encode(tiny.tokenizer(), row) for row in rows]
        counts = [(labels != -100).sum() for _, labels in examples]
        losses = [self.model(ids, labels=labels).loss for ids, labels in examples]
        return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 16)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class EachEpoch(WeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: StochasticWeightAveraging(0.05, 2, 3), EachEpoch], ids=["swa", "each_epoch"])
def test_an_average_of_epochs_is_that_of_plain_lightning_also_after_resumes(llama, make):
    plain = PlainModule(llama)
    tiny.trainer(callbacks=[make()], max_epochs=4).fit(plain)

    options = {"optim": {"name": "sgd", "lr": 0.03, "schedule": "linear", "warmup": 0}, "max_epochs": 4}
    for step in (8, 10):  # at an epoch's start, and within it
        with pytest.raises(Killed):
            fit(llama, "run", make(), KillAt(step), **options)
    fit(llama, "run", make(), **options)

    for weights in (tiny.exported("run"), torch.load("run/checkpoints/step-00000016.ckpt")["state_dict"]):
        assert tiny.largest_difference(weights, reference.trained(plain.model)) < 1e-5


def test_swa_of_one_epoch_does_not_undo_the_training(llama, capsys):
    averaged = fit(llama, None, StochasticWeightAveraging(0.1))
    assert tiny.largest_difference(tiny.weights(averaged), tiny.weights(fit(llama, None))) == 0
    assert "keeps no average" in capsys.readouterr().err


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


class Negating(CheckpointIO):
    """Keeps checkpoints in a dict, in a form that only its own `load_checkpoint` undoes."""

    def __init__(self):
        self.stored = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.stored[path] = pickle.dumps(self.negated(checkpoint))
        Path(path).write_text("in the dict")

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return self.negated(pickle.loads(self.stored[path]))

    def remove_checkpoint(self, path):
        del self.stored[path]

    def negated(self, checkpoint):
        return {**checkpoint, "state_dict": {name: -weight for name, weight in checkpoint["state_dict"].items()}}


@pytest.mark.slow
@pytest.mark.parametrize("ckpt_path", ["last", "run/checkpoint_io/step-00000002.ckpt"])
def test_a_plugin_saves_removes_and_loads_checkpoints_of_its_own_format(llama, capsys, ckpt_path):
    plugin = Negating()
    with pytest.raises(Killed):
        fit(llama, "run", KillAt(3), plugins=[plugin])
    if ckpt_path != "last":
        Path("run/checkpoints/step-00000002.ckpt").unlink()
    module = fit(llama, "run", Checkpoints(every_steps=1), plugins=[plugin], ckpt_path=ckpt_path)

    assert "after step 2" in capsys.readouterr().err
    assert tiny.largest_difference(tiny.weights(module), tiny.weights(fit(llama, None))) < 1e-6
    assert "run/checkpoint_io/step-00000004.ckpt" in plugin.stored
    assert "run/checkpoint_io/step-00000000.ckpt" not in plugin.stored


@pytest.mark.slow
def test_an_async_checkpoint_is_written_during_later_steps_with_the_weights_of_its_own(llama, monkeypatch):
    has_trained_on = threading.Event()
    write = checkpoint_file.write

    def write_late(path, checkpoint):
        assert checkpoint["global_step"] != 2 or has_trained_on.wait(5)
        write(path, checkpoint)

    def after_batch(trainer, *_):
        if trainer.global_step == 3:
            has_trained_on.set()

    monkeypatch.setattr(checkpoint_file, "write", write_late)
    logger = Uploader()
    fit(llama, "run", LambdaCallback(on_train_batch_end=after_batch), plugins=[AsyncCheckpointIO()], logger=logger)

    stored = torch.load("run/checkpoints/step-00000002.ckpt")["state_dict"]
    assert tiny.largest_difference(stored, tiny.weights(fit(llama, None, max_steps=2))) < 1e-6
    assert len(logger.uploaded) == 3


def test_a_fit_without_files_says_that_it_does_not_score_the_test_set(llama, capsys):
    fit(llama, None, data={"test": ROWS}, max_steps=1)
    assert "doesn't read data.test" in capsys.readouterr().err
