"""Time a LoRA step of random models on one GPU, beside transformers with peft. It downloads nothing.

The peer gets flattened batches, FlashAttention, a bf16 base, fused AdamW and a bare loop. It is timed as it is, with
Liger's kernels if they are installed, and with compiled blocks. Every contender trains on the same tokens.
"""

import argparse
import gc
import importlib.util
import itertools
import math
import statistics
import tempfile
import time

import numpy as np
from common import print_table, report, run_in_child_process

LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "1B": {
        **LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {**LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {
        **LLAMA,
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}
# The length of the prefix that all examples share, then the range of lengths of the rest of a prompt and of an answer.
WORKLOADS = {"maths": (1, (40, 100), (60, 220)), "tools": (1000, (10, 30), (20, 40))}
TOKEN_IDS = 1000  # the data uses only the ids below this
END_TOKEN = 0
WARM_UP_STEPS = 3
# The peer splits a step into forward passes of up to about this size, which fit in 80 GB.
PEER_PASS_TOKENS = {"1B": 8192, "8B": 4608, "tiny": 8192}


def random_steps(workload, args):
    """Return a workload's steps, warm-up included. Each is a list of (prompt, answer) pairs of token ids."""
    prefix_length, prompt_lengths, answer_lengths = WORKLOADS[workload]
    rng = np.random.default_rng(0)
    shorten_by = 10 if args.models == ["tiny"] else 1

    def random_tokens(count):
        return rng.integers(1, TOKEN_IDS, max(1, count // shorten_by)).tolist()

    prefix = random_tokens(prefix_length)

    def random_example():
        prompt = random_tokens(rng.integers(*prompt_lengths))
        answer = random_tokens(rng.integers(*answer_lengths))
        return prefix + prompt, answer

    return [[random_example() for _ in range(args.batch_size)] for _ in range(WARM_UP_STEPS + args.steps)]


def count_tokens(step):
    """Return the number of tokens in a step's prompts and answers, with an end token for each answer."""
    return sum(len(prompt) + len(answer) + 1 for prompt, answer in step)


def random_model(name, device, **options):
    """Build one of `MODELS` on the device, with random weights in bf16."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**MODELS[name], max_position_embeddings=131072, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


class Stopwatch:
    """Notes when each step ends, and reports a workload's median step time once its steps are done."""

    def __init__(self, model_name, args):
        self.model_name = model_name
        self.args = args
        self.workloads = iter(WORKLOADS)
        self.step_ends = []

    def step_ended(self, **facts):
        """Note the time, and after a workload's last step report it with these facts and start on the next one."""
        import torch

        on_gpu = self.args.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())

        if on_gpu and len(self.step_ends) == WARM_UP_STEPS:
            torch.cuda.reset_peak_memory_stats()
        if len(self.step_ends) == WARM_UP_STEPS + self.args.steps:
            step_seconds = np.diff(self.step_ends[WARM_UP_STEPS - 1 :]).tolist()
            case = {"model": self.model_name, "workload": next(self.workloads), "contender": self.args.contender}
            report(**case, seconds=statistics.median(step_seconds), **facts)
            self.step_ends = []


def number_tokenizer():
    """Return a tokenizer that reads the word "17" as token 17, so that token ids can be given to lit-ft as text."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {"</s>": END_TOKEN} | {str(token): token for token in range(1, TOKEN_IDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, "</s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def run_lit_ft(name, steps, args):
    """Train the named model on the steps with lit-ft, and report the time of each workload."""
    from lightning import Callback, Trainer

    from lit_ft import CausalLM, FineTuneData

    stopwatch = Stopwatch(name, args)

    class Clock(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            stopwatch.step_ended(route=module.network.route.name)

    tokenizer = number_tokenizer()
    rows = [
        {"prompt": " ".join(map(str, prompt)), "completion": "".join(f" {token}" for token in answer)}
        for prompt, answer in itertools.chain(*steps)
    ]
    module = CausalLM(random_model(name, args.device), tokenizer=tokenizer, lora={"r": 16}, optim={"lr": 1e-5})
    options = {"accelerator": args.device, "devices": 1, "precision": "bf16-mixed"}
    with tempfile.TemporaryDirectory() as cache:
        data = FineTuneData(rows, batch_size=args.batch_size, shuffle=False, cache_dir=cache)
        Trainer(**options, max_epochs=1, barebones=True, callbacks=[Clock()]).fit(module, data)


def flash_attention(module, query, key, value, attention_mask, scaling, cu_seq_lens_q, max_length_q, **_):
    """Compute what `flash_attention_2` does, through the copy of that kernel that comes with torch.

    The inputs are `(1, heads, tokens, head_dim)`, and the output is `(1, tokens, heads, head_dim)`.
    """
    from torch.nn.attention.varlen import varlen_attn

    gqa_option = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}
    inputs = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q  # the keys' are the queries'
    causal = (-1, 0)
    output = varlen_attn(*inputs, *bounds, scale=scaling, window_size=causal, **gqa_option)
    return output[None], None


def peer_model(name, args):
    """Build the named model with peft's LoRA, and with Liger or compiled blocks if the contender has them."""
    import peft
    import torch
    import transformers

    transformers.AttentionInterface.register("varlen", flash_attention)
    model = random_model(name, args.device, attn_implementation="varlen" if args.device == "cuda" else "sdpa")
    if args.contender == "peft, Liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)

    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if args.contender == "peft, compiled":
        for block in model.model.layers:
            block.compile(dynamic=True)
        model.loss_function = torch.compile(model.loss_function, dynamic=True)
    return adapted.train()


def peer_example(prompt, answer):
    """Return the ids and labels of an example for transformers, which train the answer and the end token."""
    reply = [*answer, END_TOKEN]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def run_peer(name, steps, args):
    """Train the named model on the steps in a bare loop with peft, and report the time of each workload."""
    import torch
    import transformers
    from peft.helpers import disable_input_dtype_casting

    model = peer_model(name, args)
    stopwatch = Stopwatch(name, args)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-5, fused=True)
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)

    for step in steps:
        examples = [peer_example(prompt, answer) for prompt, answer in step]
        trained_tokens = sum(len(answer) + 1 for _, answer in step)
        passes = math.ceil(count_tokens(step) / PEER_PASS_TOKENS[name])
        for start in range(passes):
            batch = transformers.BatchEncoding(flatten(examples[start::passes])).to(args.device)
            with torch.autocast(args.device, torch.bfloat16), disable_input_dtype_casting(model):
                loss = model(**batch, num_items_in_batch=trained_tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.step_ended()


def available_contenders(device):
    """Return the names of the contenders that can run on this device with what is installed."""
    names = ["lit-ft", "peft"]
    if device == "cuda":
        if importlib.util.find_spec("liger_kernel") is not None:
            names.append("peft, Liger")
        names.append("peft, compiled")
    return names


def speedup(by_contender):
    """Return how many times as fast lit-ft is as the fastest peer, or None if either side was not run."""
    peer_seconds = [figures["seconds"] for name, figures in by_contender.items() if name != "lit-ft"]
    if not peer_seconds or "lit-ft" not in by_contender:
        return None
    return min(peer_seconds) / by_contender["lit-ft"]["seconds"]


def compare(args):
    """Run each contender in a child process, and return their seconds a step and peak GiB by model and workload."""
    options = ["--device", args.device, "--batch_size", args.batch_size, "--steps", args.steps]
    cases = {}
    for contender in args.contenders or available_contenders(args.device):
        for figures in run_in_child_process(__file__, *options, "--models", *args.models, "--contender", contender):
            case = (figures.pop("model"), figures.pop("workload"))
            cases.setdefault(case, {})[contender] = figures

    results = []
    for (model, workload), by_contender in cases.items():
        tokens = statistics.median(count_tokens(step) for step in random_steps(workload, args))
        results.append(
            {
                "model": model,
                "workload": workload,
                "tokens": int(tokens),
                "ratio": speedup(by_contender),
                "contenders": by_contender,
            }
        )
    return results


def print_results(results):
    """Print the results of `compare` as a table, with a column for each contender."""
    lines = []
    for result in results:
        cells = [result["model"], result["workload"], result["tokens"]]
        for figures in result["contenders"].values():
            cells.append(f"{figures['seconds'] * 1000:.0f} ({figures['peak_gib']:.1f})")
        cells.append(f"{result['ratio']:.2f}×" if result["ratio"] else "")
        lines.append(cells)

    print("Milliseconds a step (peak GiB)\n")
    print_table(["model", "workload", "tokens", *results[0]["contenders"], "against the fastest"], lines)


def parse_args(arguments=None):
    """Parse a list of arguments, or the command line if there is none."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1B", "8B"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, help="How many are timed, after three that are not.")
    parser.add_argument("--contenders", nargs="+", choices=["lit-ft", "peft", "peft, Liger", "peft, compiled"])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main():
    args = parse_args()
    if args.contender is None:
        print_results(compare(args))
        return

    run = run_lit_ft if args.contender == "lit-ft" else run_peer
    steps = [step for workload in WORKLOADS for step in random_steps(workload, args)]
    for name in args.models:
        run(name, steps, args)
        gc.collect()


if __name__ == "__main__":
    main()
