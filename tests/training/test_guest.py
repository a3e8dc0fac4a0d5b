"""A run leaves its trainer, its model and its process as it found them."""

import csv
import signal
import warnings
from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.strategies import FSDPStrategy, StrategyRegistry

from lit_ft import CausalLM, Checkpoints, FineTuneData
from tests import tiny
from tests.training.helpers import ROWS, KillAt, Killed, history

pytestmark = pytest.mark.usefixtures("no_pictures")
QUIET = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_progress_bar": False}


def small(llama, **options):
    return CausalLM(llama, generation={"max_new_tokens": 1}, **options)


@pytest.mark.parametrize("killed", [False, True])
def test_a_run_undoes_its_changes(llama, killed):
    Path("rows.csv").write_text("text\n" + "the cat\n" * 20)
    trainer, module = (
        Trainer(**QUIET, callbacks=[KillAt(1 if killed else 99)]),
        small(llama, lora={}, activation_checkpointing=True),
    )

    def state():
        layers = [(type(layer), "forward" in vars(layer)) for layer in module.model.modules()]
        callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, Checkpoints)]
        parts = type(trainer.fit_loop.epoch_loop), type(trainer._checkpoint_connector), trainer.num_sanity_val_steps
        process = list(warnings.filters), torch.get_rng_state().tolist(), csv.field_size_limit()
        return layers, callbacks, parts, trainer.test_loop.inference_mode, process, signal.getsignal(signal.SIGTERM)

    before = state()
    with pytest.raises(Killed) if killed else warnings.catch_warnings():
        trainer.fit(module, FineTuneData("rows.csv"))
        assert state() == before
    assert state() == before


def test_the_trainer_then_serves_another_module(llama):
    class Other(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    trainer, other = Trainer(**QUIET), Other()
    trainer.validate(small(llama), FineTuneData(val=ROWS), verbose=False)
    trainer.datamodule = None
    trainer.fit(other, torch.utils.data.DataLoader([1.0]))
    assert other.weight == 0
    assert StrategyRegistry["fsdp"]["strategy"] is FSDPStrategy


def test_arguments_that_equal_lightnings_defaults_are_the_users_choice(llama):
    class Count(Callback):
        batches = 0

        def on_validation_batch_end(self, trainer, *_):
            self.batches += trainer.sanity_checking

    def fit(**options):
        trainer = Trainer(**{**QUIET, "enable_progress_bar": True}, callbacks=[count := Count(), bar], **options)
        trainer.fit(small(llama), FineTuneData(ROWS[:2], ROWS, batch_size=2))
        return count.batches, Path(trainer.default_root_dir)

    bar = TQDMProgressBar()
    batches, folder = fit()
    assert (batches, folder.parent) == (7, Path("runs")) and bar.train_progress_bar.n == 1
    assert fit(num_sanity_val_steps=2, default_root_dir=str(Path.cwd())) == (2, Path.cwd())
    assert Path("model").is_dir()


def test_a_subclass_may_override_hooks_without_calling_ours(llama):
    class Own(CausalLM):
        def configure_callbacks(self):
            return Checkpoints(every_steps=1, keep=9)

        def nothing(self, *arguments):
            pass

        on_fit_start = on_train_start = on_train_batch_end = on_before_optimizer_step = nothing
        on_validation_start = on_validation_epoch_end = nothing

    for kind in (CausalLM, Own):
        module = kind(llama, generation={"max_new_tokens": 1})
        tiny.trainer(kind.__name__).fit(module, FineTuneData(ROWS, ROWS[:2], batch_size=4))
    assert history("Own") == history("CausalLM")
    assert len(list(Path("Own/checkpoints").iterdir())) == 5
