"""Train a LoRA adapter on banking77, one on snips and one on both, and score merges of the first two beside them.

Every model is scored by exact match, on the validation sets and on the test sets of both tasks.
"""

import argparse
import tempfile
from pathlib import Path

from classifiers import run, score
from common import DATA, MODEL, machine, print_table

TASKS = ("banking77", "snips")
MERGES = {
    "linear": [],
    "linear, weights of 0.5": ["--weights", "0.5", "0.5"],
    "ties": ["--method=ties"],
    "dare": ["--method=dare"],
}


def train(folder, tasks):
    """Train an adapter for one epoch of these tasks, and return its run's folder."""
    sets = ", ".join(f"{task}: {DATA / 'continual' / task}" for task in tasks)
    run("fit", folder, "-c", "lora", f"--model.pretrained={MODEL}", f"--data.train={{{sets}}}", "--drift=false")
    return folder


def exact_matches(model, folder):
    """Return a model's exact match on each task's validation set, and then on each one's test set."""
    files = {
        f"{task}_{split}": DATA / "continual" / task / f"{split}.jsonl" for split in ("val", "test") for task in TASKS
    }
    sets = ", ".join(f"{name}: {path}" for name, path in files.items())
    run(
        "test", folder, f"--model.pretrained={model}", f"--data.test={{{sets}}}", "--model.generation.max_new_tokens=16"
    )
    return {name: score(folder, f"test/{name}/exact_match")[-1] for name in files}


def compare(folder):
    """Train and merge the models in `folder`, and print their scores."""
    from lit_ft.cli import main as cli

    models = {task: train(folder / task, [task]) for task in TASKS}
    adapters = [str(adapter) for adapter in models.values()]
    for number, (name, options) in enumerate(MERGES.items()):
        models[name] = folder / f"merge_{number}"
        cli(["merge", *adapters, str(models[name]), *options])
    models["joint training"] = train(folder / "joint", TASKS)

    scores = {name: exact_matches(model, folder / "tests" / model.name) for name, model in models.items()}
    lines = [[name, *(f"{value:.3f}" for value in by_set.values())] for name, by_set in scores.items()]
    print_table(["model", *scores["joint training"]], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="Where the runs are kept. By default they are deleted.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        compare((args.folder or Path(temporary)).resolve())
    print(machine())


if __name__ == "__main__":
    main()
