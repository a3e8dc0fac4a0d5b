from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from lit_ft import CausalLM, FineTuneData, UsageError
from lit_ft.models.quantize import keep_differentiable, loading_options
from tests import reference, tiny

pytest.importorskip("bitsandbytes")
ROWS = tiny.rows(8)
SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant"}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for bitsandbytes' blocks of 64."""
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), hidden_size=64, intermediate_size=128)


def fit(folder, quantize, trainer, val=None, **fit_options):
    module = CausalLM(folder, quantize=quantize, lora={"r": 4}, optim=SGD, generation={"max_new_tokens": 3})
    trainer.fit(module, FineTuneData(ROWS, val, batch_size=4, shuffle=False), **fit_options)
    return module


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_validation_does_not_change_later_gradients(wide, quantize):
    module = CausalLM(wide, quantize=quantize, lora={"r": 4})

    def gradients():
        loss = reference.own_loss(module.model.train(), *reference.encode(tiny.tokenizer(), ROWS[0]))
        return dict(
            zip(
                module.engine.trainable(),
                torch.autograd.grad(loss, list(module.engine.trainable().values())),
                strict=True,
            )
        )

    before = gradients()
    tiny.trainer().validate(module, FineTuneData(val=ROWS), verbose=False)
    assert tiny.largest_difference(gradients(), before) == 0
    assert {p.dtype for p in module.parameters()} & {torch.uint8, torch.int8}


def test_nf4_trains_as_plain_peft_does_on_the_rounded_weights(wide):
    rounded = transformers.AutoModelForCausalLM.from_pretrained(wide, **loading_options("nf4", torch.float32, "cpu"))
    keep_differentiable(rounded)
    plain = reference.load(wide)
    plain.load_state_dict(rounded.dequantize().state_dict())
    torch.manual_seed(0)
    plain = get_peft_model(plain, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    module = CausalLM(wide, quantize="nf4", lora={"r": 4}, optim=SGD)
    module.engine.load_weights(reference.trained(plain), "peft's start")
    tiny.trainer().fit(module, FineTuneData(ROWS, batch_size=4, shuffle=False))
    reference.train(plain, tiny.tokenizer(), ROWS, 4, [torch.optim.SGD(plain.parameters(), 0.05)])
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5


@pytest.mark.parametrize(("quantize", "tolerance"), [("nf4", 1e-4), ("int8", 0.1)])  # int8 rounds activations too
def test_resume_and_merge(wide, quantize, tolerance, cli):
    unbroken = fit(wide, quantize, tiny.trainer(max_epochs=2))
    fit(wide, quantize, tiny.trainer("run"))
    resumed = fit(wide, quantize, tiny.trainer("run", max_epochs=2), ckpt_path="last")
    assert tiny.largest_difference(tiny.weights(unbroken), tiny.weights(resumed)) == 0
    assert cli("export", "run", "merged", "--merge")[0] == 0
    assert "quantization_config" not in Path("merged/config.json").read_text()
    assert (reference.logits(reference.load("merged")) - reference.logits(resumed.model)).abs().max() < tolerance


def test_a_base_that_is_stored_quantized_follows_the_same_rules(wide, cli):
    CausalLM(wide, quantize="nf4").model.save_pretrained("stored")
    tiny.tokenizer().save_pretrained("stored")
    with pytest.raises(UsageError, match="Quantized weights can't be trained"):
        tiny.trainer().fit(CausalLM("stored"), FineTuneData(ROWS))
    trained = [
        tiny.weights(fit(*arguments))
        for arguments in (("stored", None, tiny.trainer("run")), (wide, "nf4", tiny.trainer()))
    ]
    assert tiny.largest_difference(*trained) < 1e-6
    assert "stored quantized" in cli("export", "run", "merged", "--merge")[2]
