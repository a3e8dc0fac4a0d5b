import multiprocessing
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from lit_ft import CausalLM, Checkpoints, FineTuneData, UsageError
from tests import tiny
from tests.training.helpers import ROWS, KillAt, Killed, fit, history, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")


def interrupt(llama, step, folder="run", **options):
    with pytest.raises(Killed):
        fit(llama, folder, [KillAt(step), Checkpoints(every_steps=1)], ckpt_path="last", **options)


@pytest.mark.parametrize(
    "options", [{}, {"max_epochs": None, "max_steps": 10, "val_check_interval": 3}], ids=["epochs", "steps"]
)
@pytest.mark.slow
def test_a_run_that_is_stopped_at_every_step_ends_bit_equal(llama, options):
    unbroken = fit(llama, "unbroken", **options)
    for step in range(unbroken.trainer.global_step):
        interrupt(llama, step, **options)
    for _ in range(2):  # a finished run that is requeued stays as it is
        resumed = fit(llama, "run", ckpt_path="last", **options)
        assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) == 0
        assert history("run") == history("unbroken")


def test_another_split_of_the_same_global_batch_resumes_the_same_run(llama):
    model = {"lora": {"r": 2}}
    interrupt(llama, 5, model=model)
    resumed = fit(llama, "run", model=model, ckpt_path="last", data={"batch_size": 4}, accumulate_grad_batches=1)
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(fit(llama, "unbroken", model=model))) < 1e-5


def test_the_data_may_move_and_a_share_of_an_epoch_validates_at_the_same_steps_for_any_split(llama):
    options = {"model": {"lora": {"r": 2}}, "val_check_interval": 0.7}
    interrupt(llama, 5, data={"train": tiny.write_jsonl("here.jsonl", ROWS)}, **options)
    moved = {"train": Path("here.jsonl").rename("there.jsonl"), "batch_size": 4}
    fit(llama, "run", ckpt_path="last", data=moved, accumulate_grad_batches=1, **options)
    assert [row["step"] for row in history("run") if "val/loss" in row] == [0, 2, 4, 6, 8, 10, 12]


@pytest.mark.slow
def test_callbacks_get_their_state_back(llama):
    class Counter(Callback):
        batches = 0

        def on_train_batch_end(self, *arguments):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    with pytest.raises(Killed):
        fit(llama, "run", [Counter(), KillAt(6)])
    fit(llama, "run", [counter := Counter()], ckpt_path="last")
    assert counter.batches == 24


@pytest.mark.slow
def test_a_checkpoint_of_lightnings_own_callback_resumes_too(llama):
    unbroken = fit(llama, "a", [ModelCheckpoint("mine", "{step}", every_n_train_steps=5, save_top_k=-1)])
    resumed = fit(llama, "b", ckpt_path="mine/step=5.ckpt")
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) == 0
    assert history("a") == history("b")


def test_a_plain_trainer_resumes_with_last(llama):
    for epochs in (1, 2):
        trainer = Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir="run")
        trainer.fit(CausalLM(llama, generation={"max_new_tokens": 1}), FineTuneData(ROWS), ckpt_path="last")
    assert [row["step"] for row in history("run")] == [0, 1, 2, 3, 4]
    assert trainer.ckpt_path.name == "step-00000002.ckpt"


@pytest.mark.slow
def test_flags_win_over_the_checkpoint(cli, llama):
    train = tiny.write_jsonl("train.jsonl", ROWS)
    cli(
        "fit",
        "--model.pretrained",
        llama,
        "--data.train",
        train,
        "--model.optim={lr: 0.01, schedule: constant}",
        "--model.generation.max_new_tokens=1",
        "--trainer.default_root_dir=run",
    )
    status, _, messages = cli(
        "fit", "--ckpt_path=last", "--trainer.default_root_dir=run", "--trainer.max_epochs=2", "--model.optim.lr=0.002"
    )
    assert status == 0, messages
    assert [row["lr/decay"] for row in history("run")[1:]] == [0.01, 0.01, 0.002, 0.002]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {"train": [*ROWS[:-1], {"text": "new"}]}}, "training data's tokens has changed"),
        ({"data": {"eval_size": 1}}, "validation data's tokens has changed"),
        ({"data": {"seed": 5}}, r"data.seed has changed \(0 then, 5 now\)"),
        ({"data": {"batch_size": 3}}, r"global batch size .* \(4 then, 6 now\)"),
        ({"model": {"lora": {"r": 2, "alpha": 1}}}, "model.lora has changed"),
        ({"model": {"lora": {"r": 2, "target_modules": ["q_proj"]}}}, "which is not trained here"),
        ({"model": {"optim": {"name": "sgd"}}}, "model.optim.name has changed"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:20],
)
def test_changed_data_or_another_model_is_refused(llama, change, message):
    interrupt(llama, 1)
    before = Path("run/metrics.csv").read_text(), Path("run/config.yaml").read_text()
    with pytest.raises(UsageError, match=message):
        fit(llama, "run", ckpt_path="last", **change)
    assert (Path("run/metrics.csv").read_text(), Path("run/config.yaml").read_text()) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-99], lambda data: b"", lambda data: data[:1000] + b"??" + data[1002:]]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_passed_over(llama, damage, capsys):
    interrupt(llama, 6)
    path = Path("run/checkpoints/step-00000006.ckpt")
    path.write_bytes(damage(path.read_bytes()))
    resumed = fit(llama, "run", ckpt_path="last")
    messages = capsys.readouterr().err
    assert f"{path} is damaged" in messages and "after step 5" in messages
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(fit(llama, "unbroken"))) == 0


