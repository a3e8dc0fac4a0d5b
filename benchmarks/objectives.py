"""Measure what DPO and distillation learn in short LoRA runs, through the CLI."""

import argparse
import json
from pathlib import Path

from common import DATA, MODEL, machine, print_table, rows

from lit_ft.cli import main as cli
from lit_ft.reporting.history import History


def run_command(command, folder, *options):
    """Run a `lit-ft` command in `folder`, and return its last metrics without prefixes such as `val/`."""
    cli([command, *map(str, options), f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"])
    metrics = History.from_run_folder(folder).records[-1]
    return {name.rpartition("/")[2]: value for name, value in metrics.items()}


def write_jsonl(path, file_rows):
    """Write the rows to `path`, making its folder if need be, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in file_rows), encoding="utf-8")
    return path


def score_dpo(folder, train, held_out, *options):
    """Train the chat model with DPO, and return the share of the held-out pairs that it ranks right."""
    data = [f"--data.train={train}", f"--data.val={held_out}", "--trainer.num_sanity_val_steps=0"]
    model = [f"--model.pretrained={MODEL}-Instruct", "--model.optim.lr=5e-4"]
    metrics = run_command("fit", folder, "-c", "lora", "-c", "dpo", *model, *data, *options)
    return {"pairs ranked right": metrics["reward_accuracy"]}


def politeness(folder):
    """Score DPO on the politeness pairs, which have a test split."""
    data = DATA / "preferences/politeness"
    return score_dpo(folder, data / "train.jsonl", data / "test.jsonl")


def pandalm(folder):
    """Score DPO on the PandaLM pairs, of which those of every fifth prompt are held out."""
    pairs = rows("preferences/pandalm/pairs.jsonl", None)
    prompts = list(dict.fromkeys(row["prompt"] for row in pairs))
    held_out_prompts = set(prompts[::5])

    data = folder.with_suffix(".data")
    train = write_jsonl(data / "train.jsonl", [row for row in pairs if row["prompt"] not in held_out_prompts])
    held_out = write_jsonl(data / "held.jsonl", [row for row in pairs if row["prompt"] in held_out_prompts])
    return score_dpo(folder, train, held_out, "--trainer.max_steps=30", "--drift=false")


def distillation(folder):
    """Return the held-out KL divergence from a teacher, for a student of the labels and for a distilled student.

    The teacher is the chat model, fine-tuned on other rows of GSM8K than the students get.
    """
    maths = [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows("gsm8k/train.jsonl", 176)]
    teacher_data = write_jsonl(folder / "teacher.jsonl", maths[:80])
    student_data = write_jsonl(folder / "student.jsonl", maths[80:160])
    held_out = write_jsonl(folder / "held.jsonl", maths[160:])

    shared = ["-c", "lora", "--data.raw_prompts=true", "--drift=false", "--model.generation.max_new_tokens=1"]
    teacher = [f"--model.pretrained={MODEL}-Instruct", f"--data.train={teacher_data}"]
    run_command("fit", folder / "teacher", *shared, *teacher)

    student = [f"--model.pretrained={MODEL}", f"--data.train={student_data}"]
    distill = ["-c", "distill", f"--model.objective.teacher={folder}/teacher"]
    divergences = {}
    for name, objective in (("labels", []), ("distilled", distill)):
        run_command("fit", folder / name, *shared, *objective, *student)
        trained_student = [f"--model.pretrained={folder / name}", f"--data.val={held_out}"]
        metrics = run_command("validate", folder / name, *shared, *distill, *trained_student)
        divergences[f"held-out KL, {name}"] = metrics["divergence"]
    return divergences


def main():
    runs = {run.__name__: run for run in (politeness, pandalm, distillation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="The runs and their reports stay there.")
    args = parser.parse_args()

    lines = []
    for name in args.runs:
        figures = runs[name](args.folder / name)
        lines += [[name, label, f"{value:.3f}"] for label, value in figures.items()]

    print(f"{machine()}\n")
    print_table(["run", "figure", "value"], lines)


if __name__ == "__main__":
    main()
