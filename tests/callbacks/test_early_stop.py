import json
import math
from pathlib import Path

import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file

from lit_ft import CausalLM, Checkpoints, EarlyStopWithRestart, FineTuneData, UsageError
from lit_ft.checkpoints import checkpointer
from lit_ft.training.run import run_of
from tests import reference, tiny
from tests.training.helpers import ROWS, KillAt, Killed, fit, history, saved_steps

pytestmark = pytest.mark.usefixtures("no_plots")
EVERY_STEP = {"val_check_interval": 2, "model": {"optim": {"lr": 1e-2, "schedule": "constant"}}}


class Scripted(Callback):
    """Gives `val/val/scripted` the values of a script for each attempt, and notes the weights at each step."""

    def __init__(self, *attempts):
        self.attempts = attempts
        self.weights = {}

    def setup(self, trainer, module, stage):
        real_results = module.evaluation.results
        run = run_of(trainer)

        def results(*arguments):
            script = self.attempts[min(len(run.restarts), len(self.attempts) - 1)]
            step = trainer.global_step
            self.weights[len(run.restarts), step] = tiny.weights(module)
            return {
                **real_results(*arguments),
                f"val/{trainer.datamodule.sets['val'][0].name}/scripted": script[min(step, len(script) - 1)],
            }

        module.evaluation.results = results

    def on_train_batch_start(self, trainer, module, *arguments):
        self.weights.setdefault((len(run_of(trainer).restarts), trainer.global_step), tiny.weights(module))


def run(llama, script, *callbacks, folder="run", trainer=None, **options):
    stopper = EarlyStopWithRestart(**{"monitor": "val/val/scripted", "patience": 2, **options})
    return fit(llama, folder, [script, stopper, *callbacks], **EVERY_STEP, **(trainer or {}))


def restarts(folder="run"):
    return [(r["at_step"], r["to_step"]) for r in json.loads(Path(folder, "run.json").read_text())["restarts"]]


@pytest.mark.slow
def test_a_restart_goes_back_with_a_lower_learning_rate_and_a_new_order(llama, capsys):
    script = Scripted([5, 4, 3, 3.01, 9, 3, 9, 9], [1])
    module = run(llama, script, lr_factor=0.1)
    assert restarts() == [(7, 5)] and module.trainer.global_step == 12
    assert tiny.largest_difference(script.weights[1, 5], script.weights[0, 5]) == 0
    rows = history("run")
    assert [row["step"] for row in rows] == [*range(8), *range(6, 13)]
    assert [row["lr/decay"] for row in rows[1:]] == pytest.approx([1e-2] * 7 + [1e-3] * 7)
    assert [row["epoch"] for row in rows[8:]] == [1, 1, 1, 2, 2, 2, 2]
    assert rows[8]["train/loss"] != rows[6]["train/loss"]  # the same weights on other examples
    assert "Restart 1 of 3, at step 7: val/val/scripted was worse than its best, 3, in 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "values", "expected"),
    [
        ("min", [3, 2, math.nan, math.inf], [(3, 1)]),
        ("min", [3, 2, -math.inf, math.nan], [(3, 1)]),
        ("min", [-1, -2, -1.995, -1.995, -1.9, -1.9], [(5, 3)]),
        ("max", [1, 2, 1.995, 1.995, 1.9, 1.9], [(5, 3)]),
        ("max", [-3, -2, -2.005, -2.005, -2.1, -2.1], [(5, 3)]),
        ("max", [1, 2, 3, 4], []),
    ],
)
@pytest.mark.slow
def test_strikes_mind_the_direction_the_sign_and_nan(llama, mode, values, expected):
    run(llama, Scripted(values, [-9 if mode == "min" else 9]), mode=mode, trainer={"max_epochs": 2})
    assert restarts() == expected


def test_with_no_good_validation_it_goes_back_to_the_starting_weights(llama):
    script = Scripted([math.nan], [1])
    run(llama, script, trainer={"num_sanity_val_steps": 0, "max_epochs": 1})
    assert restarts() == [(2, 0)]
    assert tiny.largest_difference(script.weights[1, 0], script.weights[0, 0]) == 0


@pytest.mark.slow
def test_rotation_keeps_the_checkpoint_that_a_restart_needs(llama):
    run(llama, Scripted([5, 3, 3.01, 9], [1]), Checkpoints(keep=1), patience=6)
    assert restarts() == [(8, 2)]


@pytest.mark.slow
def test_without_the_needed_checkpoint_it_takes_an_earlier_one_and_never_a_later(llama):
    class Damage(Callback):
        def on_train_batch_start(self, trainer, *arguments):
            if trainer.global_step == 4 and not run_of(trainer).restarts:
                Path("run/checkpoints/step-00000003.ckpt").write_bytes(b"")

    run(llama, Scripted([5, 3, 3.01, 3.01, 9], [1]), Damage(), Checkpoints(keep=1))
    assert restarts() == [(5, 1)]


@pytest.mark.parametrize("max_restarts", [0, 2])
@pytest.mark.slow
def test_when_restarts_are_used_up_it_stops_and_exports_the_best_weights(llama, max_restarts):
    script = Scripted([5, 4, 3, 3.01, 9])
    for ckpt_path in (None, "last"):  # and a requeued job doesn't train on
        module = run(llama, script, max_restarts=max_restarts, trainer={"ckpt_path": ckpt_path})
        assert restarts() == [(5, 3)] * max_restarts and module.trainer.global_step == 5
        exported = {
            name.removeprefix("base_model.model.").replace(".weight", ".default.weight"): value
            for name, value in load_file("run/model/adapter_model.safetensors").items()
        }
        assert tiny.largest_difference(exported, script.weights[0, 2]) == 0
        assert "stopped early at step 5" in Path("run/run.json").read_text()


