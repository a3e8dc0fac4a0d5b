"""Whole runs on shapes that reach the GPU's kernels: heads of size 64, and sequences of several blocks."""

import functools
import random

import pytest
import torch
from lightning import Callback
from lightning.pytorch.plugins import MixedPrecision
from peft import LoraConfig, get_peft_model

from lit_ft import EWC, CausalLM, Checkpoints, FineTuneData, LwF, MultimodalLM
from lit_ft.compute.network import Route
from tests import reference, tiny, tiny_vision
from tests.compute.test_routes import FAULTS, with_packed_gradient
from tests.training.helpers import KillAt, Killed

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_plots")]
SGD = {"name": "sgd", "lr": 0.02, "schedule": "constant"}
LORA = {"r": 8, "args": {"init_lora_weights": False}}  # with B at zero, A would get no gradient


def on_stand_in(*values):
    """Return these values of a parameter, marked to run on the stand-in too. CI has no time for every value."""
    return [pytest.param(value, marks=pytest.mark.stand_in) for value in values]


class Runs:
    """Makes the models, data and trainers for one device. On a GPU, the models and sequences are larger."""

    def __init__(self, device, folders):
        self.device = device
        self.scale = 1 if device == "cpu" else 8
        self._folders = folders
        rng = random.Random(0)

        def words(count):
            return "".join(f" {word}" for word in rng.choices(tiny.WORDS, k=count))

        prefixes = [words(20 * self.scale), words(3), ""]
        self.rows = [
            {"prompt": prefixes[i % 3] + words(rng.randint(1, 9)), "completion": words(rng.randint(1, 16 * self.scale))}
            for i in range(12)
        ]
        self.folder = functools.cache(self._folder)
        self.plain_update = functools.cache(self._plain_update)

    def _folder(self, family):
        sizes = ("hidden_size", "head_dim", "intermediate_size", "ffn_dim", "sliding_window")
        config = tiny.FAMILIES[family]
        changes = {name: config[name] * self.scale for name in sizes if name in config}
        folder = self._folders.mktemp(family)
        model = tiny.model(family, initializer_range=0.1 / self.scale**0.5, **changes)
        model.bfloat16().save_pretrained(folder)  # as published models are
        tiny.tokenizer().save_pretrained(folder)
        return str(folder)

    def trainer(self, precision, folder=None, **options):
        return tiny.trainer(folder, accelerator=self.device, devices=1, precision=precision, **options)

    def data(self, **sets):
        return FineTuneData(self.rows, batch_size=6, shuffle=False, **sets)

    def _plain_update(self, family, lora):
        """Return the trained weights before and after the plain loop, in fp32 on the CPU."""
        model = reference.load(self.folder(family))
        if lora:
            torch.manual_seed(0)
            targets = CausalLM(self.folder(family), lora={}).model.peft_config["default"].target_modules
            model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=targets, **LORA["args"]))
        start = reference.trained(model)
        optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
        reference.train(model, tiny.tokenizer(), self.rows, 6, [optimizer])
        return start, reference.trained(model)

    def update_error(self, family, precision, lora, trainer=None, **options):
        """Return the relative error of a fit's update, against that of the plain loop."""
        start, expected = self.plain_update(family, lora)
        module = CausalLM(self.folder(family), lora=LORA if lora else None, optim=SGD, **options)
        module.engine.load_weights(start, "The start")
        self.trainer(precision, **trainer or {}).fit(module, self.data())
        return tiny.update_error(start, tiny.weights(module), expected)


@pytest.fixture(scope="module")
def runs(device, tmp_path_factory):
    return Runs(device, tmp_path_factory)


@pytest.fixture(autouse=True)
def nothing_falls_back(capsys):
    yield
    assert "is not used" not in capsys.readouterr().err


