"""SmolLM2-135M through four tasks with each method, and on one task with general text to protect.

Runs go side by side, each on one thread, and their time is the processor's time.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import DATA, MODEL, ROOT, in_own_process, machine, print_table, report

TASKS = ["banking77", "goemotions", "snips", "clinc_travel"]
PLAIN = ["--model.lora.r=16", "--data.eval_batch_size=64"]
RECIPE = ["-c", ROOT / "configs/continual.yaml"]
SEQUENCES = {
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
GENERAL = ["LoRA, plain", "LoRA, EWC", "LoRA, LwF", "full, plain", "full, EWC"]


def run(name, folder):
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History

    # No label has more than six tokens, so longer answers would only cost time.
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1", "--model.generation.max_new_tokens=8"]
    shared += ["--drift=false"]
    if name in SEQUENCES and name != "joint":
        options, order = SEQUENCES[name]
        tasks = json.dumps([str(DATA / "continual" / task) for task in order])
        cli(
            [
                "sequence",
                *map(str, options),
                *shared,
                f"--model.pretrained={MODEL}",
                f"--tasks={tasks}",
                "--trainer.limit_val_batches=0",
            ]
        )
        found = json.loads((folder / "sequence.json").read_text(encoding="utf-8"))
        return {key: found[key] for key in ("tasks", "scores", "average", "backward_transfer")}
    sets = json.dumps([str(DATA / "continual" / task) for task in (TASKS if name == "joint" else TASKS[:1])])
    options = PLAIN if name == "joint" else general_options(name, folder.with_suffix(".data"))
    cli(["fit", *options, *shared, f"--model.pretrained={MODEL}", f"--data.train={sets}", "--ckpt_path=last"])
    cli(["test", *shared, f"--model.pretrained={folder}/model", f"--data.test={sets}", "--data.eval_batch_size=64"])
    rows = History.of_run(folder).rows
    scores = [value for key, value in rows[-1].items() if key.endswith("exact_match")]
    return {
        "scores": [scores],
        "average": sum(scores) / len(scores),
        "losses": [r["val/loss"] for r in rows if "val/loss" in r],
    }


def general_options(name, folder):
    """Passages of 40 words: from twenty Wikipedia articles to protect, and from ten others to score."""
    articles = [line.split() for line in (DATA / "chat/wiki_demo.txt").read_text(encoding="utf-8").splitlines()]
    folder.mkdir(exist_ok=True)
    for file, own, count in (("reference.txt", articles[:20], 20), ("other.txt", articles[20:], 8)):
        passages = [" ".join(words[40 * i : 40 * (i + 1)]) for words in own for i in range(count)]
        (folder / file).write_text("\n".join(passages), encoding="utf-8")
    kind, method = name.split(", ")
    options = [*(PLAIN if kind == "LoRA" else []), f"--data.val={folder}/other.txt"]
    if method != "plain":
        options += [f"--trainer.callbacks={method}", f"--trainer.callbacks.reference={folder}/reference.txt"]
    return options + (["--trainer.callbacks.examples=64"] if method == "EWC" else [])


def draw(results, path):
    import matplotlib
    from matplotlib.figure import Figure

    from lit_ft.reporting import plots

    names = [name for name in ("plain", "LwF", "EWC", "replay", "recipe") if name in results]
    with matplotlib.rc_context(plots.STYLE):
        figure = Figure(figsize=(11, 3.1), layout="constrained")
        for name, axes in zip(names, figure.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True):
            axes.plot(results[name]["scores"], marker="o", markersize=4, label=TASKS)
            axes.set_xticks(range(5), ["start", *TASKS], rotation=30, ha="right", rotation_mode="anchor")
            axes.set(title=f"{name}: {results[name]['average']:.2f}", ylim=(-0.03, 1.03))
        figure.axes[0].set_ylabel("exact match, after training on…")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    path.write_bytes(plots.render(figure, "png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=[*SEQUENCES, *GENERAL])
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--keep", type=Path, help="A folder for the runs. Those that it has already are not repeated.")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/continual.png")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        report(**run(given.runs[0], given.keep), seconds=time.process_time())
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(given.jobs) as pool:

        def result(name):
            path = Path(given.keep or temporary, name.replace(", ", "_") + ".json")
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                [found] = in_own_process(__file__, "--child", "--runs", name, "--keep", path.with_suffix(""))
                path.write_text(json.dumps(found), encoding="utf-8")
            return json.loads(path.read_text(encoding="utf-8"))

        results = dict(zip(given.runs, pool.map(result, given.runs), strict=True))
    print(f"{machine()}\n")
    sequences, general = [], []
    for name, found in results.items():
        minutes = f"{found['seconds'] / 60:.1f}"
        if name in GENERAL:
            start, end = found["losses"]
            general.append(
                [name, f"{found['average']:.3f}", f"{start:.3f} → {end:.3f}", f"{end - start:+.3f}", minutes]
            )
        else:
            transfer = "" if name == "joint" else f"{found['backward_transfer']:+.3f}"
            sequences.append([name, f"{found['average']:.3f}", transfer, f"{found['scores'][-1][-1]:.3f}", minutes])
    print_table(["run", "average", "backward transfer", "last task", "minutes"], sequences)
    print_table(["run", "exact match", "loss on other text", "rise", "minutes"], general)
    if "plain" in results:
        draw(results, given.picture)


if __name__ == "__main__":
    main()
