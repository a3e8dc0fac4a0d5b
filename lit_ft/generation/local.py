"""The sampler that generates with the weights of this process, and chooses a decoding loop for each request.

"Our loop" is lit-ft's own, in `scheduler.py`, as opposed to that of transformers' `generate`. Under continuous batching
a finished sequence makes room for the next, while the sequences of a static batch all start together. The `Rules` are
transformers' logits processors and stopping criteria.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import GenerationMixin

from lit_ft.common.overrides import Override, overriding
from lit_ft.compute.budget import spare_memory
from lit_ft.compute.engine import Engine
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.generation.cache import KERNEL_PAGE, estimate_bytes_per_token
from lit_ft.generation.decoding import PagedDecoder, supports_paged_cache
from lit_ft.generation.generate import ModelGenerate
from lit_ft.generation.infilling import UncachedDecoder, uncached_rules
from lit_ft.generation.lengths import changes_regime, split_by_length
from lit_ft.generation.memory import CACHE_SHARE, GATHERED_WEIGHTS_SHARE, default_max_running
from lit_ft.generation.paged_flash import may_use_flash
from lit_ft.generation.picking import (
    Picker,
    SplitGlobalDraws,
    draw_by_seed,
    draw_globally,
    fork_global_rng,
    pick_likeliest,
    set_global_rng_state,
)
from lit_ft.generation.rules import Rules
from lit_ft.generation.sampler import Completion, Request, SamplingParams
from lit_ft.generation.scheduler import ContinuousScheduler, Limits, StaticScheduler
from lit_ft.generation.sequence import SequenceState, collate_left
from lit_ft.processing.chat import Chat

_LOOK_AHEAD_FACTOR = 4  # continuous batching gains from this many times as many requests as run at once
_PREFILL_VALUES_PER_FEATURE = 32  # about how many times its hidden state a token takes while a block computes it


class _StaticBatch(NamedTuple):
    """Sequences with equal sampling parameters that start together, and whose KV cache fits in memory."""

    sequences: list[SequenceState]
    pick: Picker


class LocalSampler:
    """A `Sampler` that runs the engine's own model, under any strategy.

    It uses our decoding loop wherever it can, with continuous batching if the requests allow that, and otherwise
    transformers' `generate`. Either way the KV cache stays within half of the spare memory, unless one sequence alone
    needs more. Sharded weights are gathered once for a call of `generate`, if they fit.

    Args:
        engine: The model, which must have been prepared.
        max_running: The most sequences that are decoded at once. The default is what fits and is efficient.
        pad_id: The token that prompts are padded with. The default is the tokenizer's.
        uses_global_rng: Ignore the requests' seeds, and sample each call's requests as one static batch from torch's
            global generator. Self-generated data needs this, because checkpoints hold the hash of rows made that way.
    """

    def __init__(
        self, engine: Engine, max_running: int | None = None, pad_id: int | None = None, uses_global_rng: bool = False
    ) -> None:
        self.max_running = max_running
        self._engine = engine
        self._network = engine.network
        self._tokenizer = engine.spec.tokenizer
        self._context_length = engine.spec.source.context_length
        self._reply_stop_ids = Chat(self._tokenizer).stop_ids(engine.network.model)
        self._uses_global_rng = uses_global_rng
        self._is_in_session = False
        self._has_gathered: bool | None = None
        """Whether `gathered_weights` has gathered the weights, or None outside that context."""

        candidates = (pad_id, self._tokenizer.pad_token_id, self._tokenizer.eos_token_id)
        self._pad_id: int = next(token for token in candidates if token is not None)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Keep the model in eval mode and without gradients. `generate` opens a session itself if none is open."""
        if self._is_in_session:
            yield
            return

        # Each rank has its own requests, so sequence parallelism is off. Their tokens don't count as training's.
        apart_from_training: list[Override] = [
            (self._network, "sequence_group", None),
            (self._network, "computed", Counter()),
        ]
        self._is_in_session = True
        try:
            with overriding(apart_from_training), self._engine.inference():
                yield
        finally:
            self._is_in_session = False
            # Inside a training step, autocast would reuse the weights that it has just cast without gradients.
            torch.clear_autocast_cache()

    @contextmanager
    def gathered_weights(self) -> Iterator[None]:
        """Open a session in which each rank has all the sharded weights, if they fit on every rank.

        Each rank then decodes by itself, as on one device. All ranks enter this together, and may only generate in it.
        """
        if self._has_gathered is not None:
            yield
            return

        backend = self._engine.backend
        self._has_gathered = backend.shards_weights and all(backend.all_gather_object(self._whole_weights_fit()))
        try:
            with self.session(), backend.gathered(self._network) if self._has_gathered else nullcontext():
                yield
        finally:
            self._has_gathered = None

    def _whole_weights_fit(self) -> bool:
        """Return whether this rank has room for all the weights in the compute dtype, beside what it holds now."""
        backend = self._engine.backend
        value_count = sum(backend.shape(parameter).numel() for parameter in self._network.parameters())
        spare_bytes = spare_memory(self._network.device, backend.local_ranks)
        return value_count * self._network.compute_dtype.itemsize <= GATHERED_WEIGHTS_SHARE * spare_bytes

    def generate(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Return a completion for each request, in their order. It is not lazy, and keeps no KV cache afterwards.

        All ranks call this together. They may have different numbers of requests, or none.
        """
        sequences = [self._new_sequence(request) for request in requests]

        with self.gathered_weights(), fork_global_rng(self._network.device, enabled=not self._uses_global_rng):
            self._engine.run(partial(self._decode, sequences))
        return iter([sequence.completion() for sequence in sequences])

    def look_ahead(self, request: Request) -> int:
        """Return how many requests like this one are worth giving `generate` at once, or 0 under static batching.

        With sharded weights, that is 0 outside `gathered_weights`.
        """
        if self._is_uncached(request) or self._continuous_rules(request) is None:
            return 0
        return _LOOK_AHEAD_FACTOR * self._continuous_batch_size

    @property
    def _continuous_batch_size(self) -> int:
        return self.max_running or default_max_running(self._network.device.type)

    @property
    def _syncs_ranks(self) -> bool:
        """Whether every forward pass needs all ranks, because each holds a shard of the weights."""
        backend = self._engine.backend
        return backend.shards_weights and backend.world_size > 1 and not self._has_gathered

    def _cache_bytes(self) -> float:
        """Return the memory that a KV cache may take at this moment."""
        return CACHE_SHARE * spare_memory(self._network.device, self._engine.backend.local_ranks)

    def _new_sequence(self, request: Request) -> SequenceState:
        """Return the state in which the request starts."""
        if not len(request.prompt_ids):
            raise ValueError(f"The request {request.key!r} has no prompt tokens.")
        if isinstance(self._network, VisionNetwork) and "image_keys" not in request.extra_inputs:
            request = _with_image_keys(request, self._network.vision.placeholder)

        stop_ids = request.params.stop_token_ids
        if request.blanks is not None:
            stop_ids = ()
        elif stop_ids is None:
            stop_ids = tuple(self._reply_stop_ids)
        return SequenceState(request, stop_ids, self._context_length)

    def _model_generate(self, params: SamplingParams) -> ModelGenerate:
        return ModelGenerate(self._network, params, self._tokenizer, self._reply_stop_ids)

    def _picker(self, params: SamplingParams) -> Picker:
        """Return the function that picks each token under these parameters."""
        if not params.do_sample:
            return pick_likeliest
        return draw_globally if self._uses_global_rng else draw_by_seed

    def _is_uncached(self, request: Request) -> bool:
        """Return whether each of the request's tokens takes a whole forward pass."""
        return request.blanks is not None or not isinstance(self._network.model, GenerationMixin)

    def _can_use_our_loop(self, model_generate: ModelGenerate) -> bool:
        """Return whether our loop over the paged KV cache can do what transformers' `generate` would."""
        return supports_paged_cache(self._network) and not model_generate.is_search and not self._syncs_ranks

    def _continuous_rules(self, request: Request) -> Rules | None:
        """Return the rules by which requests like this one are batched continuously, or None if they can't be."""
        if request.extra_inputs or request.images or self._picker(request.params) is draw_globally:
            return None
        model_generate = self._model_generate(request.params)
        if not self._can_use_our_loop(model_generate):
            return None
        rules = model_generate.rules(collate_left([request], self._pad_id))
        return rules if rules.are_per_sequence else None

    def _decode(self, sequences: list[SequenceState]) -> None:
        """Generate the tokens of all the sequences, each group of them in the fastest way that suits it."""
        uncached: list[list[SequenceState]] = []
        static: list[list[SequenceState]] = []
        for group in _group_alike(sequences, ignores_length=True):
            if self._is_uncached(group[0].request):
                uncached.append(group)
            elif (rules := self._continuous_rules(group[0].request)) is not None:
                self._decode_continuously(group, rules)
            else:
                for alike in _group_alike(group, ignores_length=False):
                    static += split_by_length(alike, self._network)

        self._decode_uncached(uncached)
        if self._syncs_ranks:
            self._decode_in_step_with_ranks([batch for group in static for batch in self._static_batches(group)])
        else:
            for group in static:
                self._decode_statically(group)

    def _decode_continuously(self, sequences: list[SequenceState], rules: Rules) -> None:
        """Decode sequences with continuous batching, in one stage for each of LongRoPE's regimes.

        A sequence that grows past a switch length needs all its keys with other frequencies. So it pauses there, and is
        prefilled again in the next stage. Other models have a single stage.
        """
        pick = self._picker(sequences[0].request.params)

        def decode(stage: list[SequenceState], context_length: int | None) -> None:
            limits = Limits(self._continuous_batch_size, self._engine.pass_tokens, self._cache_bytes(), context_length)
            ContinuousScheduler(self._network, stage, rules, pick, limits).run()

        for switch_length in self._network.rope.switch_lengths:
            stage = [sequence for sequence in sequences if len(sequence.ids) <= switch_length]
            for sequence in stage:
                sequence.pause_at(switch_length + 1)
            decode(stage, switch_length)  # with that as the context, a finished sequence can't idle past it
            for sequence in stage:
                sequence.resume()
        decode(sequences, self._context_length)

    def _decode_uncached(self, groups: list[list[SequenceState]]) -> None:
        """Decode the groups without a KV cache, and then join the passes of ranks that still need this one's shard."""
        backend = self._engine.backend if self._syncs_ranks else None
        for group in groups:
            params = group[0].request.params
            rules = uncached_rules(params)
            unfinished = [sequence for sequence in group if not sequence.is_finished]
            size = self.max_running or len(group)
            for start in range(0, len(unfinished), size):
                batch = unfinished[start : start + size]
                prompts = collate_left([sequence.request for sequence in batch], self._pad_id)
                decoder = UncachedDecoder(self._network, backend, batch)
                StaticScheduler(decoder, batch, prompts, rules, self._picker(params), self._pad_id).run()

        UncachedDecoder(self._network, backend, []).wait_for_other_ranks(self._pad_id)

    def _static_batches(self, sequences: list[SequenceState]) -> list[_StaticBatch]:
        """Split sequences with equal parameters, in order, into batches whose prefill and longest KV cache fit."""
        params = sequences[0].request.params
        model_generate = self._model_generate(params)
        token_bytes = estimate_bytes_per_token(self._network.config, self._network.compute_dtype)
        longest = max(state.max_length for state in sequences)
        if self._can_use_our_loop(model_generate) and may_use_flash(self._network):
            longest += -longest % KERNEL_PAGE  # the kernel's pages are far larger than a short answer
        sequence_bytes = token_bytes * model_generate.num_beams * longest

        size = self.max_running or len(sequences)
        if sequence_bytes:
            prompt_tokens = model_generate.num_beams * max(len(state.ids) for state in sequences)
            size = min(size, int(self._cache_bytes() // sequence_bytes), self._max_prefill_tokens() // prompt_tokens)
            size = max(size, 1)

        pick = self._picker(params)
        if model_generate.is_search and pick is draw_by_seed:
            size = 1  # beam search and the like draw from the global generator, which takes one request's seed
        if model_generate.takes_one_prompt:
            size = 1
        return [_StaticBatch(sequences[start : start + size], pick) for start in range(0, len(sequences), size)]

    def _max_prefill_tokens(self) -> int:
        """Return how many tokens a static batch's prompts may have in all, since one forward pass computes them."""
        width = self._network.config.hidden_size
        token_bytes = _PREFILL_VALUES_PER_FEATURE * width * self._network.compute_dtype.itemsize
        return max(self._engine.pass_tokens, int(self._cache_bytes() // token_bytes))

    def _decode_statically(self, sequences: list[SequenceState]) -> None:
        """Decode sequences with equal parameters, in as few static batches as fit."""
        batches = self._static_batches(sequences)
        if len(batches) == 1 or batches[0].pick is not draw_globally:
            for batch in batches:
                self._decode_batch(batch)
            return

        draws = SplitGlobalDraws(self._network.device, len(sequences))
        first_slot = 0
        for batch in batches:
            self._decode_batch(_StaticBatch(batch.sequences, draws.picker(first_slot)))
            first_slot += len(batch.sequences)
        draws.advance_global_generator()

    def _decode_in_step_with_ranks(self, batches: list[_StaticBatch]) -> None:
        """Decode this rank's batches under sharded weights, where all ranks must decode equally many.

        A rank with fewer batches makes up the number with fillers: one-token requests whose output is dropped.
        """
        own_params = [batch.sequences[0].request.params for batch in batches]
        busiest_params = max(self._engine.backend.all_gather_object(own_params), key=len)

        for batch in batches:
            self._decode_batch(batch)
        for params in busiest_params[len(batches) :]:
            filler = self._new_sequence(Request(None, [self._pad_id], params, seed=0))
            filler.max_length = len(filler.ids) + 1
            self._decode_batch(_StaticBatch([filler], self._picker(params)))

    def _decode_batch(self, batch: _StaticBatch) -> None:
        """Decode one static batch, with our loop if the model and the parameters allow, or else with transformers'."""
        requests = [sequence.request for sequence in batch.sequences]
        prompts = collate_left(requests, self._pad_id)
        model_generate = self._model_generate(requests[0].params)

        # Where the frequencies change, the model's own `generate` knows what to do with its KV cache.
        if self._can_use_our_loop(model_generate) and not changes_regime(batch.sequences[0], self._network):
            decoder = PagedDecoder(self._network, self._context_length, 0, self._cache_bytes())
            rules = model_generate.rules(prompts)
            StaticScheduler(decoder, batch.sequences, prompts, rules, batch.pick, model_generate.pad_id).run()
            return

        if model_generate.is_search and batch.pick is draw_by_seed:
            _seed_global_generator(self._network.device, int(batch.sequences[0].rng.integers(2**63)))
        model_generate.run(batch.sequences, prompts, batch.pick, self._context_length, self._syncs_ranks)


def _seed_global_generator(device: torch.device, seed: int) -> None:
    """Seed the global generator of this device alone, where `torch.manual_seed` would seed that of every device."""
    set_global_rng_state(device, torch.Generator(device).manual_seed(seed).get_state())


def _group_alike(sequences: Sequence[SequenceState], ignores_length: bool) -> list[list[SequenceState]]:
    """Group the sequences that can share a batch: they have equal parameters, and the same kinds of inputs.

    With `ignores_length`, their `max_new_tokens` may differ.
    """
    kinds: list[object] = []
    groups: list[list[SequenceState]] = []
    for sequence in sequences:
        request = sequence.request
        params = replace(request.params, max_new_tokens=0) if ignores_length else request.params
        allowed_ids = None if request.blanks is None else list(request.blanks.allowed_token_ids)
        kind = (params, set(request.extra_inputs), allowed_ids)
        if kind not in kinds:
            kinds.append(kind)
            groups.append([])
        groups[kinds.index(kind)].append(sequence)
    return groups


def _with_image_keys(request: Request, placeholder: int) -> Request:
    """Return the request with the input `image_keys`: an image's key at each of its placeholder tokens, or else 0.

    Placeholder tokens stand where an image's features go, and have the same id for every image. The keys tell them
    apart, so that prompts with different images are not taken to share a prefix.
    """
    keys = np.zeros(len(request.prompt_ids), dtype=np.int64)
    positions = np.flatnonzero(np.array(request.prompt_ids) == placeholder)
    for image in request.images:
        keys[positions[: image.tokens]] = image.key
        positions = positions[image.tokens :]
    return replace(request, extra_inputs={**request.extra_inputs, "image_keys": torch.from_numpy(keys)[None]})
