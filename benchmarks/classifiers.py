"""Train classifiers and reward models through the CLI, with LoRA and default options.

`labels` trains a classifier and a generative model on banking77, and times their predictions. `politeness` trains a
reward model, and then GRPO against it. `pandalm` trains one on four fifths of the prompts. For a reward model's speed
beside TRL's, see `preferences.py --reward_model`.
"""

import argparse
import json
import statistics
import tempfile
import time
import zlib
from pathlib import Path

from common import DATA, MODEL, machine, print_table, rows

CHAT_MODEL = f"{MODEL}-Instruct"
CLASSIFIER = ["--model=SequenceClassifier"]
TIMED_PREDICTIONS = 3


def run(command, folder, *options):
    """Run a command of lit-ft on one device, with `folder` as the run's."""
    from lit_ft.cli import main as cli

    cli([command, *map(str, options), f"--trainer.default_root_dir={folder}", "--trainer.devices=1"])


def score(folder, name):
    """Return every value of a metric in a run's history."""
    from lit_ft.reporting.history import History

    return [record[name] for record in History.from_run_folder(Path(folder)).records if name in record]


def write_jsonl(path, examples):
    """Write rows to a file, and return its path."""
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in examples), encoding="utf-8")
    return path


def seconds_to_predict(module, path):
    """Return the seconds from the first batch of a prediction to its end, which leaves out the loading."""
    from lightning import Callback, Trainer

    from lit_ft import FineTuneData
    from lit_ft.cli.parser import default_precision

    times = []

    class Clock(Callback):
        def on_predict_epoch_start(self, *_):
            times.append(time.perf_counter())

        on_predict_epoch_end = on_predict_epoch_start

    trainer = Trainer(devices=1, precision=default_precision("auto"), barebones=True, callbacks=[Clock()])
    trainer.predict(module, FineTuneData(predict=path))
    return times[1] - times[0]


def labels(folder):
    """Train both kinds of model for an epoch of banking77, and print their test scores and the time to predict."""
    from lit_ft import CausalLM, SequenceClassifier

    task = DATA / "continual/banking77"
    kinds = {"classifier": (SequenceClassifier, CLASSIFIER, "accuracy"), "generative": (CausalLM, [], "exact_match")}
    modules = {}
    for name, (module_class, options, _) in kinds.items():
        run("fit", folder / name, "-c", "lora", *options, f"--model.pretrained={MODEL}", f"--data.train={task}")
        run("test", folder / name, *options, f"--model.pretrained={folder / name}", f"--data.test={task}")
        modules[name] = module_class(folder / name)

    seconds = {name: [] for name in kinds}
    for _ in range(TIMED_PREDICTIONS):  # in turns, so that a slow spell of the machine hits both
        for name, module in modules.items():
            seconds[name].append(seconds_to_predict(module, task / "test.jsonl"))

    lines = [
        [name, f"{score(folder / name, f'test/banking77/{metric}')[-1]:.3f}", f"{statistics.median(seconds[name]):.1f}"]
        for name, (*_, metric) in kinds.items()
    ]
    print_table(["model", "right", "seconds for 200 predictions"], lines)


def train_reward_model(folder, train, test):
    """Train a reward model for an epoch, and print the share of the held-out pairs that it ranks right."""
    sets = [f"--data.train={train}", f"--data.val={{held_out: {test}}}"]
    run("fit", folder, "-c", "lora", *CLASSIFIER, f"--model.pretrained={CHAT_MODEL}", *sets)
    print(f"The reward model ranks {score(folder, 'val/held_out/accuracy')[-1]:.3f} of the held-out pairs right.")


def politeness(folder):
    """Train a reward model on polite and rude answers, and then the chat model against it."""
    pairs = DATA / "preferences/politeness"
    train_reward_model(folder / "judge", pairs / "train.jsonl", pairs / "test.jsonl")

    prompts = {
        stage: write_jsonl(
            folder / f"{stage}.jsonl", [{"prompt": row["prompt"]} for row in rows(pairs / f"{stage}.jsonl", count)]
        )
        for stage, count in (("train", None), ("test", 24))
    }
    options = [f"--model.pretrained={CHAT_MODEL}", f"--data.train={prompts['train']}", f"--data.val={prompts['test']}"]
    options += [f"--model.objective.reward_funcs={folder / 'judge'}", "--model.objective.max_completion_length=32"]
    options += ["--model.objective.num_generations=4", "--data.batch_size=4", "--trainer.max_steps=40"]
    options += ["--model.optim.lr=5e-4", "--trainer.val_check_interval=40"]
    run("fit", folder / "policy", "-c", "lora", "-c", "grpo", *options)
    start, *_, final = score(folder / "policy", "val/test/reward")
    print(f"GRPO takes the held-out reward from {start:.2f} to {final:.2f}.")


def pandalm(folder):
    """Train a reward model on people's preferences. A prompt's pairs are all trained on or all held out."""
    splits = {"train": [], "test": []}
    for row in rows("preferences/pandalm/pairs.jsonl", None):
        splits["train" if zlib.crc32(row["prompt"].encode()) % 5 else "test"].append(row)
    train, test = (write_jsonl(folder / f"{name}.jsonl", pairs) for name, pairs in splits.items())
    train_reward_model(folder / "pandalm", train, test)

    is_longer = [len(row["chosen"]) > len(row["rejected"]) for row in splits["test"]]
    print(f"Of those {len(is_longer)} pairs, the longer answer is the chosen one in {statistics.mean(is_longer):.3f}.")


def main():
    experiments = {function.__name__: function for function in (labels, politeness, pandalm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--folder", type=Path, help="Where the runs are kept. By default they are deleted.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        experiments[args.experiment](folder)
    print(machine())


if __name__ == "__main__":
    main()
