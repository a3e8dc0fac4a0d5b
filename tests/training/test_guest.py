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

pytestmark = pytest.mark.usefixtures("no_plots")
QUIET = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_progress_bar": False}


def quick_module(llama, **options):
    """Return a module that generates only one token for each answer."""
    return CausalLM(llama, generation={"max_new_tokens": 1}, **options)


@pytest.mark.parametrize("killed", [False, True])
def test_a_run_undoes_its_changes(llama, killed):
    Path("rows.csv").write_text("text\n" + "the cat\n" * 20)
    trainer = Trainer(**QUIET, callbacks=[KillAt(1 if killed else 99)])
    module = quick_module(llama, lora={}, activation_checkpointing=True)

    def state():
        return {
            "layers": [(type(layer), "forward" in vars(layer)) for layer in module.model.modules()],
            "callbacks": [callback for callback in trainer.callbacks if not isinstance(callback, Checkpoints)],
            "epoch loop": type(trainer.fit_loop.epoch_loop),
            "checkpoint connector": type(trainer._checkpoint_connector),
            "sanity steps": trainer.num_sanity_val_steps,
            "inference mode": trainer.test_loop.inference_mode,
            "warning filters": list(warnings.filters),
            "random state": torch.get_rng_state().tolist(),
            "CSV field limit": csv.field_size_limit(),
            "SIGTERM handler": signal.getsignal(signal.SIGTERM),
        }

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

    trainer = Trainer(**QUIET)
    other = Other()
    trainer.validate(quick_module(llama), FineTuneData(val=ROWS), verbose=False)
    trainer.datamodule = None
    trainer.fit(other, torch.utils.data.DataLoader([1.0]))
    assert other.weight == 0
    assert StrategyRegistry["fsdp"]["strategy"] is FSDPStrategy


@pytest.mark.slow
def test_arguments_that_equal_lightnings_defaults_are_the_users_choice(llama):
    class CountSanityBatches(Callback):
        batches = 0

        def on_validation_batch_end(self, trainer, *_):
            if trainer.sanity_checking:
                self.batches += 1

    def fit(**options):
        count = CountSanityBatches()
        trainer = Trainer(**{**QUIET, "enable_progress_bar": True}, callbacks=[count, bar], **options)
        trainer.fit(quick_module(llama), FineTuneData(ROWS[:2], ROWS, batch_size=2))
        return count.batches, Path(trainer.default_root_dir)

    bar = TQDMProgressBar()
    batches, folder = fit()
    assert (batches, folder.parent) == (7, Path("runs")) and bar.train_progress_bar.n == 1
    assert fit(num_sanity_val_steps=2, default_root_dir=str(Path.cwd())) == (2, Path.cwd())
    assert Path("model").is_dir()


@pytest.mark.slow
def test_a_subclass_may_override_hooks_without_calling_ours(llama):
    class Subclass(CausalLM):
        def configure_callbacks(self):
            return Checkpoints(every_steps=1, keep=9)

        def nothing(self, *arguments):
            pass

        on_fit_start = on_train_start = on_train_batch_end = on_before_optimizer_step = nothing
        on_validation_start = on_validation_epoch_end = nothing

    for module_class in (CausalLM, Subclass):
        module = module_class(llama, generation={"max_new_tokens": 1})
        tiny.trainer(module_class.__name__).fit(module, FineTuneData(ROWS, ROWS[:2], batch_size=4))
    assert history("Subclass") == history("CausalLM")
    assert len(list(Path("Subclass/checkpoints").iterdir())) == 5
