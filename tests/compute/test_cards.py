"""What depends on the card, its memory or the host's waiting for it, on the stand-in device."""

import gc
import json
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.plugins import MixedPrecision
from transformers.masking_utils import causal_mask_function

from lit_ft import DPO, ORPO, CausalLM, FineTuneData, SimPO
from lit_ft.cli.plan import PlanCommand
from lit_ft.compute.cuda import attention, trial
from lit_ft.compute.cuda.elementwise import CompiledOnGpu, gate
from lit_ft.compute.fused.elementwise import GATE_BACKWARD
from lit_ft.training.run import run_of
from tests import tiny
from tests.compute.test_kernels import PLAIN, case, dense
from tests.objectives.ranking import pairs
from tests.stand_in import cards
from tests.stand_in.counts import counting

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("no_plots")]


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})


@pytest.fixture
def on_a_t4():
    with cards.using("T4"):
        yield


@pytest.fixture
def options(llama):
    rows = tiny.write_jsonl("train.jsonl", tiny.rows(8))
    model = [f"--model.pretrained={llama}", "--model.generation.max_new_tokens=1"]
    return [*model, f"--data.train={rows}", "--data.batch_size=4", "--drift=false"]


def precision_of(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text(encoding="utf-8"))["trainer"]["precision"]


def test_a_t4_trains_in_fp16_and_follows_the_fp32_run(cli, options, llama, on_a_t4):
    options += ["--model.optim.name=sgd", "--model.optim.lr=0.1"]
    status, _, messages = cli("fit", *options, "--trainer.default_root_dir=default")
    assert status == 0 and precision_of("default") == "16-mixed"
    assert "bf16" not in messages and "is not used" not in messages

    assert cli("fit", *options, "--trainer.default_root_dir=fp32", "--trainer.precision=32-true")[0] == 0
    start = tiny.weights(CausalLM(llama))
    assert tiny.update_error(start, tiny.exported("default"), tiny.exported("fp32")) < 0.02


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_run_on_a_t4_resumes_in_the_precision_that_it_began_in(cli, options, on_a_t4, precision):
    options += ["--trainer.default_root_dir=run", "--ckpt_path=last"]
    assert cli("fit", *options, f"--trainer.precision={precision}")[0] == 0
    before = {name: weight.clone() for name, weight in tiny.exported("run").items()}
    assert cli("fit", *options, "--trainer.max_epochs=2")[0] == 0
    assert 0 < tiny.largest_difference(before, tiny.exported("run")) < 1e-3
    assert precision_of("run") == precision


@pytest.mark.parametrize(
    ("card", "more", "expected"),
    [
        ("T4", [], "16-mixed"),
        ("T4", ["--trainer.accelerator=cpu"], "32-true"),
        ("T4", ["--model.optim.name=lomo"], "32-true"),
        ("T4", ["--trainer.strategy=deepspeed_stage_2"], "32-true"),
        ("T4", ["--trainer.strategy=ddp_spawn"], "32-true"),
        ("T4", ["--model.pretrained=gemma"], "32-true"),
        ("A100", [], "bf16-mixed"),
    ],
    ids=str,
)
def test_the_default_is_fp16_only_where_the_run_can_use_it(options, card, more, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    tiny.save("gemma2", "gemma")
    with cards.using(card):
        assert PlanCommand("plan", [*options, *more]).trainer.precision == expected


@pytest.mark.parametrize(
    ("first", "expected"), [([], "16-mixed"), (["--trainer.precision=32-true"], "32-true")], ids=str
)
def test_a_sequence_on_a_t4_goes_on_in_the_precision_that_it_began_in(cli, llama, on_a_t4, first, expected):
    options = [f"--model.pretrained={llama}", "--model.generation.max_new_tokens=1", "--drift=false"]
    options += [
        f"--tasks=[{tiny.write_task('a', 0, count=8)}]",
        "--data.batch_size=2",
        "--trainer.default_root_dir=run",
    ]
    assert cli("sequence", *options, *first)[0] == 0
    assert cli("sequence", *options)[0] == 0
    assert json.loads(Path("run/sequence.json").read_bytes())["settings"]["trainer.precision"] == expected


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("fit", ["--trainer.precision=16-true"]),
        ("fit", ["--trainer.precision=16-mixed", "--model.optim.name=lomo"]),
        ("plan", ["--trainer.precision=16-mixed", "--trainer.strategy=deepspeed_stage_2"]),
    ],
    ids=str,
)
def test_a_t4_is_not_advised_to_use_bf16(cli, options, on_a_t4, command, more):
    status, _, messages = cli(command, *options, *more)
    assert status == 2 and "32-true" in messages and "bf16" not in messages


def save_overflowing(folder, token=None):
    """Save a Llama that overflows in fp16: everywhere, or else from each place where `token` is."""
    model = tiny.model()
    if token is None:
        model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    else:
        model.model.embed_tokens.weight.data[token] = 1e5
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return f"--model.pretrained={folder}"


def test_a_model_that_overflows_is_refused_if_the_user_chose_fp16(cli, options, on_a_t4):
    options += [save_overflowing("large"), "--data.predict=train.jsonl"]
    status, _, messages = cli("predict", *options, "--trainer.precision=16-mixed")
    assert status == 2 and "overflows in fp16" in messages and "Use trainer.precision 32-true." in messages
    status, _, messages = cli("predict", *options)
    assert status == 0 and "starts again in 32-true" in messages


