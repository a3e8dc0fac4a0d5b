"""Time one epoch on four workloads, beside the fastest peer set-up. With `--device cuda` that is TRL with packing.

Every contender gets the same tokens, eight examples a step and a process of its own, and turns alternate. The second
of two epochs is timed. TRL's defaults take several times as long, so they get one turn of one epoch.
"""

import argparse
import statistics
import sys
import tempfile
import time

import workloads
from common import MODEL, machine, print_table, report, run_in_child_process

BATCH_SIZE = 8
PEER_PASS_TOKENS = 512  # the flattened peer gets the micro-batch size that comes nearest to this
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def now():
    """Return the time in seconds, once the GPU has finished the work in its queue."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def run_lit_ft(args, pairs, folder):
    """Train with lit-ft, and report the last epoch's seconds, its tokens and its share of the matmul peak."""
    from lightning import Callback, Trainer

    from lit_ft import CausalLM, FineTuneData

    class Clock(Callback):
        """Keeps the batches and the duration of the latest epoch."""

        def on_train_epoch_start(self, trainer, module):
            self.batches = []
            self.start = now()

        def on_train_batch_start(self, trainer, module, batch, index):
            self.batches.append(batch)

        def on_train_epoch_end(self, trainer, module):
            self.seconds = now() - self.start

    clock = Clock()
    data = FineTuneData(pairs, batch_size=BATCH_SIZE, raw_prompts=True)
    lora = None if args.full else {"r": 16, "alpha": 32}
    model = CausalLM(args.model, lora=lora, optim={"lr": 1e-5}, generation={"max_new_tokens": 1})
    options = {"accelerator": args.device, "devices": 1, "max_epochs": 2, "precision": args.precision}
    trainer = Trainer(**options, default_root_dir=folder, enable_checkpointing=False, logger=False, callbacks=[clock])
    trainer.fit(model, data)

    flops = sum(needed_flops(model, batch) for batch in clock.batches)
    share = flops / clock.seconds / matmul_peak(args)
    report(seconds=clock.seconds, tokens=int(data.sets["train"][0].lengths.sum()), share=share)


def flops_per_token(module, experts_per_token):
    """Return the FLOPs that one token costs in the weight matrices of a module, forward and backward."""
    flops = 0
    for parameter in module.parameters():
        if parameter.ndim < 2:
            continue
        is_fused_experts = parameter.ndim > 2
        used_weights = experts_per_token * parameter[0].numel() if is_fused_experts else parameter.numel()
        matmuls = 3 if parameter.requires_grad else 2  # forward, the input's gradient, and a trained weight's
        flops += 2 * matmuls * used_weights
    return flops


def needed_flops(module, batch):
    """Return the FLOPs of the matmuls that a batch's loss needs, with each shared prefix counted once."""
    from lit_ft.compute.tree import build_tree, token_keys

    network = module.network
    config = network.config
    blocks = network.blocks()

    # A sequence is needed only as far as the last position that predicts a trained token.
    trained = batch.labels[:, 1:] != -100  # (sequences, positions)
    needed_lengths = trained.shape[1] - trained.flip(1).int().argmax(1)
    tree = build_tree(token_keys(batch.inputs), needed_lengths.numpy())

    experts_per_token = getattr(config, "num_experts_per_tok", 0)
    block_flops = len(tree) * sum(flops_per_token(block, experts_per_token) for block in blocks)
    head_flops = int(trained.sum()) * flops_per_token(network.model.get_output_embeddings(), experts_per_token)

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_blocks = sum(getattr(block, "self_attn", None) is not None for block in blocks)
    query_key_pairs = int((tree.depth + 1).sum())
    attention_matmuls = 6  # two forward and four backward
    attention_flops = 2 * attention_matmuls * config.num_attention_heads * head_dim * attention_blocks * query_key_pairs

    return block_flops + attention_flops + head_flops


def matmul_peak(args):
    """Return the FLOPs a second of the fastest of ten large square matmuls, on the device and in the precision."""
    import torch

    size = 2048 if args.device == "cpu" else 8192
    matrix = torch.randn(size, size, device=args.device, dtype=torch.bfloat16 if args.bf16 else torch.float32)
    seconds = []
    for _ in range(10):
        start = now()
        matrix @ matrix
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def peer_clock():
    """Return a callback for transformers' trainers whose `seconds` is the duration of the latest epoch."""
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            self.start = now()

        def on_epoch_end(self, *args, **kwargs):
            self.seconds = now() - self.start

    return Clock()


def peer_model(args, **options):
    """Load the model for a peer. Weights that are trained are in fp32, as they are in lit-ft."""
    import torch
    import transformers

    dtype = torch.bfloat16 if args.bf16 and not args.full else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_cache=False, **options)


def peer_options(args, folder, **overrides):
    """Return the training arguments that all peers share, with `overrides` on top."""
    shared = {"learning_rate": 1e-5, "bf16": args.bf16, "use_cpu": args.device == "cpu", "save_strategy": "no"}
    return {"output_dir": folder, "report_to": "none", **shared, **overrides}


