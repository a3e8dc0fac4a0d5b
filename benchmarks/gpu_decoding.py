"""Time greedy decoding of 64 rows of a random 8B model on one GPU, beside `generate`. It downloads nothing.

lit-ft runs with and without CUDA graphs. All contenders share one copy of the weights, and get prompts of one length,
so that `generate` computes no padding. Run it through `gpu_check.py --stages decoding`.
"""

import argparse
import gc
import time
from functools import partial
from unittest.mock import patch

import torch
from common import report
from gpu_step import END_TOKEN, MODELS, TOKEN_IDS, number_tokenizer, random_model
from lightning import Trainer

from lit_ft import CausalLM, FineTuneData
from lit_ft.compute.cuda.graphs import StepGraphs
from lit_ft.generation.cache import estimate_bytes_per_token
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Request, SamplingParams
from lit_ft.models.spec import Purpose
from tests.gpu import copied_pages

SHORT_ANSWER = 8  # long enough for a graph to be captured and checked
SCORED_ROWS = 4


def timed(work, device):
    """Return the seconds that a function takes, with all that it has launched, and its result."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    return time.perf_counter() - start, result


def with_lit_ft(module, prompts, tokens):
    """Return lit-ft's answers as (rows, tokens). Their stop token is outside the vocabulary, so none ends early."""
    params = SamplingParams(max_new_tokens=tokens, do_sample=False, stop_token_ids=(module.network.config.vocab_size,))
    requests = [Request(row, prompt, params, seed=0) for row, prompt in enumerate(prompts.tolist())]
    return torch.tensor([completion.token_ids for completion in LocalSampler(module.engine).generate(requests)])


def without_graphs(module, prompts, tokens):
    """Return lit-ft's answers with every step launched by the host."""
    with patch.object(StepGraphs, "has_failed", True):
        return with_lit_ft(module, prompts, tokens)


def with_generate(module, prompts, tokens):
    """Return the answers of transformers' `generate`, which runs the model's own code."""
    model = module.model
    input_ids = prompts.to(module.device)
    with torch.autocast(module.device.type, enabled=False):  # `predict` has turned it on, and it would cost time
        output = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=tokens,
            do_sample=False,
            use_cache=True,
            eos_token_id=model.config.vocab_size,
            pad_token_id=END_TOKEN,
        )
    return output[:, prompts.shape[1] :].cpu()


CONTENDERS = {"lit-ft": with_lit_ft, "generate": with_generate, "lit-ft without graphs": without_graphs}


def logit_shortfall(module, prompts, answers):
    """Return by how much an answer's tokens fall short of the best logit in the model's own forward pass, on average.

    Rounding soon leads two greedy decoders to different texts, so each is scored on its own text.
    """
    texts = torch.cat([prompts, answers], 1)[:SCORED_ROWS].to(module.device)
    length = answers.shape[1]
    logits = module.model(input_ids=texts[:, :-1], use_cache=False).logits[:, -length:].float()
    chosen = logits.gather(-1, texts[:, -length:, None]).squeeze(-1)
    return float((logits.amax(-1) - chosen).mean())


def reading_seconds(module, cached_tokens):
    """Return how long the device takes to read what a step must: the weights, and this many tokens of the KV cache."""
    model = module.model
    embeddings = model.get_input_embeddings().weight
    step_bytes = sum(parameter.nbytes for parameter in model.parameters())
    if not model.config.tie_word_embeddings:  # only a few of its rows are read
        step_bytes -= embeddings.nbytes
    step_bytes += cached_tokens * estimate_bytes_per_token(model.config, torch.bfloat16)

    seconds = min(timed(embeddings.sum, module.device)[0] for _ in range(5))
    return seconds * step_bytes / embeddings.nbytes


def measure(module, case, args):
    """Report each contender's time for all the answers and for one more token of each, and how right they are."""
    shape = args.rows, args.prompt_tokens
    prompts = torch.randint(1, TOKEN_IDS, shape, generator=torch.Generator().manual_seed(0))
    mean_length = args.prompt_tokens + (SHORT_ANSWER + args.tokens) // 2
    reading = reading_seconds(module, args.rows * mean_length)

    for contender, decode in CONTENDERS.items():
        decode(module, prompts, SHORT_ANSWER)  # this has the compilations and the kernels' trials
        short_seconds, _ = timed(partial(decode, module, prompts, SHORT_ANSWER), module.device)
        seconds, answers = timed(partial(decode, module, prompts, args.tokens), module.device)
        assert answers.shape == (args.rows, args.tokens)
        report(
            case=case,
            contender=contender,
            seconds=seconds,
            step_seconds=(seconds - short_seconds) / (args.tokens - SHORT_ANSWER),
            reading_seconds=reading,
            logit_shortfall=logit_shortfall(module, prompts, answers),
        )


def run(case, args):
    """Measure one case inside a call of `predict`, which sets the model up as it does for users."""
    model = random_model(args.model, args.device).requires_grad_(False)
    lora = {"r": 16} if case == "LoRA" else None
    module = CausalLM(model, tokenizer=number_tokenizer(), lora=lora)
    if lora is None:
        module._purpose = Purpose.EVALUATE  # as for a model from files, which `predict` holds in bf16
    module.predict_step = lambda *_: measure(module, case, args)
    trainer = Trainer(accelerator=args.device, devices=1, precision="bf16-mixed", barebones=True)
    trainer.predict(module, FineTuneData(predict=[{"prompt": "1"}]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--prompt_tokens", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=160, help=f"Of each answer. It must be above {SHORT_ANSWER}.")
    args = parser.parse_args()
    if copied_pages.IS_NEEDED:
        detail = "This torch has none, so users get no CUDA graphs. The tests and these times copy the pages for it."
        report(check="FlashAttention's paged kernel", outcome="skipped", detail=detail)
    for case in ("plain", "LoRA"):
        with copied_pages.copying_pages():
            run(case, args)
        gc.collect()


if __name__ == "__main__":
    main()