@pytest.mark.parametrize("token", [None, 5], ids=["everywhere", "at some positions"])
def test_a_model_that_overflows_trains_in_fp32_by_default(cli, options, on_a_t4, token):
    options += [save_overflowing("large", token), "--model.lora.r=2"]
    status, _, messages = cli("fit", *options)
    [folder] = Path("runs").iterdir()
    assert status == 0 and "starts again in 32-true" in messages and precision_of(folder) == "32-true"

    assert cli("fit", *options, "--trainer.default_root_dir=fp32", "--trainer.precision=32-true")[0] == 0
    assert tiny.largest_difference(tiny.exported(folder), tiny.exported("fp32")) == 0


def test_a_sequence_whose_model_overflows_runs_in_fp32_by_default(cli, on_a_t4):
    options = [save_overflowing("large"), "--model.generation.max_new_tokens=1", "--drift=false"]
    assert cli("sequence", *options, f"--tasks=[{tiny.write_task('a', 0, count=4)}]")[0] == 0
    [folder] = Path("runs").iterdir()
    assert json.loads((folder / "sequence.json").read_bytes())["settings"]["trainer.precision"] == "32-true"


def test_no_step_is_lost_to_a_loss_scale_that_is_too_high(llama, on_a_t4):
    def fit(**options):
        module = CausalLM(llama, optim={"name": "sgd", "lr": 0.1}, pass_tokens=20)
        trainer = tiny.trainer(accelerator="cuda", devices=1, accumulate_grad_batches=2, **options)
        trainer.fit(module, FineTuneData(tiny.rows(8), batch_size=2))
        return tiny.weights(module), run_of(trainer).history.fit_records[-1]["train/loss"]

    scaler = torch.amp.GradScaler("cuda", init_scale=2**24)
    weights, loss = fit(plugins=MixedPrecision("16-mixed", "cuda", scaler))
    expected_weights, expected_loss = fit(precision="32-true")
    assert scaler.get_scale() < 2**22
    assert tiny.update_error(tiny.weights(CausalLM(llama)), weights, expected_weights) < 0.02
    assert loss == pytest.approx(expected_loss, rel=0.01)


def test_a_gradient_that_is_nan_at_any_scale_skips_its_step_and_only_halves_the_scale(llama, on_a_t4):
    class Broken(CausalLM):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * (torch.nan if index else 1)

    scaler = torch.amp.GradScaler("cuda", init_scale=64)
    trainer = tiny.trainer(accelerator="cuda", devices=1, plugins=MixedPrecision("16-mixed", "cuda", scaler))
    trainer.fit(Broken(llama), FineTuneData(tiny.rows(4), batch_size=2))
    assert [row["train/skipped"] for row in run_of(trainer).history.records[1:]] == [0, 1]
    assert scaler.get_scale() == 32


def test_a_t4_attends_with_torchs_fused_kernel_and_tries_no_other(on_a_t4):
    tree, inputs = case(20)
    with counting() as counts:
        mask = attention.mask_for(tree, causal_mask_function, torch.device("cuda"))
        output = mask.attend(*(tensor.to("cuda", torch.float16) for tensor in inputs), PLAIN)
    assert not trial._outcomes
    assert any("scaled_dot_product" in site.name for site in counts.launches)
    assert torch.allclose(output.float().cpu(), dense(tree, causal_mask_function, *inputs, PLAIN), atol=1e-2)


def test_an_elementwise_kernels_trial_takes_hardly_more_memory_than_its_use():
    arguments = [torch.randn(2048, width, device="cuda") for width in (512, 1024)]

    def peak():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        GATE_BACKWARD(*arguments)
        return torch.cuda.max_memory_allocated() - before

    with_trial = peak()
    assert list(trial._outcomes.values()) == [True]
    assert with_trial < 1.02 * peak()


def test_an_elementwise_kernel_that_is_wrong_for_later_tokens_is_not_used():
    def wrong_gate(gate_up):
        return (gate(gate_up)[0] * (torch.arange(len(gate_up), device="cuda") < 1500)[:, None],)

    inputs = torch.randn(2048, 512, device="cuda")
    assert CompiledOnGpu(wrong_gate, gate)(inputs)[0].equal(gate(inputs)[0])


@pytest.mark.parametrize(("objective", "lora"), [(DPO, {}), (ORPO, None), (SimPO, {})], ids=["DPO", "ORPO", "SimPO"])
def test_a_pass_of_a_preference_loss_never_waits_for_the_device(llama, objective, lora):
    class Strict(CausalLM):
        def on_train_batch_start(self, batch, index):
            torch.cuda.set_sync_debug_mode("error" if index else "default")  # the first has the kernels' trials

        def on_after_backward(self):
            torch.cuda.set_sync_debug_mode("default")

    trainer = tiny.trainer(accelerator="cuda", devices=1, precision="bf16-mixed")
    try:
        trainer.fit(Strict(llama, lora=lora, objective=objective()), FineTuneData(pairs(4), batch_size=2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 2
