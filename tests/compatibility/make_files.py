"""Writes a release's stored files, which the tests beside this must open for ever.

Run it in a checkout of that release, and keep the folder that it writes under `files/`. Some files hold that folder's
path, which the tests replace with their own.
"""

import inspect
import json
import os
import shutil
from pathlib import Path

import lit_ft
from lit_ft.cli import main
from tests import tiny

FOLDER = "/stored"
COMMON = [
    "--model.pretrained=base",
    "--model.generation.max_new_tokens=2",
    "--model.optim={lr: 0.01, warmup: 1, args: {eps: 0.0001}}",
    "--trainer.accelerator=cpu",
    "--trainer.precision=32-true",
]
FIT = [
    "fit",
    *COMMON,
    "--data={train: rows.jsonl, val_split: 2, batch_size: 2, replay: others.jsonl}",
    "--trainer={max_epochs: 2, accumulate_grad_batches: 2, gradient_clip_val: 1.0}",
    "--trainer.callbacks+={class_path: Checkpoints, init_args: {every_steps: 1, keep: 9}}",
]
RUNS = {
    "lora": [
        "--model.lora.r=2",
        "--trainer.callbacks+={class_path: EWC, init_args: {reference: others.jsonl, strength: 3}}",
        "--trainer.callbacks+=LwF",
        "--trainer.callbacks+=EarlyStopWithRestart",
    ],
    "full": ["--trainer.callbacks+={class_path: LwF, init_args: {reference: others.jsonl}}"],
}
SEQUENCE = ["sequence", *COMMON, "--model.lora.r=2", "--trainer.callbacks={class_path: EWC, init_args: {strength: 3}}"]


def signatures():
    """For each public name, its arguments in order, with their kind and default."""

    def arguments(function):
        return {
            name: [one.kind.name, None if one.default is one.empty else repr(one.default).partition("(")[0]]
            for name, one in inspect.signature(function).parameters.items()
        }

    found = {name: getattr(lit_ft, name) for name in lit_ft.__all__ if name != "UsageError"}
    found["FineTuneData.preview"] = lit_ft.FineTuneData.preview
    return {name: arguments(function) for name, function in found.items()}


def keep_only(folder, *names):
    for path in Path(folder).rglob("*"):
        if path.is_file() and not any(path.match(name) for name in names):
            path.unlink()


def write_files():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.save("llama", "base", **sizes, tie_word_embeddings=True)
    tiny.write_jsonl("rows.jsonl", tiny.rows(12))
    tiny.write_jsonl("others.jsonl", tiny.rows(4, seed=5))
    for name, options in RUNS.items():
        main([*FIT, *options, f"--trainer.default_root_dir={name}"])
        main(["test", *COMMON, "--data.test=others.jsonl", "--ckpt_path=last", *options[:1] * (name == "lora"),
              f"--trainer.default_root_dir={name}"])  # fmt: skip
        main(["export", f"{name}/checkpoints/step-00000003.ckpt", f"{name}/step-3"])
        keep_only(name, "step-00000003.ckpt", "*.safetensors", "adapter_config.json", "config.*", "run.json", "*.csv",
                  "*.jsonl")  # fmt: skip
    for seed, name in enumerate("ab"):
        tiny.write_task(name, seed, count=12)
    main([*SEQUENCE, "--tasks=[a]", "--trainer.default_root_dir=sequence"])
    shutil.copytree("sequence", "longer")
    main([*SEQUENCE, "--tasks=[a, b]", "--trainer.default_root_dir=longer"])
    keep_only("longer", "longer/sequence.json", "longer/model/*.safetensors")
    keep_only("sequence", "sequence/sequence.json", "sequence/config.yaml", "1-a/ewc.safetensors", "1-a/model/*")
    Path("signatures.json").write_text(json.dumps(signatures(), indent=1) + "\n")


if __name__ == "__main__":
    Path(FOLDER).mkdir()
    os.chdir(FOLDER)
    write_files()
