"""A full fine-tune of SmolLM2-135M on two ranks under each strategy, through the CLI.

It gives each rank's peak memory, then predicts under the same strategy, exports the checkpoint, and compares the
export's logits in plain transformers with those of the run's own `model/` and of the DDP run.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from common import MODEL, in_own_process, machine, peak_gib, print_table, report, rows
from lightning import Callback

from lit_ft.cli import main as cli
from lit_ft.parallel.host_memory import tuned_malloc

STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]


class Peak(Callback):
    """Up to the last step, loading included; and again at the end, after the checkpoint and the export."""

    def on_train_batch_end(self, *arguments):
        self.training = peak_gib()

    def teardown(self, trainer, module, stage):
        report(rank=trainer.global_rank, training_gib=getattr(self, "training", 0))


def logits(folder):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)(torch.arange(100, 132)[None]).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES[1:], help="They are compared with ddp.")
    lines, first = [], {}
    for strategy in ["ddp", *parser.parse_args().strategies]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for stage, count in (("train", 12), ("test", 3)):
                found = rows(f"continual/banking77/{stage}.jsonl", count)
                (folder / f"{stage}.json").write_text(json.dumps(found), encoding="utf-8")
            shared = [
                *("--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.strategy={strategy}"),
                *(f"--trainer.default_root_dir={folder}/run", "--data.batch_size=2"),
                *("--model.generation.max_new_tokens=3", "--trainer.callbacks=strategies.Peak"),
            ]
            train = [f"--model.pretrained={MODEL}", f"--data.train={folder}/train.json", "--model.optim.args.eps=1e-5"]
            train += ["--drift=false"]
            ranks = sorted(in_own_process(__file__, "fit", *shared, *train), key=lambda rank: rank["rank"])
            in_own_process(
                __file__,
                "predict",
                *shared,
                f"--model.pretrained={folder}/run/model",
                f"--data.predict={folder}/test.json",
            )
            cli(["export", f"{folder}/run", f"{folder}/export"])
            found = {
                "peak": max(rank["training_gib"] for rank in ranks),
                "logits": logits(folder / "export"),
                "answers": (folder / "run/predictions/test.jsonl").read_text(encoding="utf-8"),
            }
            first = first or found
            differences = [
                (found["logits"] - other).abs().max() for other in (logits(folder / "run/model"), first["logits"])
            ]
            lines.append(
                [
                    strategy,
                    ", ".join(f"{rank['training_gib']:.2f}" for rank in ranks),
                    f"{found['peak'] / first['peak']:.2f}",
                    ", ".join(f"{rank['peak_gib']:.2f}" for rank in ranks),
                    *(f"{difference:.1g}" for difference in differences),
                    "same" if found["answers"] == first["answers"] else "differ",
                ]
            )
            print(lines[-1], file=sys.stderr, flush=True)
    print(f"{machine()}\n")
    print_table(
        [
            "strategy",
            "peak GiB of each rank",
            "against ddp",
            "with saving and export",
            "logits: export against model/",
            "against ddp",
            "predictions",
        ],
        lines,
    )


if __name__ == "__main__":
    if sys.argv[1:2] in (["fit"], ["predict"]):
        with tuned_malloc(sharded=True):  # the sharding strategies do this by themselves; DDP gets it too, to be fair
            os.environ["MALLOC_TOP_PAD_"] = "131072"  # glibc's default, which keeps the run from changing the setting
            cli()
    else:
        main()
