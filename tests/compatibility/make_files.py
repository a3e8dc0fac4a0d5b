"""Writes a release's stored files, which the tests beside this must open for ever.

Run it as a script with a checkout of that release on `PYTHONPATH`, and keep the folder that it writes under `files/`.
Some files hold that folder's path, which the tests replace with their own.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lit_ft
from lit_ft.checkpoints import checkpointer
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
    "--trainer={max_epochs: 2, accumulate_grad_batches: 2, gradient_clip_val: 1.0}",
    "--trainer.callbacks+={class_path: Checkpoints, init_args: {every_steps: 1, keep: 9}}",
    "--drift=false",  # its state is larger than the rest of a checkpoint, so only one run has it
]
LORA = "--model.lora.r=2"
WITH_REPLAY = "--data={train: rows.jsonl, val_split: 2, batch_size: 2, replay: others.jsonl}"
LWF_ON_FILE = "--trainer.callbacks+={class_path: LwF, init_args: {reference: others.jsonl}}"
RUNS = {
    "lora": [
        LORA,
        WITH_REPLAY,
        "--trainer.callbacks+={class_path: EWC, init_args: {reference: others.jsonl, strength: 3}}",
        "--trainer.callbacks+=LwF",
        "--trainer.callbacks+=EarlyStopWithRestart",
    ],
    "full": [WITH_REPLAY, LWF_ON_FILE],
    "dpo": [LORA, "--model.objective=DPO", "--data={train: pairs.jsonl, val_split: 2, batch_size: 2}"],
    "kto": [LORA, "--model.objective=KTO", "--data={train: unpaired.jsonl, val_split: 2, batch_size: 2}"],
    "keep": [LORA, "--config=keep", "--drift=true", "--data={train: rows.jsonl, val: choices.jsonl, batch_size: 2}"],
    "streaming": [LORA, "--data={train: rows.jsonl, streaming: true, batch_size: 2}", "--trainer.max_steps=5"],
}
SHARDED_RUN = [
    "--data={train: rows.jsonl, val_split: 2, batch_size: 1}",
    LWF_ON_FILE,
    "--trainer={devices: 2, strategy: fsdp, default_root_dir: sharded}",
]
SEQUENCE = ["sequence", *COMMON, LORA, "--trainer.callbacks={class_path: EWC, init_args: {strength: 3}}"]
CHECKPOINT = "checkpoints/step-00000003.ckpt"
KEPT_OF_A_RUN = [
    *(CHECKPOINT, f"{CHECKPOINT}/*", "model/*.safetensors", "step-3/*.safetensors", "ewc.safetensors"),
    *("adapter_config.json", "config.*", "run.json", "*.csv", "*.jsonl"),
]


def signatures():
    """Return the arguments of each public name in order, with their kind and default."""

    def arguments(function):
        return {
            name: [parameter.kind.name, None if parameter.default is parameter.empty else default_of(parameter)]
            for name, parameter in inspect.signature(function).parameters.items()
        }

    def default_of(parameter):
        return repr(parameter.default).partition("(")[0]

    functions = {name: getattr(lit_ft, name) for name in lit_ft.__all__ if name != "UsageError"}
    functions["FineTuneData.preview"] = lit_ft.FineTuneData.preview
    functions["CausalLM.generate"] = lit_ft.CausalLM.generate
    functions["Objective.__call__"] = lit_ft.Objective.__call__
    functions["Objective.validate"] = lit_ft.Objective.validate
    return {name: arguments(function) for name, function in functions.items()}


def keep_only(folder, *patterns):
    for path in Path(folder).rglob("*"):
        if path.is_file() and not any(path.match(pattern) for pattern in patterns):
            path.unlink()


def write_inputs():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.save("llama", "base", **sizes, tie_word_embeddings=True)
    rows = tiny.rows(12)
    rivals = [row["completion"] for row in tiny.rows(12, seed=7)]
    prompts_and_answers = [(row["prompt"], row["completion"], rival) for row, rival in zip(rows, rivals, strict=True)]
    tiny.write_jsonl("rows.jsonl", rows)
    tiny.write_jsonl("others.jsonl", tiny.rows(4, seed=5))
    tiny.write_jsonl("unpaired.jsonl", [{**row, "label": index % 3 > 0} for index, row in enumerate(rows)])
    tiny.write_jsonl(
        "pairs.jsonl",
        [{"prompt": prompt, "chosen": answer, "rejected": rival} for prompt, answer, rival in prompts_and_answers],
    )
    tiny.write_jsonl(
        "choices.jsonl",
        [{"prompt": prompt, "choices": [rival, answer], "answer": 1} for prompt, answer, rival in prompts_and_answers],
    )
    for seed, name in enumerate("ab"):
        tiny.write_task(name, seed, count=12)


def write_runs():
    for name, options in RUNS.items():
        main([*FIT, *options, f"--trainer.default_root_dir={name}"])
    subprocess.run([sys.executable, __file__, "sharded"], check=True)
    for name in [*RUNS, "sharded"]:
        adapter = [LORA] if LORA in RUNS.get(name, ()) else []
        scoring = ["--data.test=others.jsonl", "--ckpt_path=last", f"--trainer.default_root_dir={name}"]
        main(["test", *COMMON, *adapter, *scoring])
        main(["export", f"{name}/{CHECKPOINT}", f"{name}/step-3"])
        keep_only(name, *KEPT_OF_A_RUN)


def write_sharded_run():
    """Train on two ranks, each of which writes its shards of a checkpoint as it would for a large model."""
    checkpointer.ONE_FILE_BYTES["sharded"] = 0
    main([*FIT, *SHARDED_RUN])


def write_sequences():
    main([*SEQUENCE, "--tasks=[a]", "--trainer.default_root_dir=sequence"])
    shutil.copytree("sequence", "longer")
    main([*SEQUENCE, "--tasks=[a, b]", "--trainer.default_root_dir=longer"])
    keep_only("longer", "longer/sequence.json", "longer/model/*.safetensors")
    keep_only("sequence", "sequence/sequence.json", "sequence/config.yaml", "1-a/ewc.safetensors", "1-a/model/*")


def write_files():
    Path(FOLDER).mkdir()
    os.chdir(FOLDER)
    write_inputs()
    write_runs()
    write_sequences()
    shutil.copytree(Path(lit_ft.__file__).with_name("recipes"), "recipes")
    Path("signatures.json").write_text(json.dumps(signatures(), indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["sharded"]:
        write_sharded_run()
    else:
        write_files()