@pytest.mark.parametrize("moment", ["before going back", "before the later checkpoints are deleted", "afterwards"])
@pytest.mark.slow
def test_a_kill_around_a_restart_changes_nothing(llama, moment, monkeypatch):
    values = [5, 4, 3, 9], [1]
    unbroken = run(llama, Scripted(*values), folder="unbroken")
    remove = checkpointer.remove

    def kill(*arguments):
        raise Killed

    def kill_when_back(path):
        if path == max(path.parent.glob("step-*")):
            raise Killed
        remove(path)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        if moment == "before going back":
            patch.setattr("lit_ft.callbacks.early_stop.move_to", kill)
        elif moment != "afterwards":
            patch.setattr(checkpointer, "remove", kill_when_back)
        run(llama, Scripted(*values), KillAt(6))
    resumed = run(llama, Scripted(*values), trainer={"ckpt_path": "last"})
    assert tiny.largest_difference(tiny.weights(resumed), tiny.weights(unbroken)) == 0
    assert history("run") == history("unbroken") and restarts() == [(4, 2)]


@pytest.mark.slow
def test_a_real_divergence_is_rolled_back(llama):
    model = {"lora": None, "optim": {"name": "sgd", "lr": 300.0, "schedule": "constant"}}
    fit(llama, "plain", model=model)
    fit(llama, "run", [EarlyStopWithRestart(patience=1, lr_factor=0.03)], model=model)
    assert history("run")[-1]["val/loss"] < history("run")[0]["val/loss"] < history("plain")[-1]["val/loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"data": {"val": None}}, "needs validation"), ({"enable_checkpointing": False}, "enable_checkpointing")],
)
def test_a_restart_that_could_not_work_is_refused(llama, options, message):
    with pytest.raises(UsageError, match=message):
        fit(llama, "run", [EarlyStopWithRestart()], **options)


@pytest.mark.parametrize("monitor", ["val/dev/loss", "val/val/exact_match"])
def test_an_unknown_monitor_is_refused_before_training(llama, monitor):
    with pytest.raises(UsageError, match="monitor"):
        fit(llama, "run", [EarlyStopWithRestart(monitor), KillAt(0)])


class Poison(Callback):
    """Makes the gradient of some steps NaN, on one rank and in the first attempt only."""

    def __init__(self, steps, rank=0):
        self.steps = steps
        self.rank = rank

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step in self.steps and trainer.global_rank == self.rank and not run_of(trainer).restarts:
            loss.register_hook(lambda grad: grad * math.nan)


def test_a_step_that_is_not_finite_is_skipped_and_counted(llama, capsys):
    module = CausalLM(
        llama, optim={"lr": 1e-3, "weight_decay": 0.0, "schedule": "constant"}, generation={"max_new_tokens": 1}
    )
    tiny.trainer("run", callbacks=[Poison({1})], gradient_clip_val=1.0).fit(
        module, FineTuneData(ROWS, batch_size=4, shuffle=False)
    )
    plain = reference.load(llama)
    reference.train(
        plain,
        tiny.tokenizer(),
        ROWS[:4] + ROWS[8:],
        4,
        [torch.optim.AdamW(plain.parameters(), weight_decay=0)],
        clip=1.0,
    )
    assert tiny.largest_difference(tiny.weights(module), reference.trained(plain)) < 1e-5
    assert [row["train/skipped"] for row in history("run")[1:]] == [0, 1, 0, 0]
    assert "1 step skipped" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_of_such_steps_ends_in_an_error_or_a_restart(llama):
    with pytest.raises(UsageError, match="not finite in 10 steps in a row, up to step 11"):
        fit(llama, "failed", [Poison(range(1, 99))])
    module = fit(llama, "run", [Poison(range(1, 99)), EarlyStopWithRestart()])
    assert restarts() == [(11, 8)]
    assert all(weights.isfinite().all() for weights in tiny.weights(module).values())


@pytest.mark.slow
def test_added_on_a_resume_it_can_go_back_to_the_starting_weights(llama):
    with pytest.raises(UsageError, match="not finite"):
        fit(llama, "run", [Poison(range(5, 99))], max_epochs=4)
    assert 0 not in saved_steps("run")
    fit(
        llama,
        "run",
        [Poison(range(5, 99)), EarlyStopWithRestart(), script := Scripted([math.nan])],
        max_epochs=4,
        ckpt_path="last",
    )
    assert restarts() == [(15, 0)]
    assert not any(weights.any() for name, weights in script.weights[1, 0].items() if "lora_B" in name)


@pytest.mark.slow
def test_a_run_that_is_continued_in_another_folder_can_go_back_before_its_start(llama):
    with pytest.raises(Killed):
        run(llama, Scripted([5, 4, 3, 9]), KillAt(3), folder="old")
    run(llama, Scripted([5, 4, 3, 9], [1]), trainer={"ckpt_path": "old/checkpoints/step-00000003.ckpt"})
    assert restarts() == [(4, 2)] and restarts("old") == []


def test_exporting_a_stopped_run_gives_its_best_weights(llama, cli):
    run(llama, Scripted([5, 4, 3, 9]), max_restarts=0)
    assert "Exported run/checkpoints/step-00000002.ckpt" in cli("export", "run", "out")[2]
    assert "max_restarts: 0" in Path("run/config.yaml").read_text()
