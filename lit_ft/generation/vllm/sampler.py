"""The sampler that has a vLLM server generate, with the adapter that this process is training."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lit_ft.common.options import as_list
from lit_ft.compute.engine import Engine
from lit_ft.generation.sampler import Completion, Request
from lit_ft.generation.vllm.adapters import AdapterPublisher
from lit_ft.generation.vllm.client import Body, Choice, ServerError, VllmClient
from lit_ft.processing.chat import Chat

_MAX_IN_FLIGHT = 512  # over all ranks; more would only wait in the server's queue, and time out there

# The server takes what a request leaves out from the model's generation config or from its own options.
_NEUTRAL_SETTINGS = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # so that only the request's own stop tokens end it
}


class VllmSampler:
    """A `Sampler` over HTTP, for prompts of tokens alone and parameters without `other_settings`.

    A session begins by giving the server the adapter's present weights, and ends by taking them away. No version
    outlasts its session, so a resume, a rollback or an average of the weights can't leave an old one sampling.

    Args:
        client: The server.
        engine: The trained model, which has a LoRA adapter.
        folder: Where the adapter is written for the server. It is deleted after each session.
    """

    def __init__(self, client: VllmClient, engine: Engine, folder: Path) -> None:
        self.client = client
        self.publisher = AdapterPublisher(client, engine, folder)
        self._backend = engine.backend
        self._context_length = engine.spec.source.context_length or math.inf
        self._reply_stop_ids = Chat(engine.spec.tokenizer).stop_ids(engine.network.model)
        generation_config = getattr(engine.network.model, "generation_config", None)
        self._stop_strings: list[str] = as_list(getattr(generation_config, "stop_strings", None))
        self._adapter_name: str | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Keep the present weights on the server. `generate` opens a session itself if none is open."""
        if self._adapter_name is not None:
            yield
            return

        with self.publisher.serving(self.publisher.present_weights()) as self._adapter_name:
            try:
                yield
            finally:
                self._adapter_name = None

    def generate(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Return a completion for each request, in their order.

        All ranks call this together. If the server fails any rank, all raise a `ServerError`.
        """
        completions, failure = [], None
        with self.session():
            try:
                completions = self._complete(list(requests))
            except ServerError as error:
                failure = str(error)
            for rank_failure in self._backend.all_gather_object(failure):
                if rank_failure is not None:
                    raise ServerError(rank_failure)
        return iter(completions)

    def _complete(self, requests: Sequence[Request]) -> list[Completion]:
        """Return the completions of this rank's requests. One that has no room for a token is not sent."""
        assert self._adapter_name is not None
        bodies = [self.body(request, self._adapter_name) for request in requests if self._max_tokens(request) > 0]
        choices = iter(self.client.complete(bodies, max(_MAX_IN_FLIGHT // self._backend.world_size, 1)))
        return [
            self._completion(request, next(choices) if self._max_tokens(request) > 0 else Choice([], [], "length"))
            for request in requests
        ]

    def body(self, request: Request, adapter_name: str) -> Body:
        """Return the JSON that asks for a request's completion by one of the server's adapters."""
        params = request.params
        if request.images or request.extra_inputs or request.blanks or request.on_token or params.other_settings:
            raise ValueError(f"The request {request.key!r} has more than tokens and plain sampling parameters.")

        temperature = 1.0 if params.temperature is None else params.temperature
        return {
            "model": adapter_name,
            "prompt": list(request.prompt_ids),
            "max_tokens": self._max_tokens(request),
            "seed": int(np.random.default_rng(request.seed).integers(2**63)),
            "temperature": temperature if params.do_sample else 0.0,
            "top_k": params.top_k or 0,
            "top_p": params.top_p or 1.0,
            "stop_token_ids": self._stop_ids(request),
            "stop": self._stop_strings,
            **_NEUTRAL_SETTINGS,
        }

    def _max_tokens(self, request: Request) -> int:
        return int(min(request.params.max_new_tokens, self._context_length - len(request.prompt_ids)))

    def _stop_ids(self, request: Request) -> list[int]:
        stop_ids = request.params.stop_token_ids
        return list(self._reply_stop_ids if stop_ids is None else stop_ids)

    def _completion(self, request: Request, choice: Choice) -> Completion:
        """Return the server's choice as a completion, or refuse one that the server has cut short by itself."""
        token_ids = choice.token_ids
        log_probs = choice.log_probs if request.params.log_probs else None
        if choice.finish_reason == "stop":
            return Completion(request.key, token_ids, log_probs, "stop", token_ids[-1] in self._stop_ids(request))
        if choice.finish_reason != "length":
            raise self.client.error(f"ended a sample for the reason {choice.finish_reason!r}.")

        if len(token_ids) < self._max_tokens(request):
            raise self.client.error(
                f"cut a sample after {len(token_ids):,} of {self._max_tokens(request):,} tokens, behind a prompt of "
                f"{len(request.prompt_ids):,}. Raise its --max-model-len, and start it with --generation-config vllm."
            )
        return Completion(request.key, token_ids, log_probs, "length")
