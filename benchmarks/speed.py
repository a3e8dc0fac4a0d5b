"""One epoch on four workloads, beside the fastest peer set-up. With `--device cuda` the peer is TRL with packing.

Every contender gets the same tokens, eight examples a step and a process of its own, and turns alternate. The second
of two epochs is timed. TRL's defaults take several times as long, so they get one turn of one epoch.
"""

import argparse
import statistics
import sys
import tempfile
import time

import workloads
from common import MODEL, in_own_process, machine, print_table, report

STEP = 8
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def now():
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def run_lit_ft(given, pairs, folder):
    from lightning import Callback, Trainer

    from lit_ft import CausalLM, FineTuneData

    class Clock(Callback):
        def on_train_epoch_start(self, trainer, module):
            self.batches, self.start = [], now()

        def on_train_batch_start(self, trainer, module, batch, index):
            self.batches.append(batch)

        def on_train_epoch_end(self, trainer, module):
            self.seconds = now() - self.start

    clock, data = Clock(), FineTuneData(pairs, batch_size=STEP, raw_prompts=True)
    lora = None if given.full else {"r": 16, "alpha": 32}
    model = CausalLM(given.model, lora=lora, optim={"lr": 1e-5}, generation={"max_new_tokens": 1})
    options = {"accelerator": given.device, "devices": 1, "max_epochs": 2, "precision": given.precision}
    Trainer(**options, default_root_dir=folder, enable_checkpointing=False, logger=False, callbacks=[clock]).fit(
        model, data
    )
    operations = sum(needed_operations(model, batch) for batch in clock.batches)
    share = operations / clock.seconds / matmul_peak(given)
    report(seconds=clock.seconds, tokens=int(data.sets["train"][0].lengths.sum()), share=share)


def needed_operations(module, batch):
    """Of the matmuls that a step's loss needs, with each shared prefix once."""
    from lit_ft.compute.tree import build_tree, keys_of

    def cost(part):  # forward, the input's gradient, and the weight's if it is trained
        chosen = getattr(config, "num_experts_per_tok", 0)
        used = {p: p.numel() if p.ndim == 2 else chosen * p[0].numel() for p in part.parameters() if p.ndim > 1}
        return sum((4 + 2 * p.requires_grad) * size for p, size in used.items())

    network, trained = module.network, batch.labels[:, 1:] != -100
    tree = build_tree(keys_of(batch.inputs), (trained.shape[1] - trained.flip(1).int().argmax(1)).numpy())
    config, blocks = network.config, network.blocks()
    width = config.num_attention_heads * (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    attending = sum(getattr(block, "self_attn", None) is not None for block in blocks)
    attention = 12 * width * attending * int((tree.depth + 1).sum())
    return (
        len(tree) * sum(map(cost, blocks))
        + attention
        + int(trained.sum()) * cost(network.model.get_output_embeddings())
    )


def matmul_peak(given):
    import torch

    size, times = 2048 if given.device == "cpu" else 8192, []
    matrix = torch.randn(size, size, device=given.device, dtype=torch.bfloat16 if given.bf16 else torch.float32)
    for _ in range(10):
        start = now()
        matrix @ matrix
        times.append(now() - start)
    return 2 * size**3 / min(times)


def peer_clock():
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            self.start = now()

        def on_epoch_end(self, *args, **kwargs):
            self.seconds = now() - self.start

    return Clock()


def peer_model(given, **options):
    """Trained weights are fp32, as ours are."""
    import torch
    import transformers

    dtype = torch.bfloat16 if given.bf16 and not given.full else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype, use_cache=False, **options)


def peer_options(given, folder, **more):
    shared = {"learning_rate": 1e-5, "bf16": given.bf16, "use_cpu": given.device == "cpu", "save_strategy": "no"}
    return {"output_dir": folder, "report_to": "none", **shared, **more}


