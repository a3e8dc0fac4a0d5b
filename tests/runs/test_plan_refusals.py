"""`plan` refuses what `fit` refuses, and advises nothing that `fit` would refuse."""

import json
from pathlib import Path

import pytest
import transformers
from lightning.pytorch import Callback

from lit_ft.models.builder import ModelBuilder
from tests import tiny
from tests.training.helpers import history

pytestmark = pytest.mark.slow
ZERO = "--trainer.devices=2 --trainer.strategy=deepspeed_stage_3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ZERO} --model.optim.name=muon", "muon needs each parameter whole, and deepspeed_stage_3 gives"),
        (f"{ZERO} --trainer.precision=16", "Under DeepSpeed, use trainer.precision"),
        ("--trainer.devices=4 --model.sequence_parallel=3", "it must divide the 4 ranks"),
        ('--trainer.strategy={"class_path":"FSDPStrategy"}', "FSDP1"),
        ("--trainer.strategy=fdsp", "Did you mean 'fsdp'?"),
    ],
)
def test_plan_refuses_without_the_data_or_the_devices(cli, llama, line, message):
    status, _, messages = cli("plan", "--model.pretrained", llama, "--device_memory=24GB", *line.split())
    assert status == 2 and message in messages, messages


@pytest.fixture
def options(llama):
    """Return the options of a fit that has four steps in an epoch."""
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(8))
    return [f"--model.pretrained={llama}", f"--data.train={rows}", "--data.batch_size=2", "--trainer.accelerator=cpu"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        # The model's options, and those that only its parameters can refute
        ("--model.quantize=nf4", "Quantized weights can't be trained"),
        ("--trainer.max_time=00:00:01:00", "The schedule needs the run's length"),
        ('--model.optim.groups=[{"match":"nothing","lr":1}]', "matches no trainable parameter"),
        ("--model.optim.name=galore", "no trainable matrix is larger than the rank"),
        ("--model.generation.token_healing=true", "token_healing would change the prompts"),
        # Callbacks
        ("-c restart", "EarlyStopWithRestart needs validation"),
        ("-c lomo -c continual_ewc", "EWC adds its gradient after the backward pass"),
        ("--trainer.callbacks=[EMAWeightAveraging,WeightAveraging]", "A run takes one"),
        # Data
        ("--data.val=absent.jsonl", "absent.jsonl"),
        ("--data.streaming=true", "A stream has no epochs"),
        # The trainer's limits
        ("--trainer.limit_train_batches=1 --trainer.accumulate_grad_batches=2", "not a whole number of steps"),
        ("--trainer.val_check_interval=5", "an epoch has 4 micro-batches"),
        ("--trainer.limit_val_batches=1.5", "limit_val_batches"),
    ],
)
def test_plan_and_fit_refuse_with_the_same_message(cli, options, line, message):
    errors = []
    for command in ("plan", "fit"):
        status, _, messages = cli(command, *options, *line.split())
        assert status == 2, messages
        errors.append(messages[messages.index("error: ") :])
    assert message in errors[0] and errors[0] == errors[1]


def test_plan_counts_an_epoch_for_the_ranks_that_it_is_told_of(cli, options):
    status, _, messages = cli("plan", *options, "--trainer.devices=2", "--trainer.val_check_interval=3")
    assert status == 2 and "an epoch has 2 micro-batches" in messages


class Notifier(Callback):
    def setup(self, *_, **__):
        Path("notified").touch()

    on_exception = setup


def test_plan_loads_no_weights_writes_nothing_and_counts_the_steps_of_the_fit(cli, options, monkeypatch, no_plots):
    options += ["--trainer.limit_train_batches=3", "--trainer.max_epochs=2", "--trainer.default_root_dir=run"]
    guards = ["-c", "keep", "-c", "restart", "--data.val=self", f"--trainer.callbacks={__name__}.Notifier"]
    files = set(Path().iterdir())
    with monkeypatch.context() as patch:
        patch.delattr(ModelBuilder, "load")
        status, printed, messages = cli("plan", *options, *guards, "--json")
    assert status == 0 and set(Path().iterdir()) == files, messages

    assert cli("fit", *options, "--drift=false", "--model.generation.max_new_tokens=1")[0] == 0
    assert json.loads(printed)["steps"] == history("run")[-1]["step"] == 6


def test_plan_refuses_own_text_of_a_model_that_fits_only_when_sharded(cli, options):
    line = "-c keep --trainer.devices=8 --trainer.strategy=fsdp --device_memory=0.01MB"
    assert "must fit one device to write its own text" in cli("plan", *options, *line.split())[2]


def cheapest_change(cli, *options):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 2**18, "vocab_size": 512}  # 3.3 billion weights
    transformers.LlamaConfig(**sizes).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    status, printed, messages = cli("plan", "--model.pretrained=base", "--data.max_length=8", "--json", *options)
    assert status == 0, messages
    return json.loads(printed)["cheapest_change"]


def test_the_advice_of_adafactor_names_the_strategy_that_it_needs(cli):
    change = cheapest_change(cli, "--device_memory=45GB", "--trainer.devices=2", "--trainer.strategy=fsdp")
    assert change == "model.optim.name=adafactor, with trainer.strategy=ddp"


def test_no_advice_shards_weights_that_fit_cannot_shard(cli):
    transformers.LlamaConfig(num_hidden_layers=8).save_pretrained("base")  # 1.6 GB of int8 in the blocks
    tiny.tokenizer().save_pretrained("base")
    options = ["--model.pretrained=base", "--data.max_length=8", "--device_memory=3GB", "--trainer.devices=8", "--json"]
    figures = json.loads(cli("plan", "-c", "qlora_int8", *options)[1])
    assert not figures["fits"] and "fsdp" not in str(figures["cheapest_change"])
