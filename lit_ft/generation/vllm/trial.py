"""The trial before a run, which shows whether a server samples from the model that is trained here.

A model's name would not show that. The server may have a copy under another path, or other weights under the same name.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lit_ft.common.batch import IGNORE, Batch
from lit_ft.common.console import log
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import output_of
from lit_ft.generation.sampler import Request, SamplingParams
from lit_ft.generation.vllm.client import Choice, VllmClient
from lit_ft.generation.vllm.sampler import VllmSampler
from lit_ft.processing.chat import Chat

_ADAPTER_FOLDER = ".vllm"
_QUESTION = "Tell me a short story about a cat."
_SAMPLES = 8
_PARAMS = SamplingParams(max_new_tokens=24)
# The most by which a token's log-probability there and here may differ on average. For SmolLM2-135M-Instruct, bf16
# makes 0.03, NF4 on one side makes 0.5, and its base model in its place makes over 1.
_MAX_GAP = 0.15
_MAX_GAP_IF_QUANTIZED = 0.8
_NOISE = 0.1  # the standard deviation that is added to LoRA's second matrices, which changes any model's answers
_EQUAL_LOG_PROBS = 1e-3


def connect(
    url: str, engine: Engine, run_folder: Path, temperature: float, max_new_tokens: int, max_length: int | None
) -> VllmSampler:
    """Return a server's sampler, or refuse it if its samples would not be the model's. All ranks call this together.

    Args:
        url: The server.
        engine: The trained model.
        run_folder: An absolute path, under which the adapter is written for the server.
        temperature: The temperature that the run will sample at.
        max_new_tokens: The most tokens of a sample.
        max_length: The most tokens that the user allows a prompt and its sample together.
    """
    client = VllmClient(url)
    sampler = VllmSampler(client, engine, run_folder / _ADAPTER_FOLDER)
    base, *_ = engine.backend.on_rank_zero(client.models)
    if base.context_length is not None and base.context_length < (max_length or max_new_tokens + 1):
        option = "data.max_length" if max_length else "GRPO.max_completion_length"
        raise client.error(f"takes {base.context_length:,} tokens. Raise its --max-model-len, or lower {option}.")

    trial = _Trial(sampler, engine)
    weights = sampler.publisher.present_weights()
    with sampler.publisher.serving(weights) as adapter_name:
        choices = trial.sample(adapter_name, _SAMPLES)
        # With only one token allowed, the probability that it is sampled with is 1.
        [forced] = trial.sample(adapter_name, 1, allowed_token_ids=trial.prompt_ids[:1], max_tokens=1)

    is_raw = forced.log_probs[0] < -_EQUAL_LOG_PROBS
    are_logits = any(value > _EQUAL_LOG_PROBS for choice in choices for value in choice.log_probs)
    if are_logits or (is_raw and temperature != 1):
        raise client.error("returns raw scores. Start it with --logprobs-mode processed_logprobs.")

    gap = engine.backend.broadcast(trial.mean_gap(choices))
    is_quantized = engine.spec.quantize or engine.spec.source.quantized_by
    if not gap <= (_MAX_GAP_IF_QUANTIZED if is_quantized else _MAX_GAP):
        raise client.error(
            f"serves {base.path}, whose log-probabilities differ from this model's by {gap:.2f} on average. "
            f"Serve {engine.spec.source.base[0] or 'the same base model'}, with the same config and quantization."
        )

    # A new adapter changes nothing, so the comparison above would pass even if the server didn't apply it.
    with sampler.publisher.serving(_with_noise(weights) if engine.backend.rank == 0 else weights) as adapter_name:
        [changed] = trial.sample(adapter_name, 1)
    if _are_equal(changed, choices[0]):
        raise client.error("loads the adapter, but doesn't apply it. Its log may name the layers that it ignores.")

    log.info(f"{client.url} samples from {base.path}. Its log-probabilities differ from this model's by {gap:.2g}.")
    return sampler


class _Trial:
    """Has the server answer one question, and scores the answers here. All ranks call its methods together."""

    def __init__(self, sampler: VllmSampler, engine: Engine) -> None:
        self._sampler = sampler
        self._engine = engine

        tokenizer = engine.spec.tokenizer
        self.prompt_ids: list[int] = tokenizer.encode(_QUESTION)
        if tokenizer.chat_template:  # in which a chat model differs most from its base
            text = Chat(tokenizer).render([{"role": "user", "content": _QUESTION}], to_reply=True)
            self.prompt_ids = tokenizer.encode(text, add_special_tokens=False)

    def sample(self, adapter_name: str, count: int, **settings: object) -> list[Choice]:
        """Return answers with the first `count` seeds. `settings` are those of vLLM's request."""
        requests = [Request(seed, self.prompt_ids, _PARAMS, seed) for seed in range(count)]
        bodies = [{**self._sampler.body(request, adapter_name), **settings} for request in requests]
        # One at a time, so that no batch changes their rounding.
        return self._engine.backend.on_rank_zero(self._sampler.client.complete, bodies, 1)

    def mean_gap(self, choices: Sequence[Choice]) -> float:
        """Return the mean distance of the answers' log-probabilities from those of the model."""
        engine = self._engine
        if any(token >= engine.network.config.vocab_size for choice in choices for token in choice.token_ids):
            return torch.inf

        gaps = []
        for choice in choices:
            ids = torch.tensor([self.prompt_ids + choice.token_ids])
            labels = torch.tensor([[IGNORE] * len(self.prompt_ids) + choice.token_ids])
            batch = Batch.from_collated({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
            gaps.append(engine.infer(partial(self._log_probs, batch)).cpu() - torch.tensor(choice.log_probs))
        return float(torch.cat(gaps).abs().mean())

    def _log_probs(self, batch: Batch) -> Tensor:
        return output_of(self._engine.network, batch).log_probs


def _with_noise(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return an adapter's weights with noise on its second matrices, which begin at zero."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: tensor + _NOISE * torch.randn(tensor.shape, generator=generator) if ".lora_B." in name else tensor
        for name, tensor in weights.items()
    }


def _are_equal(first: Choice, second: Choice) -> bool:
    if first.token_ids != second.token_ids:
        return False
    return torch.allclose(torch.tensor(first.log_probs), torch.tensor(second.log_probs), rtol=0, atol=_EQUAL_LOG_PROBS)
