"""The log-probabilities of answers under the model as it was at the start of the fit, which DPO and KTO need."""

import hashlib
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from lit_ft.common.batch import Batch, per_token_inputs, upload
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import Snapshot
from lit_ft.compute.output import output_of

_MAX_CACHED_SEQUENCES = 2**21
_KEY_BYTES = 12


class Reference:
    """A preference loss's reference model, which gives each sequence's log-probability under the starting weights.

    Args:
        engine: The trained model, which must still have those weights.
        precomputed: This rank's share of all the batches that will be asked about. They are scored at once, and no
            copy of the weights is kept. Without them, a frozen copy scores each sequence when it first comes.
    """

    def __init__(self, engine: Engine, precomputed: Iterable[Batch] | None = None) -> None:
        self.engine = engine
        self._cache: dict[bytes, Tensor | float] = {}
        self.model = Snapshot(engine) if precomputed is None else None
        if precomputed is not None:
            self._precompute(precomputed)

    def _precompute(self, batches: Iterable[Batch]) -> None:
        """Score this rank's batches, and then give every rank the scores of all."""
        engine = self.engine
        for batch in batches:
            for pass_batch in engine.passes(batch):
                values = engine.infer(partial(log_probs, engine, pass_batch))
                self._cache.update(zip(_cache_keys(pass_batch), values.tolist(), strict=True))

        for rank_cache in engine.backend.all_gather_object(self._cache):
            self._cache = rank_cache | self._cache

    def __call__(self, batch: Batch) -> Tensor:
        """Return each sequence's log-probability, (sequences,). Call it inside the forward pass, on all ranks.

        That is the sum over the sequence's trained tokens, and it has no gradient.
        """
        keys = _cache_keys(batch)
        is_cached = all(key in self._cache for key in keys)
        if self.model is None:
            if not is_cached:
                raise UsageError("These answers were not there when the reference was computed. Turn precompute off.")
            return self._from_cache(keys)

        # With sharded weights or sequence parallelism, a forward pass needs all ranks, so none may skip it.
        may_skip_pass = not self.engine.backend.shards_weights and self.engine.network.sequence_group is None
        if may_skip_pass and is_cached:
            return self._from_cache(keys)

        values = self.model(batch).sequence_log_probs
        if may_skip_pass and len(self._cache) < _MAX_CACHED_SEQUENCES:  # for later epochs
            # Reading a GPU's values here would wait for it, so they stay tensors.
            self._cache.update(zip(keys, values.tolist() if values.is_cpu else values, strict=True))
        return values

    def _from_cache(self, keys: list[bytes]) -> Tensor:
        """Return the cached log-probabilities of these sequences, on the model's device."""
        return upload(torch.tensor([float(self._cache[key]) for key in keys]), self.engine.network.device)


def log_probs(engine: Engine, batch: Batch) -> Tensor:
    """Return each sequence's log-probability, (sequences,), under the model's present weights."""
    return output_of(engine.network, batch).sequence_log_probs


def _cache_keys(batch: Batch) -> list[bytes]:
    """Return a hash of each sequence's labels and per-token inputs, without its padding."""
    inputs = [value for value in per_token_inputs(batch.inputs).values() if value.ndim == 2]
    stacked = torch.stack([batch.labels, *inputs], -1)  # (sequences, width, 1 + inputs)
    lengths = batch.inputs["attention_mask"].sum(1).tolist()
    return [
        hashlib.blake2b(sequence[:length].tobytes(), digest_size=_KEY_BYTES).digest()
        for sequence, length in zip(stacked.numpy(), lengths, strict=True)
    ]