def run_flattened(given, pairs, folder):
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    from lit_ft.models.lora import linear_layers

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(given.model), []
    for pair in pairs:
        prompt, reply = (
            tokenizer.encode(pair["prompt"]),
            [*tokenizer.encode(pair["completion"]), tokenizer.eos_token_id],
        )
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    mean = statistics.mean(len(example["input_ids"]) for example in examples)
    micro_batch = min((1, 2, 4, 8), key=lambda size: abs(size * mean - 512))
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": STEP // micro_batch}
    model = peer_model(given)
    if not given.full:  # on the layers that lit-ft adapts; peft's `all-linear` would take in the experts
        model = get_peft_model(model, LoraConfig(**{**LORA, "target_modules": linear_layers(model)}))
    clock, collator = peer_clock(), transformers.DataCollatorWithFlattening()
    if any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules()):  # a flat row would leak through them
        tokenizer.pad_token, sizes["train_sampling_strategy"] = tokenizer.eos_token, "group_by_length"
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    arguments = transformers.TrainingArguments(
        **peer_options(given, folder, num_train_epochs=2, max_grad_norm=0, **sizes)
    )
    transformers.Trainer(model, arguments, collator, examples, callbacks=[clock]).train()
    report(seconds=clock.seconds)


def run_trl(given, pairs, folder, model=None, **options):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    # Its default length of 1,024 would cut the replies off the tools workload.
    options = {"num_train_epochs": 1, "per_device_train_batch_size": STEP, "max_length": 2048, **options}
    clock, lora = peer_clock(), None if given.full else LoraConfig(**LORA)
    arguments, examples = SFTConfig(**peer_options(given, folder, **options)), Dataset.from_list(pairs)
    SFTTrainer(model or given.model, arguments, train_dataset=examples, peft_config=lora, callbacks=[clock]).train()
    report(seconds=clock.seconds)


def run_trl_packed(given, pairs, folder):
    options = {
        "packing": True,
        "gradient_checkpointing": False,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 1,
    }
    run_trl(given, pairs, folder, peer_model(given, attn_implementation=given.attention), **options)


CONTENDERS = {
    "lit-ft": run_lit_ft,
    "transformers, flattened": run_flattened,
    "TRL, packed": run_trl_packed,
    "TRL, defaults": run_trl,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=workloads.NAMES, choices=workloads.NAMES + workloads.UNTUNED)
    parser.add_argument(
        "--model", default=MODEL, help=f"A Hub id, a folder, or random: {list(workloads.RANDOM_MODELS)}."
    )
    parser.add_argument("--full", action="store_true", help="Train every weight, not LoRA.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"])
    parser.add_argument("--attention", default="sdpa", help="For TRL with packing; flash_attention_2 if you have it.")
    parser.add_argument("--share", type=float, default=1, help="Of each workload's rows.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--no-trl", action="store_true", help="Leave out TRL's defaults.")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if given.contender:
            given.bf16 = given.precision == "bf16-mixed"
            CONTENDERS[given.contender](given, workloads.pairs(given.workloads[0], given.share), folder)
        else:
            if given.model in workloads.RANDOM_MODELS:
                given.model = workloads.random_model(given.model, folder)
            compare(given)


def compare(given):
    from lit_ft.cli.parser import default_precision

    precision, lines, ratios = given.precision or default_precision(given.device), [], []
    peer = "transformers, flattened" if given.device == "cpu" else "TRL, packed"
    for workload in given.workloads:
        results = {}
        for name in ["lit-ft", peer] * given.turns + ["TRL, defaults"] * (not given.no_trl):
            options = ["--contender", name, "--workloads", workload, "--precision", precision, "--model", given.model]
            results.setdefault(name, []).extend(in_own_process(__file__, *sys.argv[1:], *options))
        seconds = {name: statistics.median(run["seconds"] for run in runs) for name, runs in results.items()}
        cells = [f"{seconds[name]:.1f} ({max(run['peak_gib'] for run in runs):.1f})" for name, runs in results.items()]
        ratios.append(seconds[peer] / seconds["lit-ft"])
        share = statistics.median(run["share"] for run in results["lit-ft"])
        lines.append([workload, f"{results['lit-ft'][0]['tokens']:,}", *cells, f"{ratios[-1]:.1f}×", f"{share:.0%}"])
    print(f"Seconds (peak GiB) in {precision} on {machine(given.device)}\n")
    print_table(["workload", "tokens", *results, "ratio", "of the matmul peak"], lines)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