def tokenize_pairs(tokenizer, pairs):
    """Return the ids and labels of each pair, which train the completion and the end token."""
    examples = []
    for pair in pairs:
        prompt = tokenizer.encode(pair["prompt"])
        reply = [*tokenizer.encode(pair["completion"]), tokenizer.eos_token_id]
        examples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return examples


def run_flattened(args, pairs, folder):
    """Train with transformers' `Trainer` on batches without padding, and report the last epoch's seconds."""
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    from lit_ft.models.lora import linear_layers

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    examples = tokenize_pairs(tokenizer, pairs)
    mean_length = statistics.mean(len(example["input_ids"]) for example in examples)
    micro_batch = min((1, 2, 4, 8), key=lambda size: abs(size * mean_length - PEER_PASS_TOKENS))
    batching = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH_SIZE // micro_batch}

    model = peer_model(args)
    if not args.full:  # on the layers that lit-ft adapts; peft's `all-linear` would take in the experts
        model = get_peft_model(model, LoraConfig(**{**LORA, "target_modules": linear_layers(model)}))

    collator = transformers.DataCollatorWithFlattening()
    if any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules()):
        # A convolution would carry each flattened sequence into the next, so these models get padded batches.
        tokenizer.pad_token = tokenizer.eos_token
        batching["train_sampling_strategy"] = "group_by_length"
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)

    clock = peer_clock()
    options = peer_options(args, folder, num_train_epochs=2, max_grad_norm=0, **batching)
    arguments = transformers.TrainingArguments(**options)
    transformers.Trainer(model, arguments, collator, examples, callbacks=[clock]).train()
    report(seconds=clock.seconds)


def run_trl(args, pairs, folder, model=None, **options):
    """Train with TRL's `SFTTrainer`, at its defaults but for `options`, and report the last epoch's seconds."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    # Its default length of 1,024 would cut the replies off the tools workload.
    options = {"num_train_epochs": 1, "per_device_train_batch_size": BATCH_SIZE, "max_length": 2048, **options}
    clock = peer_clock()
    lora = None if args.full else LoraConfig(**LORA)
    arguments = SFTConfig(**peer_options(args, folder, **options))
    examples = Dataset.from_list(pairs)
    SFTTrainer(model or args.model, arguments, train_dataset=examples, peft_config=lora, callbacks=[clock]).train()
    report(seconds=clock.seconds)


def run_trl_packed(args, pairs, folder):
    """Train with TRL with packing and without gradient checkpointing, and report the last epoch's seconds."""
    options = {
        "packing": True,
        "gradient_checkpointing": False,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 1,
    }
    run_trl(args, pairs, folder, peer_model(args, attn_implementation=args.attention), **options)


CONTENDERS = {
    "lit-ft": run_lit_ft,
    "transformers, flattened": run_flattened,
    "TRL, packed": run_trl_packed,
    "TRL, defaults": run_trl,
}


def take_turns(workload, peer, precision, args):
    """Run lit-ft and the peer in turns, each turn in a child process, and return every contender's list of results."""
    turns = ["lit-ft", peer] * args.turns
    if not args.no_trl:
        turns.append("TRL, defaults")

    results = {}
    for name in turns:
        options = ["--contender", name, "--workloads", workload, "--precision", precision, "--model", args.model]
        results.setdefault(name, []).extend(run_in_child_process(__file__, *sys.argv[1:], *options))
    return results


def compare(args):
    """Time every workload, and print a table of the median seconds and of lit-ft's speed against the peer's."""
    from lit_ft.cli.parser import default_precision

    precision = args.precision or default_precision(args.device)
    peer = "transformers, flattened" if args.device == "cpu" else "TRL, packed"
    lines = []
    ratios = []
    for workload in args.workloads:
        results = take_turns(workload, peer, precision, args)
        seconds = {}
        cells = []
        for name, runs in results.items():
            seconds[name] = statistics.median(run["seconds"] for run in runs)
            peak_gib = max(run["peak_gib"] for run in runs)
            cells.append(f"{seconds[name]:.1f} ({peak_gib:.1f})")

        ratio = seconds[peer] / seconds["lit-ft"]
        ratios.append(ratio)
        tokens = results["lit-ft"][0]["tokens"]
        share_of_peak = statistics.median(run["share"] for run in results["lit-ft"])
        lines.append([workload, f"{tokens:,}", *cells, f"{ratio:.1f}×", f"{share_of_peak:.0%}"])

    print(f"Seconds (peak GiB) in {precision} on {machine(args.device)}\n")
    print_table(["workload", "tokens", *results, "ratio", "of the matmul peak"], lines)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.1f}×")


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
    parser.add_argument("--share", type=float, default=1, help="The share of each workload's rows to train on.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--no-trl", action="store_true", help="Leave out TRL's defaults.")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if args.contender:
            args.bf16 = args.precision == "bf16-mixed"
            pairs = workloads.pairs(args.workloads[0], args.share)
            CONTENDERS[args.contender](args, pairs, folder)
        else:
            if args.model in workloads.RANDOM_MODELS:
                args.model = workloads.random_model(args.model, folder)
            compare(args)


if __name__ == "__main__":
    main()
