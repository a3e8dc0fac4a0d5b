"""SmolLM2-135M on GSM8K at a good rate, at one that diverges, and at that one with `configs/restart.yaml`."""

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

RUNS = {
    "rate 1e-3": ["--model.optim.lr=1e-3"],
    "rate 2e-2": ["--model.optim.lr=2e-2"],
    "rate 2e-2 with restarts": ["--model.optim.lr=2e-2", "-c", str(ROOT / "configs/restart.yaml")],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--picture", type=Path, default=ROOT / "docs/restart.png")
parser.add_argument("--keep", type=Path, help="A folder for the runs, which are otherwise deleted.")
given = parser.parse_args()
with tempfile.TemporaryDirectory() as folder, matplotlib.rc_context(plots.STYLE):
    options = [f"--model.pretrained={MODEL}", "--model.lora.r=16", "--data.batch_size=2", "--trainer.devices=1"]
    options += ["--trainer.val_check_interval=0.1", "--model.generation.max_new_tokens=24"]
    for stage, name, count in (("train", "train", 80), ("val", "test", 12)):
        path = Path(folder, f"gsm8k_{name}.json")
        path.write_text(json.dumps(rows(f"gsm8k/{name}.jsonl", count)), encoding="utf-8")
        options.append(f"--data.{stage}={path}")
    figure, finals = Figure(figsize=(10, 3.3), layout="constrained"), {}
    for (title, own), axes in zip(RUNS.items(), figure.subplots(1, 3, sharey=True), strict=True):
        run = Path(given.keep or folder, title.replace(" ", "_"))
        cli(["fit", *options, *own, f"--trainer.default_root_dir={run}"])
        history = History.of_run(run).rows
        finals[title] = history[-1]["val/loss"], int(history[-1]["restarts"])
        names = {"train/loss": "training", "val/loss": "validation"}
        plots.curves(axes, history, names, f"{title}: ends at {finals[title][0]:.2f}", explain_marks=True)
    given.picture.write_bytes(plots.render(figure, "png"))

print(f"{machine()}\n")
good = finals["rate 1e-3"][0]
lines = [[title, restarts, f"{loss:.3f}", f"{loss / good - 1:+.1%}"] for title, (loss, restarts) in finals.items()]
print_table(["run", "restarts", "final validation loss", "against the good rate"], lines)
