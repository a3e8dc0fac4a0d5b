"""The peak memory of real runs on this CPU, beside what `lit-ft plan` says, and for examples ten times as long."""

import argparse
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path

from common import MODEL, machine, peak_gib, print_table, report, run_in_child_process
from gpu_step import MODELS

PLANNED = [("135M", "lora", 1024), ("135M", "full", 1024), ("1B", "lora", 512)]
SHAPES = {"1B": MODELS["1B"], "narrow": {**MODELS["tiny"], "num_attention_heads": 4, "num_key_value_heads": 2}}
SHAPES["narrow"] |= {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 49152}


def save(name, folder):
    """Save a model of one of the `SHAPES` with random weights, and a real tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**SHAPES[name], max_position_embeddings=131072)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    report()


def write_rows(path, command, tokens):
    """Write one prompt to predict from, or two rows to train on, of about this many tokens each."""
    rng = random.Random(0)

    def text():
        return "".join(rng.choices([" the", " cat", " sat"], k=tokens - 2))

    rows = [{"prompt": text()}] if command == "predict" else [{"prompt": "A", "completion": text()} for _ in range(2)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def run(command, model, recipe, tokens, folder):
    """Run `plan` and then the command in this process, and report the planned and the real peak in bytes."""
    from lit_ft.cli import main as cli

    path = Path(folder, "rows.jsonl")
    write_rows(path, command, int(tokens))
    options = ["-c", recipe, f"--model.pretrained={model}", "--data.batch_size=1", "--trainer.accelerator=cpu"]
    options += [f"--data.{'train' if command == 'fit' else 'predict'}={path}", "--model.generation.max_new_tokens=1"]

    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli(["plan", *options, "--json"])
    with tempfile.TemporaryDirectory() as run_folder:
        cli([command, *options, "--drift=false", f"--trainer.default_root_dir={run_folder}"])
    report(planned=json.loads(printed.getvalue())["device_bytes"]["total"], peak=peak_gib() * 2**30)


def measure(command, model, recipe, tokens, folder):
    """Return what `run` reports from a new process, whose peak is that of this run alone."""
    [figures] = run_in_child_process(__file__, "--run", command, model, recipe, tokens, folder)
    return figures


def compare_with_plan(models, folder):
    """Return a line of the table for each of the `PLANNED` fits."""
    lines = []
    for name, recipe, tokens in PLANNED:
        figures = measure("fit", models[name], recipe, tokens, folder)
        lines.append([name, recipe, f"{tokens:,}", f"{figures['peak'] / 1e9:.1f}", f"{figures['planned'] / 1e9:.1f}"])
    return lines


def measure_growth(model, folder):
    """Return a line of the table for each command: its activations for a short and for a long example."""
    lines = []
    for command in ("fit", "predict"):
        baseline, short, long = (measure(command, model, "lora", tokens, folder)["peak"] for tokens in (8, 3000, 30000))
        short -= baseline
        long -= baseline
        lines.append([command, f"{short / 1e9:.2f}", f"{long / 1e9:.2f}", f"{long / short:.1f}×"])
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--run", nargs=5, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.save:
        save(*arguments.save)
        return
    if arguments.run:
        run(*arguments.run)
        return

    with tempfile.TemporaryDirectory() as folder:
        models = {"135M": MODEL, **{name: Path(folder, name) for name in SHAPES}}
        for name in SHAPES:
            run_in_child_process(__file__, "--save", name, models[name])
        planned = compare_with_plan(models, folder)
        growth = measure_growth(models["narrow"], folder)

    print(f"{machine()}\n")
    print_table(["model", "recipe", "tokens", "peak GB", "planned GB"], planned)
    print_table(["command", "activations at 3,000 tokens, GB", "at 30,000", "ratio"], growth)


if __name__ == "__main__":
    main()
