"""`plan` refuses what `fit` refuses, and advises nothing that `fit` would refuse."""

import json

import pytest
import transformers

from tests import tiny

pytestmark = pytest.mark.slow
ZERO = "--trainer.devices=2 --trainer.strategy=deepspeed_stage_3"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model.quantize=nf4", "Quantized weights can't be trained"),
        (f"{ZERO} --model.optim.name=muon", "muon needs each parameter whole, and deepspeed_stage_3 gives"),
        (f"{ZERO} --trainer.precision=16", "Under DeepSpeed, use trainer.precision"),
        ("--trainer.devices=4 --model.sequence_parallel=3", "it must divide the 4 ranks"),
        ("-c lomo --trainer.accumulate_grad_batches=2", "leaves no room for accumulation"),
        ('--trainer.strategy={"class_path":"FSDPStrategy"}', "FSDP1"),
        ("--trainer.strategy=fdsp", "Did you mean 'fsdp'?"),
    ],
)
def test_plan_refuses_with_the_message_of_fit(cli, llama, line, message):
    status, _, messages = cli("plan", "--model.pretrained", llama, "--device_memory=24GB", *line.split())
    assert status == 2 and message in messages, messages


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
