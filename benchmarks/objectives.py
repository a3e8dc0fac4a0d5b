"""What DPO and distillation learn in short LoRA runs, through the CLI."""

import argparse
import json
from pathlib import Path

from common import DATA, MODEL, machine, print_table, rows

from lit_ft.cli import main as cli
from lit_ft.reporting.history import History


def last_row(command, folder, *options):
    cli([command, *map(str, options), f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"])
    return {name.rpartition("/")[2]: value for name, value in History.of_run(folder).rows[-1].items()}


def saved(path, own):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")
    return path


def ranked_right(folder, train, held_out, *options):
    data = [f"--data.train={train}", f"--data.val={held_out}", "--trainer.num_sanity_val_steps=0"]
    model = [f"--model.pretrained={MODEL}-Instruct", "--model.optim.lr=5e-4"]
    return {
        "pairs ranked right": last_row("fit", folder, "-c", "lora", "-c", "dpo", *model, *data, *options)[
            "reward_accuracy"
        ]
    }


def politeness(folder):
    return ranked_right(folder, *(DATA / f"preferences/politeness/{split}.jsonl" for split in ("train", "test")))


def pandalm(folder):
    """The pairs of every fifth prompt are held out."""
    every = rows("preferences/pandalm/pairs.jsonl", None)
    held = set(list(dict.fromkeys(row["prompt"] for row in every))[::5])
    parts = {name: [row for row in every if (row["prompt"] in held) == (name == "held")] for name in ("train", "held")}
    files = (saved(folder.with_suffix(".data") / f"{name}.jsonl", own) for name, own in parts.items())
    return ranked_right(folder, *files, "--trainer.max_steps=30", "--drift=false")


def distillation(folder):
    """The teacher is the chat model, fine-tuned on other rows of GSM8K than the students get."""
    every = [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows("gsm8k/train.jsonl", 176)]
    parts = {"teacher": every[:80], "student": every[80:160], "held": every[160:]}
    files = {name: saved(folder / f"{name}.jsonl", own) for name, own in parts.items()}
    shared = ["-c", "lora", "--data.raw_prompts=true", "--drift=false", "--model.generation.max_new_tokens=1"]
    last_row(
        "fit", folder / "teacher", *shared, f"--model.pretrained={MODEL}-Instruct", f"--data.train={files['teacher']}"
    )
    distill, found = ["-c", "distill", f"--model.objective.teacher={folder}/teacher"], {}
    for name, own in (("labels", []), ("distilled", distill)):
        last_row("fit", folder / name, *shared, *own, f"--model.pretrained={MODEL}", f"--data.train={files['student']}")
        scored = [f"--model.pretrained={folder / name}", f"--data.val={files['held']}"]
        found[f"held-out KL, {name}"] = last_row("validate", folder / name, *shared, *distill, *scored)["divergence"]
    return found


def main():
    runs = {one.__name__: one for one in (politeness, pandalm, distillation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="The runs and their reports stay there.")
    given = parser.parse_args()
    lines = [
        [name, key, f"{value:.3f}"] for name in given.runs for key, value in runs[name](given.folder / name).items()
    ]
    print(f"{machine()}\n")
    print_table(["run", "figure", "value"], lines)


if __name__ == "__main__":
    main()
