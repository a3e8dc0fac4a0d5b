"""`predict` on answers of up to 256 tokens, beside `generate` in batches and transformers' continuous batching.

The chat model answers the prompts of Self-Instruct greedily, so the lengths are its own.
"""

import argparse
import statistics
import sys
import time

import workloads
from common import MODEL, in_own_process, machine, print_table, report


def run_lit_ft(given, prompts):
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    module = CausalLM(given.model, generation={"max_new_tokens": given.tokens})
    module.builder.never_train()  # as `lit-ft predict` does
    trainer = Trainer(accelerator=given.device, devices=1, precision=given.precision, barebones=True)
    trainer.validate(module, FineTuneData(val=[{"text": "This loads the model."}]), verbose=False)
    data, start = FineTuneData(predict=[{"messages": messages} for messages in prompts]), time.perf_counter()
    return start, [row.token_ids for batch in trainer.predict(module, data) for row in batch]


def run_peer(given, prompts):
    import torch
    import transformers

    dtype = torch.float32 if given.precision == "32-true" else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).to(given.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model, padding_side="left")
    ids, end = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"], tokenizer.eos_token_id
    config = transformers.GenerationConfig(max_new_tokens=given.tokens, eos_token_id=end, pad_token_id=end)
    start, found = time.perf_counter(), {}
    if given.contender == "continuous batching":
        sizes = {"num_blocks": 256, "max_batch_tokens": 512} if given.device == "cpu" else {}
        outputs = model.generate_batch(ids, config, transformers.ContinuousBatchingConfig(**sizes))
        answers = {tuple(one.prompt_ids): one.generated_tokens for one in outputs.values()}
        found = {at: answers[tuple(own)] for at, own in enumerate(ids)}
    else:
        order = sorted(range(len(ids)), key=lambda at: len(ids[at]))
        for own in (order[first : first + given.batch_size] for first in range(0, len(ids), given.batch_size)):
            batch = tokenizer.pad({"input_ids": [ids[at] for at in own]}, return_tensors="pt").to(given.device)
            with torch.inference_mode():
                output = model.generate(**batch, generation_config=config)
            found |= zip(own, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True)
    return start, [found[at][: [*found[at], end].index(end)] for at in range(len(ids))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{MODEL}-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"])
    parser.add_argument("--tokens", type=int, default=256, help="The most that an answer may have.")
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--batch_size", type=int, default=32, help="Of `generate`, whose prompts are sorted by length.")
    parser.add_argument("--contenders", nargs="+", default=["lit-ft", "generate", "continuous batching"])
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contender:
        pairs = workloads.pairs("instructions", given.rows / 48)
        prompts = [[{"role": "user", "content": pair["prompt"].strip()}] for pair in pairs]
        start, answers = (run_lit_ft if given.contender == "lit-ft" else run_peer)(given, prompts)
        report(seconds=time.perf_counter() - start, answers=answers)
        return
    from lit_ft.cli.parser import default_precision

    options = [*sys.argv[1:], "--precision", precision := given.precision or default_precision(given.device)]
    results = {name: in_own_process(__file__, *options, "--contender", name)[0] for name in given.contenders}
    first, lines = results[given.contenders[0]], []
    for name, one in results.items():
        same = sum(a == b for a, b in zip(one["answers"], first["answers"], strict=True))
        ratio = one["seconds"] / first["seconds"]
        lines.append([name, f"{one['seconds']:.1f} ({one['peak_gib']:.1f})", f"{ratio:.1f}×", same])
    lengths = [len(ids) for ids in first["answers"]]
    print(
        f"{len(lengths)} answers of {min(lengths)} to {max(lengths)} tokens, {statistics.mean(lengths):.0f} on average"
    )
    print(f"In {precision} on {machine(given.device)}\n")
    print_table(["contender", "seconds (peak GiB)", "against the first", "equal answers"], lines)


if __name__ == "__main__":
    main()
