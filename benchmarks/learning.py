"""Train one LoRA epoch on banking77 through the CLI with default options, and repeat its predictions in plain peft."""

import json
import tempfile
from pathlib import Path

import torch
from common import DATA, MODEL, machine
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from lit_ft.cli import main as cli

TASK = DATA / "continual/banking77"


def fit_and_test(folder):
    """Train and test in `folder`, and return the predictions that were made in fp32."""
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1"]
    data = [f"--data.train={TASK}", f"--data.val={TASK}"]
    cli(["fit", *shared, f"--model.pretrained={MODEL}", "--model.lora.r=16", *data])

    # The second test uses the precision that peft is given, and its predictions replace the first's.
    for precision in ([], ["--trainer.precision=32-true"]):
        cli(["test", *shared, *precision, f"--model.pretrained={folder}/model", f"--data.test={TASK}"])
    return [json.loads(line) for line in Path(folder, "predictions/banking77.jsonl").read_text().splitlines()]


def peft_answers(adapter_folder, prompts):
    """Return the greedy answers that plain peft gives in fp32."""
    tokenizer = AutoTokenizer.from_pretrained(adapter_folder, padding_side="left", pad_token="<|endoftext|>")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter_folder, dtype=torch.float32)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=16, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        predictions = fit_and_test(folder)
        answers = peft_answers(f"{folder}/model", [row["prompt"] for row in predictions])

    same = sum(row["prediction"] == answer for row, answer in zip(predictions, answers, strict=True))
    print(f"{machine()}\nIn fp32, plain peft gives {same} of the {len(predictions)} predictions.")


if __name__ == "__main__":
    main()
