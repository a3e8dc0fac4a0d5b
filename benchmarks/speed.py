"""One LoRA epoch of SmolLM2-135M on four workloads, beside the fastest peer set-up.

Every contender gets the same tokens, eight examples a step and a process of its own, and turns alternate. The second
of two epochs is timed. TRL's defaults take several times as long, so they get one turn of one epoch.
"""

import argparse
import json
import statistics
import tempfile
import time

from common import MODEL, in_own_process, machine, print_table, report, rows

STEP = 8
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def pairs(workload):
    if workload == "maths":
        found = [(row["question"] + "\n", row["answer"]) for row in rows("gsm8k/train.jsonl", 48)]
    elif workload == "instructions":
        tasks = rows("instructions/user_oriented_instructions.jsonl", 48)
        found = [(f"{t['instruction']}\n{t['instances'][0]['input']}\n", t["instances"][0]["output"]) for t in tasks]
    elif workload == "labels":
        found = [(row["prompt"], " " + row["completion"]) for row in rows("continual/banking77/train.jsonl", 192)]
    else:
        found = []
        for row in rows("chat/drone_training.jsonl", 16):
            system, user, reply = row["messages"]
            prompt = f"{system['content']}\n{json.dumps(row['tools'])}\n{user['content']}\n"
            found.append((prompt, json.dumps(reply["tool_calls"][0]["function"])))
    return [{"prompt": prompt, "completion": completion} for prompt, completion in found]


def run_lit_ft(workload, bf16, folder):
    from lightning import Callback, Trainer

    from lit_ft import CausalLM, FineTuneData

    class Clock(Callback):
        def on_train_epoch_start(self, trainer, module):
            self.start = time.perf_counter()

        def on_train_epoch_end(self, trainer, module):
            self.seconds = time.perf_counter() - self.start

    clock, data = Clock(), FineTuneData(pairs(workload), batch_size=STEP)
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=2,
        precision="bf16-mixed" if bf16 else "32-true",
        default_root_dir=folder,
        enable_checkpointing=False,
        logger=False,
        callbacks=[clock],
    )
    trainer.fit(CausalLM(MODEL, lora={"r": 16, "alpha": 32}, optim={"lr": 1e-4}), data)
    report(seconds=clock.seconds, tokens=int(data.sets["train"][0].lengths.sum()))


def peer_clock():
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            self.start = time.perf_counter()

        def on_epoch_end(self, *args, **kwargs):
            self.seconds = time.perf_counter() - self.start

    return Clock()


def run_flattened(workload, bf16, folder):
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    examples = []
    for pair in pairs(workload):
        prompt, reply = (
            tokenizer.encode(pair["prompt"]),
            [*tokenizer.encode(pair["completion"]), tokenizer.eos_token_id],
        )
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    tokens = sum(len(example["input_ids"]) for example in examples)
    micro_batch = min((1, 2, 4, 8), key=lambda size: abs(size * tokens / len(examples) - 512))
    dtype = torch.bfloat16 if bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=STEP // micro_batch,
        learning_rate=1e-4,
        max_grad_norm=0,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    clock, collator = peer_clock(), transformers.DataCollatorWithFlattening()
    model = get_peft_model(model, LoraConfig(**LORA))
    transformers.Trainer(model, arguments, collator, examples, callbacks=[clock]).train()
    report(seconds=clock.seconds, tokens=tokens)


def run_trl(workload, bf16, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=STEP,
        max_length=2048,  # its default of 1,024 would cut the replies off the tools workload
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    clock, examples = peer_clock(), Dataset.from_list(pairs(workload))
    SFTTrainer(MODEL, arguments, train_dataset=examples, peft_config=LoraConfig(**LORA), callbacks=[clock]).train()
    report(seconds=clock.seconds)


CONTENDERS = {"lit-ft": run_lit_ft, "flattened": run_flattened, "trl": run_trl}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["maths", "instructions", "labels", "tools"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--no-trl", action="store_true")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--bf16", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contender:
        with tempfile.TemporaryDirectory() as folder:
            CONTENDERS[given.contender](given.workloads[0], given.bf16 == "True", folder)
        return

    hardware, lines, ratios = machine(), [], []
    for workload in given.workloads:
        results = {name: [] for name in CONTENDERS}
        for name in ["lit-ft", "flattened"] * given.turns + ["trl"] * (not given.no_trl):
            options = ["--contender", name, "--workloads", workload, "--bf16", "bf16" in hardware]
            results[name] += in_own_process(__file__, *options)
        seconds = {name: statistics.median(run["seconds"] for run in runs) for name, runs in results.items() if runs}
        cells = [
            f"{seconds[name]:.1f} ({max(run['peak_gib'] for run in runs):.1f})" if runs else ""
            for name, runs in results.items()
        ]
        ratios.append(seconds["flattened"] / seconds["lit-ft"])
        lines.append([workload, f"{results['lit-ft'][0]['tokens']:,}", *cells, f"{ratios[-1]:.1f}×"])
    print(f"Seconds (peak GiB) on {hardware}\n")
    print_table(
        ["workload", "tokens", "lit-ft", "transformers, flattened", "TRL, defaults", "against flattened"], lines
    )
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
