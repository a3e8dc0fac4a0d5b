"""Greedy or sampled decoding on the fast path: prompts as one prefix tree, and finished rows dropped."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from lit_ft.common.batch import Tensors, per_token, upload
from lit_ft.common.overrides import overriding
from lit_ft.compute.head import Head
from lit_ft.compute.network import Network
from lit_ft.generation.cache import KVCache, PromptMask, StepMask, pages_for
from lit_ft.generation.recurrent import RecurrentCache

DROP_AT = 1 / 8  # rows come and go once this share has finished: few prompts are a poor pass


class Rules(NamedTuple):
    """What transformers makes of the settings, for a batch of left-padded prompts."""

    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig


def rules_of(
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **_: Any,
) -> Rules:
    """Given to `generate` as its loop, it has that return the rules."""
    return Rules(input_ids, logits_processor, stopping_criteria, generation_config)


class Decoder:
    """The rows that are being answered. Each method that reads tokens returns those rows' next logits."""

    def __init__(self, network: Network, context: int | None, prefix: int = 0, most_bytes: float = np.inf) -> None:
        """All prompts begin with the same `prefix` tokens, and have more."""
        self.network, self._last_position = network, (context or 2**62) - 1
        self.past = KVCache(network.device, 0 if network.mixers else prefix, most_bytes)
        self._states = RecurrentCache(network.mixers, network.device)
        self._positions: list[Tensor] = []
        """Of each row's newest token, in the groups in which the rows came."""

    def bytes_for(self, lengths: np.ndarray) -> int:
        """What rows of these lengths would take. It is zero until a prompt has been read."""
        pages = int(pages_for(lengths - self.past.prefix).sum())
        return pages * self.past.page_bytes + len(lengths) * self._states.row_bytes

    def read_prompts(self, prompts: Tensors) -> Tensor:
        """Add rows after those that are there."""
        tokens = self.network.with_positions(padded_right(prompts))
        real, known = tokens["attention_mask"].bool(), self.past.prefix if self.past.own else 0
        places, lengths = torch.arange(real.shape[1], device=real.device), real.sum(1)
        # A prompt may be longer than a table of positions. It then gets no answer, and must not fail the others.
        tokens = {"position_ids": places.clamp(max=self._last_position).expand_as(real), **tokens}
        is_last = places == lengths[:, None] - 1
        self._positions.append(upload(tokens["position_ids"][is_last], self.network.device))
        self.past.begin_pass(np.concatenate([self.past.lengths, lengths.cpu().numpy() - self.past.prefix]))
        tokens |= {name: tokens[name][:, known:] for name in [*per_token(tokens), "attention_mask"]}
        mask = partial(PromptMask, self.past, known)
        output, place = self.network.run_packed(tokens, is_last[:, known:], mask, self._states.for_prompts)
        self._head = Head(self.network.model, output)
        return self._head(output.last_hidden_state[0, upload(place[is_last[:, known:]], self.network.device)])

    def read_next(self, ids: Tensor) -> Tensor:
        positions = (torch.cat(self._positions) + 1).clamp(max=self._last_position)  # a finished row may go on a while
        self._positions, row = [positions], {"input_ids": ids[None], "position_ids": positions[None]}
        self.past.begin_pass(self.past.lengths + 1)
        with overriding(self._states.for_step()):
            return self._head(self.network.run_row(row, partial(StepMask, self.past)).last_hidden_state[0])

    def keep(self, rows: list[int]) -> None:
        self.past.keep(rows)
        self._states.keep(rows)
        self._positions = [torch.cat(self._positions)[rows]]


def in_lockstep(decoder: Decoder, prompts: Tensors, rules: Rules) -> Tensor:
    """The prompts with their answers. Rules may hold something for each row or count steps, so they see all rows."""
    input_ids, logits = rules.input_ids, decoder.read_prompts(prompts)
    rows = torch.arange(len(input_ids), device=input_ids.device)
    live = torch.ones_like(rows, dtype=torch.bool)
    while True:
        scores = logits.new_zeros(len(live), logits.shape[1], dtype=torch.float32).index_copy_(0, rows, logits.float())
        scores = rules.processors(input_ids, scores)
        chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if rules.config.do_sample else scores.argmax(-1)
        chosen = chosen.where(live, rules.config.pad_token_id)
        input_ids = torch.cat([input_ids, chosen[:, None]], 1)
        live &= ~rules.criteria(input_ids, None)
        if not (left := int(live.sum())):
            return input_ids
        if left <= (1 - DROP_AT) * len(rows):
            decoder.keep(live[rows].nonzero()[:, 0].tolist())
            rows = rows[live[rows]]
        logits = decoder.read_next(chosen[rows])


def sample(scores: Tensor, draws: list[np.random.Generator]) -> Tensor:
    """Each row's token, by that row's own random numbers."""
    bounds = scores.float().softmax(-1).nan_to_num().cumsum(-1)
    shares = upload(torch.tensor([[1 - draw.random()] for draw in draws]), scores.device)
    return torch.searchsorted(bounds, shares * bounds[:, -1:])[:, 0]


class Draw(LogitsProcessor):
    """Samples a token, and leaves the loop no other choice."""

    def __init__(self, draws: list[np.random.Generator]) -> None:
        self._draws = draws

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return torch.full_like(scores, -torch.inf).scatter_(1, sample(scores, self._draws)[:, None], 0.0)


def padded_right(prompts: Tensors) -> Tensors:
    mask = prompts["attention_mask"]
    order = torch.argsort(mask, dim=1, descending=True, stable=True)
    return {
        **prompts,
        **{name: v.gather(1, order) for name, v in {**per_token(prompts), "attention_mask": mask}.items()},
    }
