"""Greedy or sampled decoding on the fast path: prompts as one prefix tree, and finished rows dropped.

transformers' `generate` still builds the logits processors and the stopping criteria, and calls this as its loop.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from lit_ft.common.batch import Tensors, per_token
from lit_ft.compute.attention import Mask, Rule, Scoring, attend_batched, grouped, ungrouped
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.head import Head
from lit_ft.compute.network import Network
from lit_ft.compute.tree import Tree

_ROOM = 32  # the past grows by this many tokens at a time
_DROP_BELOW = 0.75  # dropping rows copies the past, so it waits until this share is left


class Decoding:
    positions: Tensor
    """The position of each row's newest token."""

    def __init__(self, network: Network, prompts: Tensors, context: int | None) -> None:
        self.network, self.prompts, self._last_position = network, prompts, (context or 2**62) - 1

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **_: Any,
    ) -> Tensor:
        logits = self._read_prompts()
        rows = torch.arange(len(input_ids), device=input_ids.device)
        live = torch.ones_like(rows, dtype=torch.bool)
        while True:
            # Processors and criteria may hold something for each row, so they always see all of them.
            scores = logits.new_zeros(len(live), logits.shape[1], dtype=torch.float32).index_copy_(
                0, rows, logits.float()
            )
            scores = logits_processor(input_ids, scores)
            chosen = (
                torch.multinomial(scores.softmax(-1), 1)[:, 0] if generation_config.do_sample else scores.argmax(-1)
            )
            chosen = chosen.where(live, generation_config.pad_token_id)
            input_ids = torch.cat([input_ids, chosen[:, None]], 1)
            live &= ~stopping_criteria(input_ids, None)
            if not (left := int(live.sum())):
                return input_ids
            if left <= _DROP_BELOW * len(rows):
                self.past.keep(live[rows])
                self.positions, rows = self.positions[live[rows]], rows[live[rows]]
            logits = self._read_next(chosen[rows])

    def _read_prompts(self) -> Tensor:
        tokens = self.network.with_positions(padded_right(self.prompts))
        real = tokens["attention_mask"].bool()
        last = (torch.arange(len(real), device=real.device), real.sum(1) - 1)
        self.past = _KVCache(last[1] + 1)
        # A prompt may be longer than a table of positions. It then gets no answer, and must not fail the others.
        places = torch.arange(real.shape[1], device=real.device).clamp(max=self._last_position).expand_as(real)
        tokens = {"position_ids": places, **tokens}
        self.positions = tokens["position_ids"][last]
        is_last = torch.arange(real.shape[1], device=real.device) == last[1][:, None]
        output, place = self.network.run_packed(tokens, is_last, partial(_PromptMask, self.past))
        self.head = Head(self.network.model, output)
        return self.head(output.last_hidden_state[0, place[last]])

    def _read_next(self, ids: Tensor) -> Tensor:
        self.positions = (self.positions + 1).clamp(max=self._last_position)  # a finished row may go on a while
        self.past.begin_step()
        row = {"input_ids": ids[None], "position_ids": self.positions[None]}
        return self.head(self.network.run_row(row, partial(_StepMask, self.past)).last_hidden_state[0])


def padded_right(prompts: Tensors) -> Tensors:
    mask = prompts["attention_mask"]
    order = torch.argsort(mask, dim=1, descending=True, stable=True)
    return {
        **prompts,
        **{name: v.gather(1, order) for name, v in {**per_token(prompts), "attention_mask": mask}.items()},
    }


class _KVCache:
    """The keys and values of each attention call of a pass, as (key heads, rows, room, size)."""

    def __init__(self, lengths: Tensor) -> None:
        self.newest, self._longest = lengths - 1, int(lengths.max())
        self.room = self._longest + _ROOM - self._longest % _ROOM
        self.tensors: list[Tensor] = []

    def keep(self, rows: Tensor) -> None:
        self.newest = self.newest[rows]
        for index, tensor in enumerate(self.tensors):
            self.tensors[index] = tensor[:, rows].contiguous()

    def begin_step(self) -> None:
        self.newest, self._longest = self.newest + 1, self._longest + 1
        if self._longest > self.room:
            self.room += _ROOM
            for index, tensor in enumerate(self.tensors):
                self.tensors[index] = F.pad(tensor, (0, 0, 0, _ROOM))
        self._unread, self._rows = iter(self.tensors), torch.arange(len(self.newest), device=self.newest.device)

    def extend(self, new: Tensor) -> Tensor:
        tensor = next(self._unread)
        tensor[:, self._rows, self.newest] = new
        return tensor.flatten(0, 1)


class _PromptMask(Mask):
    def __init__(self, past: _KVCache, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree, self._mask = tree, mask_for(tree, rule, device)
        place = torch.from_numpy(tree.index).to(device).clamp(min=0)
        self._past, self._place = past, F.pad(place, (0, past.room - place.shape[1]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._past.tensors += [
            part.index_select(1, self._place.flatten()).unflatten(1, self._place.shape) for part in (key, value)
        ]
        return self._mask.attend(query, key, value, scoring)


class _StepMask(Mask):
    """One new token for each row, which sees that row's past."""

    def __init__(self, past: _KVCache, rule: Rule, device: torch.device) -> None:
        own, keys = past.newest[:, None], torch.arange(past.room, device=device)[None]
        zero = own.new_zeros(())
        bias = torch.where((keys <= own) & rule(zero, zero, own, keys), 0.0, -torch.inf)[:, None]
        self._past, self._bias = past, cache(lambda heads, dtype: bias.to(dtype).repeat(heads, 1, 1))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (heads, rows, size), group = key.shape, len(query) // len(key)
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.repeat_interleave(rows, 0))
        queries, bias = grouped(query, heads).reshape(-1, group, size), self._bias(heads, value.dtype)
        output = attend_batched(queries, self._past.extend(key), self._past.extend(value), bias, scoring)
        return ungrouped(output.reshape(heads, rows * group, -1), group)
