"""Sampling from one seeded generator by several ranks at once, with the tokens that one device would draw.

One device samples its batches in turn, so a batch's draws depend on how many decode steps the earlier ones took. That
number is nearly always `max_new_tokens`, because one long answer in a batch is enough. Each rank therefore assumes so,
skips that many draws for the batches before its own, and decodes its batch whole. A batch is kept if it began in the
very state in which the one before it ended, and is otherwise decoded again in the next round.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lit_ft.compute.engine import Engine
from lit_ft.generation.picking import draw_globally, get_global_rng_state, set_global_rng_state
from lit_ft.generation.predictor import CONTINUATION_BATCH_SIZE, continue_prompts
from lit_ft.generation.sampler import SamplingParams, Settings
from lit_ft.parallel import Backend


class _DecodedBatch(NamedTuple):
    """The tokens of one batch, and the states of torch's global generator before and after they were drawn."""

    continuations: list[list[int]]
    start_state: Tensor
    end_state: Tensor


def sample_across_ranks(
    engine: Engine, ranks: Backend, prompts: Sequence[Sequence[int]], settings: Settings
) -> list[list[int]]:
    """Return on every rank what `continue_prompts` would sample on rank 0 alone. All ranks call this together.

    Args:
        engine: This rank's own, unsharded copy of the model.
        ranks: The backend whose ranks share the work.
        prompts: The same prompts on every rank.
        settings: Generation settings that sample.
    """
    device = engine.network.device
    max_steps = SamplingParams.from_settings(settings).max_new_tokens
    continuations: list[list[int]] = []

    progress = tqdm(desc="Writing", total=len(prompts), unit=" rows", leave=False, disable=ranks.rank > 0)
    while len(continuations) < len(prompts):
        own_prompts = prompts[len(continuations) + ranks.rank * CONTINUATION_BATCH_SIZE :][:CONTINUATION_BATCH_SIZE]
        if own_prompts and ranks.rank:
            _skip_draws(engine, ranks.rank * max_steps)
        start_state = get_global_rng_state(device)
        own_continuations = continue_prompts(engine, own_prompts, settings)
        batches = ranks.all_gather_object(_DecodedBatch(own_continuations, start_state, get_global_rng_state(device)))

        state = batches[0].start_state
        for batch in batches:
            if not batch.start_state.equal(state):
                break
            continuations += batch.continuations
            state = batch.end_state
        set_global_rng_state(device, state)
        progress.update(len(continuations) - progress.n)
    progress.close()
    return continuations


def _skip_draws(engine: Engine, steps: int) -> None:
    """Advance torch's global generator as this many decode steps of a full batch would."""
    network = engine.network
    scores = torch.zeros(CONTINUATION_BATCH_SIZE, network.config.vocab_size, device=network.device)
    for _ in range(steps):
        draw_globally(scores, ())
