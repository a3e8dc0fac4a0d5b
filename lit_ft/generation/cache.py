"""The keys and values that decoding keeps, and the masks that write and read them."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import upload
from lit_ft.compute.attention import Mask, Rule, Scoring, attend_batched, attention_weights, grouped, ungrouped
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.tree import Tree

ROOM = 32  # the cache grows by this many tokens at a time


def room_for(tokens: int) -> int:
    return tokens + ROOM - tokens % ROOM


class KVCache:
    """Has two tensors for each attention call of a pass. The first `prefix` tokens of all rows are held once."""

    def __init__(self, prefix: int = 0) -> None:
        self.prefix, self.room = prefix, 0
        self.shared: list[Tensor] = []
        """Each is (key heads, prefix, size)."""
        self.own: list[Tensor] = []
        """Each is (key heads, rows, room, size)."""
        self.lengths = np.zeros(0, dtype=int)
        """Each row's tokens after the prefix."""

    @property
    def token_bytes(self) -> int:
        return sum(one.shape[0] * one.shape[3] * one.itemsize for one in self.own)

    def keep(self, rows: list[int]) -> None:
        self.lengths = self.lengths[rows]
        self.room = min(self.room, room_for(self.lengths.max(initial=0)))
        index = upload(torch.tensor(rows, dtype=torch.long), self.own[0].device)
        for at, tensor in enumerate(self.own):
            self.own[at] = tensor[:, :, : self.room].index_select(1, index)

    def begin_prompts(self, lengths: np.ndarray) -> None:
        self.lengths, self._at = np.concatenate([self.lengths, lengths - self.prefix]), 0
        self.room = max(self.room, room_for(self.lengths.max()))

    def add_prompts(self, new: Tensor) -> None:
        if self._at < len(self.own):
            self.own[self._at] = torch.cat([self._padded(self.own[self._at]), new], 1)
        else:
            self.own.append(new)
        self._at += 1

    def begin_step(self) -> None:
        self.newest = upload(torch.from_numpy(self.lengths), self.own[0].device)
        self.lengths, self._rows = self.lengths + 1, torch.arange(len(self.newest), device=self.newest.device)
        self.room, self._at = self.room + ROOM * (self.lengths.max() > self.room), 0

    def add_step(self, new: Tensor) -> Tensor:
        tensor = self.own[self._at] = self._padded(self.own[self._at])
        tensor[:, self._rows, self.newest] = new
        self._at += 1
        return tensor.flatten(0, 1)

    def next_shared(self) -> list[Tensor]:
        """The prefix's keys and values for the attention call that comes next."""
        return self.shared[self._at : self._at + 2]

    def _padded(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[2] == self.room else F.pad(tensor, (0, 0, 0, self.room - tensor.shape[2]))


class PromptMask(Mask):
    """For prompts as one tree, without their first `known` tokens, which the cache has."""

    def __init__(self, past: KVCache, known: int, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree, self._mask = tree, mask_for(tree.after(known) if known else tree, rule, device)
        place = upload(torch.from_numpy(tree.index[:, past.prefix - known :].clip(min=0)), device)
        self._past, self._known, self._place = past, known, F.pad(place, (0, past.room - place.shape[1]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        past, shared = self._past, self._past.next_shared()
        for part in (key, value):
            past.add_prompts(part.index_select(1, self._place.flatten()).unflatten(1, self._place.shape))
        if not self._known:
            past.shared += [part[:, : past.prefix].clone() for part in (key, value) if past.prefix]
            return self._mask.attend(query, key, value, scoring)
        key, value = (torch.cat(pair, 1) for pair in zip(shared, (key, value), strict=True))
        return self._mask.attend(F.pad(query, (0, 0, self._known, 0)), key, value, scoring)[self._known :]


class StepMask(Mask):
    """One new token for each row, which sees the prefix and that row's past."""

    def __init__(self, past: KVCache, rule: Rule, device: torch.device) -> None:
        own, keys = past.newest[:, None] + past.prefix, torch.arange(past.prefix + past.room, device=device)[None]
        zero = own.new_zeros(())
        bias = torch.where((keys <= own) & rule(zero, zero, own, keys), 0.0, -torch.inf)[:, None]
        self._past, self._bias = past, cache(lambda heads, dtype: bias.to(dtype).repeat(heads, 1, 1))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (heads, rows, size), group, shared = key.shape, len(query) // len(key), self._past.next_shared()
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.repeat_interleave(rows, 0))
        queries, bias = grouped(query, heads).reshape(-1, group, size), self._bias(heads, value.dtype)
        arguments = queries, self._past.add_step(key), self._past.add_step(value), bias, scoring
        output = _attend_after(shared, *arguments) if shared else attend_batched(*arguments)
        return ungrouped(output.reshape(heads, rows * group, -1), group)


def _attend_after(
    shared: list[Tensor], query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring
) -> Tensor:
    """All rows read the prefix in one matmul (as in Hydragen, Juravsky et al. 2024)."""
    (shared_key, shared_value), query = shared, query * scoring.scale

    def times(rows: Tensor, matrices: Tensor) -> Tensor:
        return (rows.reshape(len(matrices), -1, rows.shape[-1]) @ matrices).view(*rows.shape[:2], -1)

    scores, cap = torch.cat([times(query, shared_key.mT), query @ key.mT], -1), scoring.softcap
    weights = attention_weights((scores if cap is None else torch.tanh(scores / cap) * cap) + bias, scoring)
    early, late = weights.to(value.dtype).split([shared_key.shape[1], key.shape[1]], -1)
    return times(early, shared_value) + late @ value
