"""A LoRA step of random models on one GPU, beside transformers with peft. It downloads nothing.

The peer gets flattened batches, FlashAttention, a bf16 base, fused AdamW and a bare loop. It is timed as it is, with
Liger's kernels if they are installed, and with compiled blocks. Every contender trains on the same tokens.
"""

import argparse
import gc
import importlib.util
import itertools
import statistics
import tempfile
import time

import numpy as np
from common import in_own_process, print_table, report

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
    "tiny": {**LLAMA, "vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
}
# The tokens that all examples share, then the range of a prompt's own and of an answer's.
WORKLOADS = {"maths": (1, (40, 100), (60, 220)), "tools": (1000, (10, 30), (20, 40))}
WORDS, WARM_UP, PEER_TOKENS = 1000, 3, 8192


def steps_of(workload, given):
    """Each step is a list of prompts and answers, as token ids."""
    (shared, *ranges), random = WORKLOADS[workload], np.random.default_rng(0)
    scale = 10 if given.models == ["tiny"] else 1

    def words(count):
        return random.integers(1, WORDS, max(1, count // scale)).tolist()

    prefix = words(shared)

    def example():
        prompt, answer = (words(random.integers(*bounds)) for bounds in ranges)
        return prefix + prompt, answer

    return [[example() for _ in range(given.batch_size)] for _ in range(WARM_UP + given.steps)]


def random_model(name, device, **options):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**MODELS[name], max_position_embeddings=131072, use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)


class Stopwatch:
    """Takes the end of each step, and reports each workload once its steps are done."""

    def __init__(self, model, given):
        self.model, self.given, self.workloads, self.ends = model, given, iter(WORKLOADS), []

    def step_ended(self):
        import torch

        on_gpu = self.given.device == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if on_gpu and len(self.ends) == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        if len(self.ends) == WARM_UP + self.given.steps:
            seconds = statistics.median(np.diff(self.ends[WARM_UP - 1 :]).tolist())
            report(model=self.model, workload=next(self.workloads), seconds=seconds)
            self.ends = []


def run_lit_ft(name, steps, given):
    import transformers
    from lightning import Callback, Trainer
    from tokenizers import Tokenizer, models, pre_tokenizers

    from lit_ft import CausalLM, FineTuneData

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            stopwatch.step_ended()

    backend = Tokenizer(models.WordLevel({"</s>": 0, **{str(word): word for word in range(1, WORDS)}}, "</s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    rows = [
        {"prompt": " ".join(map(str, prompt)), "completion": "".join(f" {word}" for word in answer)}
        for prompt, answer in itertools.chain(*steps)
    ]
    module = CausalLM(random_model(name, given.device), tokenizer=tokenizer, lora={"r": 16}, optim={"lr": 1e-5})
    stopwatch, options = Stopwatch(name, given), {"accelerator": given.device, "devices": 1, "precision": "bf16-mixed"}
    with tempfile.TemporaryDirectory() as cache:
        data = FineTuneData(rows, batch_size=given.batch_size, shuffle=False, cache_dir=cache)
        Trainer(**options, max_epochs=1, barebones=True, callbacks=[Clock()]).fit(module, data)


def flash_attention(module, query, key, value, attention_mask, scaling, cu_seq_lens_q, max_length_q, **_):
    """What `flash_attention_2` computes, through the copy of that kernel that comes with torch."""
    from torch.nn.attention.varlen import varlen_attn

    grouped = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}
    parts = (part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value))
    bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return varlen_attn(*parts, *bounds, scale=scaling, window_size=(-1, 0), **grouped)[None], None


def peer_model(name, given):
    import peft
    import torch
    import transformers

    transformers.AttentionInterface.register("varlen", flash_attention)
    model = random_model(name, given.device, attn_implementation="varlen" if given.device == "cuda" else "sdpa")
    if given.contender == "peft, Liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if given.contender == "peft, compiled":
        for block in model.model.layers:
            block.compile(dynamic=True)
        model.loss_function = torch.compile(model.loss_function, dynamic=True)
    return adapted.train()


def run_peer(name, steps, given):
    import torch
    import transformers
    from peft.helpers import disable_input_dtype_casting

    model, stopwatch = peer_model(name, given), Stopwatch(name, given)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for step in steps:
        examples = [{"input_ids": [*p, *a, 0], "labels": [*[-100] * len(p), *a, 0]} for p, a in step]
        trained = sum(len(answer) + 1 for _, answer in step)
        passes = -(-sum(len(example["input_ids"]) for example in examples) // PEER_TOKENS)
        for start in range(passes):
            batch = transformers.BatchEncoding(flatten(examples[start::passes])).to(given.device)
            with torch.autocast(given.device, torch.bfloat16), disable_input_dtype_casting(model):
                loss = model(**batch, num_items_in_batch=trained).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stopwatch.step_ended()


def contenders(device):
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    return ["lit-ft", "peft", *(["peft, Liger"] * has_liger + ["peft, compiled"]) * (device == "cuda")]


def compare(given):
    """For each model and workload, every contender's seconds a step and peak GiB."""
    options = ["--device", given.device, "--batch_size", given.batch_size, "--steps", given.steps]
    cases = {}
    for contender in given.contenders or contenders(given.device):
        for result in in_own_process(__file__, *options, "--models", *given.models, "--contender", contender):
            cases.setdefault((result.pop("model"), result.pop("workload")), {})[contender] = result
    results = []
    for (model, workload), own in cases.items():
        tokens = statistics.median(sum(len(p) + len(a) + 1 for p, a in step) for step in steps_of(workload, given))
        peers = [result["seconds"] for name, result in own.items() if name != "lit-ft"]
        ratio = min(peers) / own["lit-ft"]["seconds"] if peers and "lit-ft" in own else None
        results.append({"model": model, "workload": workload, "tokens": int(tokens), "ratio": ratio, "contenders": own})
    return results


def print_results(results):
    lines = [
        [
            *(result[name] for name in ("model", "workload", "tokens")),
            *(f"{own['seconds'] * 1000:.0f} ({own['peak_gib']:.1f})" for own in result["contenders"].values()),
            f"{result['ratio']:.2f}×" if result["ratio"] else "",
        ]
        for result in results
    ]
    print("Milliseconds a step (peak GiB)\n")
    print_table(["model", "workload", "tokens", *results[0]["contenders"], "against the fastest"], lines)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1B", "8B"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4, help="How many are timed, after three that are not.")
    parser.add_argument("--contenders", nargs="+", choices=["lit-ft", "peft", "peft, Liger", "peft, compiled"])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main():
    given = parse()
    if given.contender is None:
        print_results(compare(given))
        return
    steps = [step for workload in WORKLOADS for step in steps_of(workload, given)]
    for name in given.models:
        (run_lit_ft if given.contender == "lit-ft" else run_peer)(name, steps, given)
        gc.collect()


if __name__ == "__main__":
    main()
