"""Fine-tune every weight of SmolLM2-135M on two ranks under each strategy, through the CLI.

It gives each rank's peak memory, then predicts under the same strategy, exports the checkpoint, and compares the
export's logits in plain transformers with those of the run's own `model/` and of the DDP run.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from common import MODEL, machine, peak_gib, print_table, report, rows, run_in_child_process
from lightning import Callback

from lit_ft.cli import main as cli
from lit_ft.parallel.host_memory import tuned_malloc

STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]
HEADER = [
    "strategy",
    "peak GiB of each rank",
    "against ddp",
    "with saving and export",
    "logits: export against model/",
    "against ddp",
    "predictions",
]


class Peak(Callback):
    """Reports a rank's peak memory up to the last step, loading included, and again after saving and export."""

    def on_train_batch_end(self, *arguments):
        self.training = peak_gib()

    def teardown(self, trainer, module, stage):
        report(rank=trainer.global_rank, training_gib=getattr(self, "training", 0))


def plain_logits(folder):
    """Return the logits that the model in `folder` gives for a fixed sequence, in plain transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
        return model(torch.arange(100, 132)[None]).logits


def run_strategy(strategy, folder):
    """Fit, predict and export under a strategy, and return the ranks' memory, the logits and the predictions."""
    for stage, count in (("train", 12), ("test", 3)):
        stage_rows = rows(f"continual/banking77/{stage}.jsonl", count)
        (folder / f"{stage}.json").write_text(json.dumps(stage_rows), encoding="utf-8")

    shared = [
        "--trainer.accelerator=cpu",
        "--trainer.devices=2",
        f"--trainer.strategy={strategy}",
        f"--trainer.default_root_dir={folder}/run",
        "--data.batch_size=2",
        "--model.generation.max_new_tokens=3",
        "--trainer.callbacks=strategies.Peak",
    ]
    fit = [f"--model.pretrained={MODEL}", f"--data.train={folder}/train.json", "--model.optim.args.eps=1e-5"]
    ranks = run_in_child_process(__file__, "fit", *shared, *fit, "--drift=false")
    predict = [f"--model.pretrained={folder}/run/model", f"--data.predict={folder}/test.json"]
    run_in_child_process(__file__, "predict", *shared, *predict)
    cli(["export", f"{folder}/run", f"{folder}/export"])

    return {
        "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
        "training_gib": max(rank["training_gib"] for rank in ranks),
        "export_logits": plain_logits(folder / "export"),
        "run_logits": plain_logits(folder / "run/model"),
        "predictions": (folder / "run/predictions/test.jsonl").read_text(encoding="utf-8"),
    }


def table_line(strategy, result, ddp_result):
    """Return the cells under `HEADER` for one strategy."""
    gap_to_run = (result["export_logits"] - result["run_logits"]).abs().max()
    gap_to_ddp = (result["export_logits"] - ddp_result["export_logits"]).abs().max()
    return [
        strategy,
        ", ".join(f"{rank['training_gib']:.2f}" for rank in result["ranks"]),
        f"{result['training_gib'] / ddp_result['training_gib']:.2f}",
        ", ".join(f"{rank['peak_gib']:.2f}" for rank in result["ranks"]),
        f"{gap_to_run:.1g}",
        f"{gap_to_ddp:.1g}",
        "same" if result["predictions"] == ddp_result["predictions"] else "differ",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES[1:], help="They are compared with ddp.")
    args = parser.parse_args()

    lines = []
    ddp_result = None
    for strategy in ["ddp", *args.strategies]:
        with tempfile.TemporaryDirectory() as folder:
            result = run_strategy(strategy, Path(folder))
        if ddp_result is None:
            ddp_result = result
        lines.append(table_line(strategy, result, ddp_result))
        print(lines[-1], file=sys.stderr, flush=True)

    print(f"{machine()}\n")
    print_table(HEADER, lines)


if __name__ == "__main__":
    if sys.argv[1:2] in (["fit"], ["predict"]):  # a child process of `run_strategy`
        with tuned_malloc(sharded=True):  # the sharding strategies do this by themselves; DDP gets it too, to be fair
            os.environ["MALLOC_TOP_PAD_"] = "131072"  # glibc's default, which keeps the run from changing the setting
            cli()
    else:
        main()
