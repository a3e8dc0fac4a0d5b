"""Train SmolLM2-135M through four tasks with each continual method, and on one task with general text to protect.

Runs go side by side, each on one thread, and their time is the processor's time.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import DATA, MODEL, ROOT, machine, print_table, report, run_in_child_process, wikipedia_articles

TASKS = ["banking77", "goemotions", "snips", "clinc_travel"]
PLAIN = ["--model.lora.r=16", "--data.eval_batch_size=64"]
RECIPE = ["-c", ROOT / "configs/continual.yaml"]
# The options and the order of tasks of each run over four tasks. "joint" trains on all four at once.
TASK_SEQUENCES = {
    "recipe": (RECIPE, TASKS),
    "EWC": (["-c", ROOT / "configs/continual_ewc.yaml"], TASKS),
    "plain": (PLAIN, TASKS),
    "joint": (PLAIN, TASKS),
    "recipe, reversed": (RECIPE, TASKS[::-1]),
    "LwF": (["-c", ROOT / "configs/continual_lwf.yaml"], TASKS),
    "replay": ([*PLAIN, "--data.replay_share=0.25", "--data.replay_memory=0.1"], TASKS),
    "plain, reversed": (PLAIN, TASKS[::-1]),
    "no data": (["-c", "continual_no_data"], TASKS),
    "no data, reversed": (["-c", "continual_no_data"], TASKS[::-1]),
    "no data, seed 1": (["-c", "continual_no_data", "--seed_everything=1"], TASKS),
    "no data, reversed, seed 1": (["-c", "continual_no_data", "--seed_everything=1"], TASKS[::-1]),
}
# The runs on one task that protect general text, named by what is trained and by the method.
GENERAL_TEXT_RUNS = ["LoRA, plain", "LoRA, EWC", "LoRA, LwF", "full, plain", "full, EWC"]
PASSAGE_WORDS = 40


def run(name, folder):
    """Carry out the named run in `folder`, and return its scores."""
    if name == "joint":
        return fit_and_test(PLAIN, TASKS, folder)
    if name in TASK_SEQUENCES:
        options, tasks = TASK_SEQUENCES[name]
        return run_task_sequence(options, tasks, folder)
    return fit_and_test(prepare_general_text(name, folder.with_suffix(".data")), TASKS[:1], folder)


def shared_options(folder):
    """Return the options that every command of every run takes."""
    return [
        f"--trainer.default_root_dir={folder}",
        "--trainer.devices=1",
        "--model.generation.max_new_tokens=8",  # no label has more than six tokens
        "--drift=false",
    ]


def task_folders(tasks):
    """Return the folders of the named tasks as a JSON list, which is how the command line takes them."""
    return json.dumps([str(DATA / "continual" / task) for task in tasks])


def run_task_sequence(options, tasks, folder):
    """Train on the tasks in turn with `lit-ft sequence`, and return the scores after each."""
    from lit_ft.cli import main as cli

    model_and_data = [f"--model.pretrained={MODEL}", f"--tasks={task_folders(tasks)}"]
    cli(["sequence", *map(str, options), *shared_options(folder), *model_and_data, "--trainer.limit_val_batches=0"])

    summary = json.loads((folder / "sequence.json").read_text(encoding="utf-8"))
    return {key: summary[key] for key in ("tasks", "scores", "average", "backward_transfer")}


def fit_and_test(options, tasks, folder):
    """Train on all the tasks in one fit, and return their test scores and the validation losses."""
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History

    shared = shared_options(folder)
    sets = task_folders(tasks)
    cli(["fit", *options, *shared, f"--model.pretrained={MODEL}", f"--data.train={sets}", "--ckpt_path=last"])
    cli(["test", *shared, f"--model.pretrained={folder}/model", f"--data.test={sets}", "--data.eval_batch_size=64"])

    records = History.from_run_folder(folder).records
    scores = [value for key, value in records[-1].items() if key.endswith("exact_match")]
    return {
        "scores": [scores],
        "average": sum(scores) / len(scores),
        "losses": [record["val/loss"] for record in records if "val/loss" in record],
    }


def write_passages(path, articles, passages_per_article):
    """Write the first passages of each article to a file, one on each line."""
    passages = []
    for article in articles:
        words = article.split()
        for start in range(0, passages_per_article * PASSAGE_WORDS, PASSAGE_WORDS):
            passages.append(" ".join(words[start : start + PASSAGE_WORDS]))
    path.write_text("\n".join(passages), encoding="utf-8")


def prepare_general_text(name, folder):
    """Write the general text into `folder`, and return the options of the named run on it.

    Passages from twenty Wikipedia articles are protected, and passages from ten others are scored.
    """
    articles = wikipedia_articles()
    folder.mkdir(exist_ok=True)
    write_passages(folder / "reference.txt", articles[:20], passages_per_article=20)
    write_passages(folder / "other.txt", articles[20:], passages_per_article=8)

    kind, method = name.split(", ")
    options = list(PLAIN) if kind == "LoRA" else []
    options.append(f"--data.val={folder}/other.txt")
    if method != "plain":
        options += [f"--trainer.callbacks={method}", f"--trainer.callbacks.reference={folder}/reference.txt"]
    if method == "EWC":
        options.append("--trainer.callbacks.examples=64")
    return options


def load_or_run(name, folder):
    """Return the result that `folder` holds for the named run, which is first run in a child process if need be."""
    path = Path(folder, name.replace(", ", "_") + ".json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        [result] = run_in_child_process(__file__, "--child", "--runs", name, "--keep", path.with_suffix(""))
        path.write_text(json.dumps(result), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def print_results(results):
    """Print a table of the runs over four tasks, and a table of the runs that protect general text."""
    sequence_lines = []
    general_text_lines = []
    for name, result in results.items():
        average = f"{result['average']:.3f}"
        minutes = f"{result['seconds'] / 60:.1f}"
        if name in GENERAL_TEXT_RUNS:
            start, end = result["losses"]
            general_text_lines.append([name, average, f"{start:.3f} → {end:.3f}", f"{end - start:+.3f}", minutes])
        else:
            transfer = "" if name == "joint" else f"{result['backward_transfer']:+.3f}"
            sequence_lines.append([name, average, transfer, f"{result['scores'][-1][-1]:.3f}", minutes])

    print(f"{machine()}\n")
    print_table(["run", "average", "backward transfer", "last task", "minutes"], sequence_lines)
    print_table(["run", "exact match", "loss on other text", "rise", "minutes"], general_text_lines)


def plot_scores(results, path):
    """Save a PNG with a panel for each method, which follows every task's score through the sequence."""
    import matplotlib
    from matplotlib.figure import Figure

    from lit_ft.reporting import plots

    names = [name for name in ("plain", "LwF", "EWC", "replay", "recipe") if name in results]
    with matplotlib.rc_context(plots.STYLE):
        figure = Figure(figsize=(11, 3.1), layout="constrained")
        [panels] = figure.subplots(1, len(names), sharey=True, squeeze=False)
        for name, axes in zip(names, panels, strict=True):
            axes.plot(results[name]["scores"], marker="o", markersize=4, label=TASKS)
            axes.set_xticks(range(len(TASKS) + 1), ["start", *TASKS], rotation=30, ha="right", rotation_mode="anchor")
            axes.set(title=f"{name}: {results[name]['average']:.2f}", ylim=(-0.03, 1.03))
        panels[0].set_ylabel("exact match, after training on…")
        figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center")
    path.write_bytes(plots.render(figure, "png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=[*TASK_SEQUENCES, *GENERAL_TEXT_RUNS])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="A folder for the runs. Those that it has already are not repeated.")
    parser.add_argument("--image", type=Path, default=ROOT / "docs/continual.png", help="Where the plot is saved.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        scores = run(args.runs[0], args.keep)
        report(**scores, seconds=time.process_time())
        return

    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(args.jobs) as pool:
        folder = args.keep or temporary
        in_order = pool.map(lambda name: load_or_run(name, folder), args.runs)
        results = dict(zip(args.runs, in_order, strict=True))

    print_results(results)
    if "plain" in results:
        plot_scores(results, args.image)


if __name__ == "__main__":
    main()
