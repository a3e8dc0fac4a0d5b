"""The CLI on several processes and nodes, as launchers start it."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from lightning import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import tiny
from tests.parallel.test_matrix import assert_same_run
from tests.processes import python, together


@pytest.fixture
def command(llama):
    tiny.write_jsonl("rows.jsonl", tiny.rows(9))
    data = ["--data.train=rows.jsonl", "--data.val=rows.jsonl", "--data.batch_size=2"]
    model = ["--model.pretrained", llama, "--model.optim={name: sgd, lr: 0.1}", "--model.generation.max_new_tokens=2"]
    return ["fit", *model, *data, "--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.max_epochs=2"]


def slurm(node):
    """Return the environment that SLURM gives one of two nodes with one task each."""
    names = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "JOB_NAME": "test", "LOCALID": 0, "PROCID": node, "NODEID": node}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "launcher"), [("ddp", lambda node: {"NODE_RANK": str(node)}), ("fsdp", slurm)])
def test_two_nodes_equal_one_process_and_need_no_shared_folder(cli, command, strategy, launcher):
    assert cli(*command, "--data.batch_size=4", "--trainer.default_root_dir=alone")[0] == 0
    nodes = [{**launcher(node), "LIT_FT_CACHE": "cache", "HOME_OF_NODE": str(node)} for node in range(2)]
    options = [
        "--trainer.num_nodes=2",
        "--trainer.devices=1",
        f"--trainer.strategy={strategy}",
        "--trainer.default_root_dir=run",
    ]
    for node in "01":
        Path(node).mkdir()
        shutil.copy("rows.jsonl", node)
    code = "import os, lit_ft.cli; os.chdir(os.environ['HOME_OF_NODE']); from tests.parallel.cases import *\n"
    for done in together(nodes, "-c", code + "with as_if_large(): lit_ft.cli.main()", *command, *options):
        assert done.returncode == 0, done.stderr
    assert_same_run(Path("0/run"), Path("alone"))
    assert not Path("1/run").exists() and cli("export", "0/run", "again/model")[0] == 0
    assert tiny.largest_difference(tiny.exported("again"), tiny.exported("0/run")) == 0
    assert all(len(list(Path(f"{node}/cache").glob("*/tokens.arrow"))) == 2 for node in range(2))  # train and val


@pytest.mark.slow
def test_torchrun_equals_one_process(cli, command):
    assert cli(*command, "--data.batch_size=4", "--trainer.default_root_dir=alone")[0] == 0
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
        "--local_addr=127.0.0.1",
    ]
    done = python(*torchrun, "-m", "lit_ft", *command, "--trainer.devices=2", "--trainer.strategy=deepspeed_stage_2")
    assert done.returncode == 0, done.stderr
    [run] = Path("runs").iterdir()
    assert_same_run(run, Path("alone"))


class FailOnRankOne(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_rank == 1 and trainer.global_step == 1:
            raise ZeroDivisionError("the cause")


class FreezeRankOne(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_rank == 1 and trainer.global_step == 4:
            time.sleep(20)
            os._exit(9)


@pytest.mark.slow
def test_a_rank_that_stops_answering_ends_the_job_in_time_and_the_job_resumes(cli, command):
    options = [*command, "--trainer.default_root_dir=run", "--ckpt_path=last"]
    several = ["--trainer.num_nodes=2", "--trainer.strategy=fsdp", f"--trainer.callbacks={__name__}.FreezeRankOne"]
    nodes = [{"NODE_RANK": node, "LIT_FT_TIMEOUT": "12"} for node in "01"]
    first, _ = together(nodes, "-m", "lit_ft", *options, *several, timeout=300)
    assert first.returncode and "12000ms" in first.stderr, first.stderr
    assert "after step 3" in cli(*options, "--data.batch_size=4")[2]


class Preempt(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == 1 and "SLURM_RESTART_COUNT" not in os.environ:
            signal.raise_signal(signal.SIGUSR1)


@pytest.mark.slow
def test_slurms_signal_saves_between_steps_and_the_requeued_job_resumes(cli, command, monkeypatch, no_plots):
    assert cli(*command, "--trainer.default_root_dir=alone")[0] == 0
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > asked\n')
    Path("scontrol").chmod(0o755)
    job = {**slurm(0), "SLURM_NTASKS": "1", "SLURM_JOB_ID": "77", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    assert cli(*command, f"--trainer.callbacks={__name__}.Preempt")[0] == 128 + signal.SIGUSR1
    assert Path("asked").read_text() == "requeue 77\n"
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "after step 2" in cli(*command, f"--trainer.callbacks={__name__}.Preempt")[2]
    assert_same_run(Path("runs/slurm-77"), Path("alone"))


class PreemptRankOne(Callback):
    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_rank == 1 and trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
def test_an_error_on_one_node_ends_the_other_with_its_message(command):
    options = [
        "--trainer.num_nodes=2",
        "--trainer.devices=1",
        "--trainer.strategy=fsdp",
        f"--trainer.callbacks={__name__}.FailOnRankOne",
    ]
    first, second = together([{"NODE_RANK": node} for node in "01"], "-m", "lit_ft", *command, *options, timeout=300)
    assert first.returncode and "error: rank 1 failed: ZeroDivisionError: the cause" in first.stderr
    assert second.returncode and "ZeroDivisionError: the cause" in second.stderr


@pytest.mark.slow
def test_sigterm_on_one_rank_saves_and_the_run_resumes_on_one_process(cli, command):
    options = [
        "--trainer.devices=2",
        "--trainer.strategy=deepspeed_stage_3",
        f"--trainer.callbacks={__name__}.PreemptRankOne",
    ]
    done = python("-m", "lit_ft", *command, *options, "--trainer.default_root_dir=run", timeout=300)
    assert done.returncode == 143 and "stopped by SIGTERM after step 2" in done.stderr, done.stderr
    for folder in ("run", "alone"):
        assert cli(*command, "--data.batch_size=4", f"--trainer.default_root_dir={folder}", "--ckpt_path=last")[0] == 0
    assert_same_run(Path("run"), Path("alone"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, "use model.optim"),
        ({"gradient_accumulation_steps": 2}, "use trainer.accumulate_grad_batches"),
        ({"fp16": {"enabled": True}}, "use trainer.precision"),
        ({"gradient_clipping": "auto"}, "'auto'"),
        ({"zero_optimization": {"stage": 0}}, "no ZeRO stage"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "NVMe"),
    ],
)
def test_a_deepspeed_config_that_would_change_the_result_is_refused(llama, config, message):
    pytest.importorskip("deepspeed")
    Path("zero.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, **config}))
    with pytest.raises(UsageError, match=message):
        tiny.trainer(strategy=DeepSpeedStrategy(config="zero.json")).fit(CausalLM(llama), FineTuneData(tiny.rows(2)))


def test_tensor_parallelism_is_refused(llama):
    with pytest.raises(UsageError, match="Tensor parallelism"):
        tiny.trainer(strategy=ModelParallelStrategy()).fit(CausalLM(llama), FineTuneData(tiny.rows(2)))
