"""One LoRA epoch on banking77 through the CLI, with default options, and its predictions again in plain peft."""

import json
import tempfile
from pathlib import Path

import torch
from common import DATA, MODEL, machine
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from lit_ft.cli import main as cli

TASK = DATA / "continual/banking77"

with tempfile.TemporaryDirectory() as folder:
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1"]
    cli(
        [
            "fit",
            *shared,
            f"--model.pretrained={MODEL}",
            "--model.lora.r=16",
            f"--data.train={TASK}",
            f"--data.val={TASK}",
        ]
    )
    for precision in ([], ["--trainer.precision=32-true"]):  # the default, then the one that peft is given below
        cli(["test", *shared, *precision, f"--model.pretrained={folder}/model", f"--data.test={TASK}"])
    ours = [json.loads(line) for line in Path(folder, "predictions/banking77.jsonl").read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(f"{folder}/model", padding_side="left", pad_token="<|endoftext|>")
    model = AutoPeftModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
    prompts = tokenizer([row["prompt"] for row in ours], padding=True, return_tensors="pt")
    output = model.generate(**prompts, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    theirs = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)

same = sum(row["prediction"] == text for row, text in zip(ours, theirs, strict=True))
print(f"{machine()}\nIn fp32, plain peft gives {same} of the {len(ours)} predictions.")
