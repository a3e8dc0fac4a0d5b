"""`predict` on answers of up to 256 tokens, beside `generate` in batches and transformers' continuous batching.

The chat model answers the prompts of Self-Instruct greedily, so the lengths are its own.
"""

import argparse
import statistics
import sys
import time

import workloads
from common import MODEL, machine, print_table, report, run_in_child_process


def run_lit_ft(arguments, prompts):
    """Return the time at which `predict` began, and the tokens of its answers."""
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    module = CausalLM(arguments.model, generation={"max_new_tokens": arguments.tokens})
    module.never_train()  # as `lit-ft predict` does
    trainer = Trainer(accelerator=arguments.device, devices=1, precision=arguments.precision, barebones=True)
    trainer.validate(module, FineTuneData(val=[{"text": "This loads the model."}]), verbose=False)
    data = FineTuneData(predict=[{"messages": messages} for messages in prompts])
    start = time.perf_counter()
    return start, [row.token_ids for batch in trainer.predict(module, data) for row in batch]


def run_peer(arguments, prompts):
    """Return the time at which transformers began to generate, and its answers without their end tokens."""
    import torch
    import transformers

    dtype = torch.float32 if arguments.precision == "32-true" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(arguments.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    end = tokenizer.eos_token_id
    config = transformers.GenerationConfig(max_new_tokens=arguments.tokens, eos_token_id=end, pad_token_id=end)

    start = time.perf_counter()
    generated = {}
    if arguments.contender == "continuous batching":
        sizes = {"num_blocks": 256, "max_batch_tokens": 512} if arguments.device == "cpu" else {}
        outputs = model.generate_batch(ids, config, transformers.ContinuousBatchingConfig(**sizes))
        answers = {tuple(output.prompt_ids): output.generated_tokens for output in outputs.values()}
        generated = {index: answers[tuple(prompt)] for index, prompt in enumerate(ids)}
    else:
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for first in range(0, len(ids), arguments.batch_size):
            indices = order[first : first + arguments.batch_size]
            batch = tokenizer.pad({"input_ids": [ids[index] for index in indices]}, return_tensors="pt").to(
                arguments.device
            )
            with torch.inference_mode():
                output = model.generate(**batch, generation_config=config)
            generated |= zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True)
    return start, [generated[index][: [*generated[index], end].index(end)] for index in range(len(ids))]


def main():
    """Run each contender in a process of its own, and print their times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{MODEL}-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"])
    parser.add_argument("--tokens", type=int, default=256, help="The most that an answer may have.")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--batch_size", type=int, default=32, help="Of `generate`, whose prompts are sorted by length.")
    parser.add_argument("--contenders", nargs="+", default=["lit-ft", "generate", "continuous batching"])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        pairs = workloads.pairs("instructions", arguments.rows / 48)
        prompts = [[{"role": "user", "content": pair["prompt"].strip()}] for pair in pairs]
        start, answers = (run_lit_ft if arguments.contender == "lit-ft" else run_peer)(arguments, prompts)
        report(seconds=time.perf_counter() - start, answers=answers)
        return
    from lit_ft.cli.parser import default_precision

    precision = arguments.precision or default_precision(arguments.device)
    options = [*sys.argv[1:], "--precision", precision]
    results = {name: run_in_child_process(__file__, *options, "--contender", name)[0] for name in arguments.contenders}

    first = results[arguments.contenders[0]]
    lines = []
    for name, result in results.items():
        same = sum(a == b for a, b in zip(result["answers"], first["answers"], strict=True))
        ratio = result["seconds"] / first["seconds"]
        lines.append([name, f"{result['seconds']:.1f} ({result['peak_gib']:.1f})", f"{ratio:.1f}×", same])
    lengths = [len(ids) for ids in first["answers"]]
    print(
        f"{len(lengths)} answers of {min(lengths)} to {max(lengths)} tokens, {statistics.mean(lengths):.0f} on average"
    )
    print(f"In {precision} on {machine(arguments.device)}\n")
    print_table(["contender", "seconds (peak GiB)", "against the first", "equal answers"], lines)


if __name__ == "__main__":
    main()
