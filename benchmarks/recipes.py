"""Each config in `configs/recipe/` on SmolLM2-135M: peak memory, optimizer state, speed and validation loss.

Twelve steps of eight banking77 rows. That shows that a recipe learns, and is too short to rank them.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from common import MODEL, ROOT, in_own_process, machine, peak_gib, print_table, report, rows
from lightning import Callback

from lit_ft.cli import main as cli
from lit_ft.training.run import run_of

RECIPES = ROOT / "configs" / "recipe"


def predicted_bytes(module):
    """What the method's own arithmetic says that its state takes."""
    name, total = module.optim.name, 0
    for key, parameter in module.engine.trainable().items():
        size, is_table = parameter.numel(), "embed" in key
        is_matrix = parameter.ndim == 2 and not is_table
        if name == "adamw_8bit" and is_matrix:
            total += 2 * size + 2 * 4 * size // 256  # a byte for each moment, and a scale for each block
        elif name == "galore" and is_matrix:
            total += 4 * module.optim.args["rank"] * (2 * max(parameter.shape) + min(parameter.shape))
        elif name == "muon" and is_matrix:
            total += 4 * size
        elif name == "adafactor":
            total += 4 * sum(parameter.shape)
        elif name != "lomo":
            total += 8 * size
    return total


class Measure(Callback):
    def on_train_batch_end(self, *arguments):
        self.peak = peak_gib()

    def on_train_end(self, trainer, module):
        states = trainer.optimizers[0].state.values()
        tensors = {id(value): value for state in states for value in state.values() if torch.is_tensor(value)}
        history = run_of(trainer).history.rows
        report(
            peak_gib=self.peak,
            state=sum(tensor.nbytes for tensor in tensors.values()),
            predicted=predicted_bytes(module),
            speed=statistics.median(row["train/tokens_per_second"] for row in history[1:]),
            losses=[history[0]["val/loss"], history[-1]["val/loss"]],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=sorted(path.stem for path in RECIPES.glob("*.yaml")))
    lines = []
    for recipe in parser.parse_args().recipes:
        with tempfile.TemporaryDirectory() as folder:
            options = ["-c", RECIPES / f"{recipe}.yaml", f"--model.pretrained={MODEL}", "--trainer.accelerator=cpu"]
            for stage, count in (("train", 96), ("val", 24)):
                path = Path(folder, f"{stage}.json")
                path.write_text(json.dumps(rows(f"continual/banking77/{stage}.jsonl", count)), encoding="utf-8")
                options.append(f"--data.{stage}={path}")
            options += ["--trainer.callbacks=recipes.Measure", "--trainer.enable_checkpointing=false"]
            options += ["--model.generation.max_new_tokens=1", f"--trainer.default_root_dir={folder}/run"]
            [found] = in_own_process(__file__, "fit", *options)
        sizes = [f"{found[key] / 2**20:,.1f}" for key in ("state", "predicted")]
        losses = "{:.2f} → {:.2f}".format(*found["losses"])
        lines.append([f"`{recipe}`", f"{found['peak_gib']:.2f}", *sizes, f"{found['speed']:.0f}", losses])
    print(f"{machine()}\n")
    print_table(["recipe", "peak GiB", "state MiB", "predicted MiB", "tokens/s", "validation loss"], lines)


if __name__ == "__main__":
    cli() if sys.argv[1:2] == ["fit"] else main()
