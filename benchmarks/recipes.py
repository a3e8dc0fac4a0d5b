"""Measure peak memory, optimizer state, speed and validation loss for each config in `configs/recipe/`.

SmolLM2-135M takes twelve steps of eight banking77 rows. That shows that a recipe learns, and is too short to rank them.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from common import MODEL, ROOT, machine, peak_gib, print_table, report, rows, run_in_child_process
from lightning import Callback

from lit_ft.cli import main as cli
from lit_ft.training.run import run_of

RECIPES = ROOT / "configs" / "recipe"


def predicted_bytes(module):
    """Return the bytes that the optimizer's state should take, by the arithmetic of its method."""
    optimizer = module.optim.name
    total = 0
    for name, parameter in module.engine.trainable().items():
        size = parameter.numel()
        is_linear_weight = parameter.ndim == 2 and "embed" not in name
        if optimizer == "adamw_8bit" and is_linear_weight:
            total += 2 * size + 2 * 4 * size // 256  # a byte for each moment, and a scale for each block
        elif optimizer == "galore" and is_linear_weight:  # two low-rank moments, and the projection
            total += 4 * module.optim.args["rank"] * (2 * max(parameter.shape) + min(parameter.shape))
        elif optimizer == "muon" and is_linear_weight:
            total += 4 * size  # the momentum
        elif optimizer == "adafactor":
            total += 4 * sum(parameter.shape)  # the factored second moment
        elif optimizer != "lomo":  # which has no state
            total += 8 * size  # AdamW's two moments
    return total


class Measure(Callback):
    """Reports a fit's peak memory up to its last step, the size of its optimizer state, its speed and its losses."""

    def on_train_batch_end(self, *arguments):
        self.peak = peak_gib()

    def on_train_end(self, trainer, module):
        states = trainer.optimizers[0].state.values()
        tensors = {id(value): value for state in states for value in state.values() if torch.is_tensor(value)}
        history = run_of(trainer).history.records
        report(
            peak_gib=self.peak,
            state=sum(tensor.nbytes for tensor in tensors.values()),
            predicted=predicted_bytes(module),
            speed=statistics.median(record["train/tokens_per_second"] for record in history[1:]),
            losses=[history[0]["val/loss"], history[-1]["val/loss"]],
        )


def run_recipe(recipe):
    """Train with the named recipe in a child process, and return what `Measure` reports."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-c", RECIPES / f"{recipe}.yaml", f"--model.pretrained={MODEL}", "--trainer.accelerator=cpu"]
        for stage, count in (("train", 96), ("val", 24)):
            path = Path(folder, f"{stage}.json")
            path.write_text(json.dumps(rows(f"continual/banking77/{stage}.jsonl", count)), encoding="utf-8")
            options.append(f"--data.{stage}={path}")
        options += ["--trainer.callbacks=recipes.Measure", "--trainer.enable_checkpointing=false"]
        options += ["--model.generation.max_new_tokens=1", f"--trainer.default_root_dir={folder}/run"]
        [result] = run_in_child_process(__file__, "fit", *options)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=sorted(path.stem for path in RECIPES.glob("*.yaml")))
    args = parser.parse_args()

    lines = []
    for recipe in args.recipes:
        result = run_recipe(recipe)
        sizes = [f"{result[key] / 2**20:,.1f}" for key in ("state", "predicted")]
        losses = "{:.2f} → {:.2f}".format(*result["losses"])
        lines.append([f"`{recipe}`", f"{result['peak_gib']:.2f}", *sizes, f"{result['speed']:.0f}", losses])

    print(f"{machine()}\n")
    print_table(["recipe", "peak GiB", "state MiB", "predicted MiB", "tokens/s", "validation loss"], lines)


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:  # a child process of `run_recipe`
        cli()
    else:
        main()