@pytest.mark.slow
def test_checkpoints_are_versioned_plain_and_hold_no_frozen_weights(llama):
    fit(llama, "run")
    path = "run/checkpoints/step-00000012.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["lit_ft"]["version"] == 1
    assert checkpoint["state_dict"] and all(".lora_" in name for name in checkpoint["state_dict"])
    torch.save({**checkpoint, "lit_ft": {"version": 3}}, path)
    with pytest.raises(UsageError, match="format version 3"):
        fit(llama, "run", ckpt_path="last")
    torch.save({"object": Killed()}, path)
    with pytest.raises(UsageError, match="Python objects"):
        fit(llama, "run", ckpt_path="last")


@pytest.mark.slow
def test_the_best_and_the_last_few_are_kept(llama):
    other = tiny.rows(3, seed=9, longest=1)
    fit(
        llama,
        "run",
        [Checkpoints(every_minutes=0, keep=3)],
        {"lora": None, "optim": {"lr": 0.02}},
        {"val": other},
        max_epochs=8,
    )
    best = min((row for row in history("run") if "val/loss" in row), key=lambda row: row["val/loss"])["step"]
    assert best < 30 and saved_steps("run") == [best, 30, 31, 32]


@pytest.mark.slow
def test_sigterm_to_the_run_and_its_workers_saves_and_exits(llama):
    class Preempt(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if (trainer.global_step, index % 2) == (5, 0):
                for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
                    subprocess.run([sys.executable, "-c", f"import os; os.kill({process.pid}, 15)"], check=True)

    with pytest.raises(SystemExit, match="143"):
        fit(llama, "run", [Preempt()], data={"num_workers": 1})
    assert saved_steps("run")[-1] == 6
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    fit(llama, "run", ckpt_path="last")
    fit(llama, "unbroken")
    assert (
        tiny.largest_difference(*(load_file(f"{run}/model/adapter_model.safetensors") for run in ("run", "unbroken")))
        == 0
    )


@pytest.mark.slow
def test_a_full_disk_during_a_save_costs_only_that_checkpoint(llama, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FullDisk(Callback):
        """The kernel refuses to let any file grow past 8 KiB, so the save really fails half-way."""

        def on_train_batch_start(self, trainer, *arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]) if trainer.global_step == 7 else limits)

    try:
        with pytest.raises(Killed):
            fit(llama, "run", [FullDisk(), KillAt(9), checkpoints := Checkpoints()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not write run/checkpoints/step-00000008.ckpt" in capsys.readouterr().err
    assert saved_steps("run") == [0, 4] and checkpoints.best_step == 4
    assert (
        tiny.largest_difference(tiny.weights(fit(llama, "run", ckpt_path="last")), tiny.weights(fit(llama, "unbroken")))
        == 0
    )


def test_fit_never_overwrites_a_run(llama):
    fit(llama, "run", max_epochs=1)
    with pytest.raises(UsageError, match="already holds a run"):
        fit(llama, "run")
    Path("run/checkpoints/step-00000004.ckpt").write_bytes(b"")
    Path("run/checkpoints/step-00000000.ckpt").unlink()
    with pytest.raises(UsageError, match="no whole checkpoint"):
        fit(llama, "run", ckpt_path="last")


def test_a_baseline_may_be_taken_before_the_fit(llama):
    trainer = tiny.trainer("run")
    module = CausalLM(llama, generation={"max_new_tokens": 1})
    data = FineTuneData(ROWS, test=ROWS)
    trainer.test(module, data, verbose=False)
    trainer.fit(module, data)
    assert ["test/loss" in row for row in history("run")] == [True, True, False, False, True]


@pytest.mark.slow
def test_a_checkpoint_from_before_a_correction_of_its_tokens_resumes_with_a_warning(llama, capsys):
    def rows(flag):
        turns = [("user", "the"), ("assistant", "cat"), ("user", "a"), ("assistant", "dog")]
        return [{"messages": [{"role": r, "content": c, "loss": c == "dog" or flag, "id": 1} for r, c in turns]}] * 8

    with pytest.raises(Killed):
        fit(llama, "run", [KillAt(3)], data={"train": rows(True)})  # as if the flag were not honoured
    with pytest.raises(UsageError, match="training data's tokens has changed"):
        fit(llama, "run", data={"train": rows(False)}, ckpt_path="last")
    stored = torch.load(path := "run/checkpoints/step-00000002.ckpt")
    del stored["lit_ft"]["encoding"]
    torch.save(stored, path)
    assert fit(llama, "run", data={"train": rows(False)}, ckpt_path="last").trainer.global_step == 6
    assert "was trained on other tokens" in capsys.readouterr().err
