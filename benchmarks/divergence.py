"""Train SmolLM2-135M on GSM8K at a good learning rate, at one that diverges, and at that one with restarts."""

import argparse
import json
import tempfile
from pathlib import Path

import matplotlib
from common import MODEL, ROOT, machine, print_table, rows
from matplotlib.figure import Figure

from lit_ft.cli import main as cli
from lit_ft.reporting import plots
from lit_ft.reporting.history import History

GOOD_RUN = "rate 1e-3"
RUNS = {
    GOOD_RUN: ["--model.optim.lr=1e-3"],
    "rate 2e-2": ["--model.optim.lr=2e-2"],
    "rate 2e-2 with restarts": ["--model.optim.lr=2e-2", "-c", str(ROOT / "configs/restart.yaml")],
}
SHARED_OPTIONS = [
    f"--model.pretrained={MODEL}",
    "--model.lora.r=16",
    "--data.batch_size=2",
    "--trainer.devices=1",
    "--trainer.val_check_interval=0.1",
    "--model.generation.max_new_tokens=24",
]
CURVE_LABELS = {"train/loss": "training", "val/loss": "validation"}


def write_data(folder):
    """Write a few rows of GSM8K into `folder`, and return the options that train and validate on them."""
    options = []
    for stage, split, count in (("train", "train", 80), ("val", "test", 12)):
        path = Path(folder, f"gsm8k_{split}.json")
        path.write_text(json.dumps(rows(f"gsm8k/{split}.jsonl", count)), encoding="utf-8")
        options.append(f"--data.{stage}={path}")
    return options


def print_results(last_records):
    """Print each run's restarts and final validation loss, from the last record of its metrics."""
    good_loss = last_records[GOOD_RUN]["val/loss"]
    lines = []
    for title, record in last_records.items():
        loss = record["val/loss"]
        lines.append([title, int(record["restarts"]), f"{loss:.3f}", f"{loss / good_loss - 1:+.1%}"])

    print(f"{machine()}\n")
    print_table(["run", "restarts", "final validation loss", "against the good rate"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path, default=ROOT / "docs/restart.png", help="Where the plot is saved.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs, which are otherwise deleted.")
    args = parser.parse_args()

    last_records = {}
    with tempfile.TemporaryDirectory() as folder, matplotlib.rc_context(plots.STYLE):
        data_options = write_data(folder)
        figure = Figure(figsize=(10, 3.3), layout="constrained")
        panels = figure.subplots(1, len(RUNS), sharey=True)
        for (title, run_options), axes in zip(RUNS.items(), panels, strict=True):
            run_folder = Path(args.keep or folder, title.replace(" ", "_"))
            cli(["fit", *SHARED_OPTIONS, *data_options, *run_options, f"--trainer.default_root_dir={run_folder}"])

            records = History.from_run_folder(run_folder).records
            last_records[title] = records[-1]
            heading = f"{title}: ends at {records[-1]['val/loss']:.2f}"
            plots.plot_curves(axes, records, CURVE_LABELS, heading, explain_marks=True)
        args.image.write_bytes(plots.render(figure, "png"))

    print_results(last_records)


if __name__ == "__main__":
    main()
