"""The peak memory of real runs on this CPU, beside what `lit-ft plan` says, and for examples ten times as long."""

import argparse
import contextlib
import io
import json
import random
import tempfile
from pathlib import Path

from common import MODEL, in_own_process, machine, peak_gib, print_table, report
from gpu_step import MODELS

PLANNED = [("135M", "lora", 1024), ("135M", "full", 1024), ("1B", "lora", 512)]
SHAPES = {"1B": MODELS["1B"], "narrow": {**MODELS["tiny"], "num_attention_heads": 4, "num_key_value_heads": 2}}
SHAPES["narrow"] |= {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 49152}


def save(name, folder):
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


def run(command, model, recipe, tokens, folder):
    from lit_ft.cli import main as cli

    rng, path, tokens = random.Random(0), Path(folder, "rows.jsonl"), int(tokens)
    texts = (
        "".join(rng.choices([" the", " cat", " sat"], k=tokens - 2)) for _ in range(1 if command == "predict" else 2)
    )
    rows = [{"prompt": text} if command == "predict" else {"prompt": "A", "completion": text} for text in texts]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    options = ["-c", recipe, f"--model.pretrained={model}", "--data.batch_size=1", "--trainer.accelerator=cpu"]
    options += [f"--data.{'train' if command == 'fit' else 'predict'}={path}", "--model.generation.max_new_tokens=1"]
    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli(["plan", *options, "--json"])
    with tempfile.TemporaryDirectory() as own:
        cli([command, *options, "--drift=false", f"--trainer.default_root_dir={own}"])
    report(planned=json.loads(printed.getvalue())["device_bytes"]["total"], peak=peak_gib() * 2**30)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--run", nargs=5, help=argparse.SUPPRESS)
    if (given := parser.parse_args()).save or given.run:
        return save(*given.save) if given.save else run(*given.run)
    with tempfile.TemporaryDirectory() as folder:
        models, planned, growth = {"135M": MODEL, **{name: Path(folder, name) for name in SHAPES}}, [], []
        for name in SHAPES:
            in_own_process(__file__, "--save", name, models[name])
        for name, recipe, tokens in PLANNED:
            [found] = in_own_process(__file__, "--run", "fit", models[name], recipe, tokens, folder)
            planned.append([name, recipe, f"{tokens:,}", *(f"{found[key] / 1e9:.1f}" for key in ("peak", "planned"))])
        for command in ("fit", "predict"):
            rest, short, long = (
                in_own_process(__file__, "--run", command, models["narrow"], "lora", tokens, folder)[0]["peak"]
                for tokens in (8, 3000, 30000)
            )
            sizes = (f"{(peak - rest) / 1e9:.2f}" for peak in (short, long))
            growth.append([command, *sizes, f"{(long - rest) / (short - rest):.1f}×"])
    print(f"{machine()}\n")
    print_table(["model", "recipe", "tokens", "peak GB", "planned GB"], planned)
    return print_table(["command", "activations at 3,000 tokens, GB", "at 30,000", "ratio"], growth)


if __name__ == "__main__":
    main()