@pytest.mark.parametrize("family", [*on_stand_in("llama", "gpt_oss"), "gemma2", "lfm2"])
def test_fp32_gives_the_plain_loops_update(runs, family):
    assert runs.update_error(family, "32-true", lora=False) < 1e-3


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "family", [*on_stand_in("llama", "mistral", "gemma2", "lfm2"), "gpt2", "qwen3", "mixtral", "gpt_oss"]
)
def test_bf16_follows_the_plain_loops_update(runs, family, lora):
    has_experts = "num_local_experts" in tiny.FAMILIES[family]  # rounding sends a few tokens to other experts
    assert runs.update_error(family, "bf16-mixed", lora) < (0.2 if has_experts else 0.06)


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_16_bit_trial_catches_a_gradient_that_is_a_tenth_off(runs, fault):
    module = CausalLM(with_packed_gradient(FAULTS.get(fault, torch.clone)), tokenizer=tiny.tokenizer())
    runs.trainer("bf16-mixed").fit(module, FineTuneData(tiny.rows(2)))
    assert module.network.route is (Route.PADDED if fault else Route.PACKED)


@pytest.mark.stand_in
@pytest.mark.parametrize("options", [{"activation_checkpointing": True}, {"pass_tokens": 200}], ids=str)
def test_saving_memory_keeps_the_update(runs, options):
    assert runs.update_error("llama", "bf16-mixed", True, **options) < 0.06


@pytest.mark.stand_in
def test_a_loss_scale_keeps_the_update(runs):
    if runs.device == "cpu":
        pytest.skip("Lightning has no loss scale on a CPU")
    scaled = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=256))
    assert runs.update_error("llama", None, True, trainer={"plugins": scaled}) < 0.02


@pytest.mark.stand_in
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "lfm2"])
def test_predictions_are_those_of_generate(runs, family):
    module = CausalLM(runs.folder(family), generation={"max_new_tokens": 6})
    rows = runs.rows[:5]
    batches = runs.trainer("32-true").predict(module, FineTuneData(predict=rows))
    plain = reference.load(runs.folder(family))
    expected = [reference.greedy(plain, tiny.tokenizer(), row["prompt"], 6) for row in rows]
    assert [prediction.token_ids for batch in batches for prediction in batch] == expected


@pytest.mark.parametrize("strategy", [*on_stand_in("auto"), "ddp", "fsdp"])
def test_a_guarded_run_resumes_and_exports(runs, strategy):
    if strategy != "auto" and runs.device == "cpu":
        pytest.skip("the strategy matrix has these on a CPU")

    def fit(folder, *more):
        module = CausalLM(runs.folder("llama"), lora=LORA, optim=SGD, generation={"max_new_tokens": 3})
        callbacks = [EWC(1, reference=runs.rows[:3]), LwF(), Checkpoints(every_steps=1), *more]
        trainer = runs.trainer("bf16-mixed", folder, max_epochs=2, callbacks=callbacks, strategy=strategy)
        trainer.fit(module, runs.data(val=runs.rows[:3]), ckpt_path="last")
        return tiny.exported(folder)

    unbroken = fit("unbroken")
    with pytest.raises(Killed):
        fit("broken", KillAt(2))
    CausalLM(runs.folder("llama"), lora=LORA).model.save_pretrained("start/model")
    assert tiny.update_error(tiny.exported("start"), fit("broken"), unbroken) < 0.02


@pytest.mark.stand_in
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantized_model_follows_its_fp32_run(runs, quantize):
    pytest.importorskip("bitsandbytes")

    start = runs.plain_update("llama", True)[0]

    def fit(precision):
        class FromStart(Callback):
            def on_train_start(self, trainer, module):
                module.engine.load_weights(start, "The start")

        module = CausalLM(runs.folder("llama"), quantize=quantize, lora=LORA, optim=SGD)
        runs.trainer(precision, callbacks=[FromStart()]).fit(module, runs.data())
        return tiny.weights(module)

    assert tiny.update_error(start, fit("bf16-mixed"), fit("32-true")) < 0.1


@pytest.mark.stand_in
def test_images_give_the_cpus_update(runs, tmp_path):
    folder = tiny_vision.save("llava", tmp_path / "llava")

    def fit(device, lr):
        module = MultimodalLM(folder, optim={**SGD, "lr": lr})
        tiny.trainer(accelerator=device, devices=1).fit(module, FineTuneData(tiny_vision.rows(8), batch_size=4))
        return tiny.weights(module)

    assert tiny.update_error(fit("cpu", 0.0), fit(runs.device, 0.1), fit("cpu", 0.1)) < 1e-2
