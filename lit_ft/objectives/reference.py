"""The log-probabilities that answers had under the model as the fit found it."""

import hashlib
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from lit_ft.common.batch import Batch, per_token, upload
from lit_ft.common.errors import UsageError
from lit_ft.compute.engine import Engine
from lit_ft.compute.frozen import FrozenModel
from lit_ft.compute.output import ModelOutput

_MOST_KEPT = 2**21


class Reference:
    """With `everything` that it will be asked about, it works that out at once, and keeps no copy of the weights."""

    def __init__(self, engine: Engine, everything: Iterable[Batch] | None = None) -> None:
        self.engine, self._known = engine, dict[bytes, Tensor | float]()
        self.model = FrozenModel(engine) if everything is None else None
        for batch in everything or ():
            for part in engine.passes(batch):
                values = engine.infer(partial(log_probs, engine, part))
                self._known.update(zip(_keys(part), values.tolist(), strict=True))
        for known in engine.backend.all_gather_object(self._known) if everything is not None else ():
            self._known = known | self._known

    def __call__(self, batch: Batch) -> Tensor:
        """Each sequence's. Call it inside the network's forward pass, on all ranks."""
        keys, device = _keys(batch), self.engine.network.device
        in_step = self.engine.backend.shards_weights or self.engine.network.sequence_group is not None
        if self.model is None or (not in_step and all(key in self._known for key in keys)):
            if not all(key in self._known for key in keys):
                raise UsageError("These answers were not there when the reference was computed. Turn precompute off.")
            return upload(torch.tensor([float(self._known[key]) for key in keys]), device)
        values = self.model(batch).sequence_log_probs
        if not in_step and len(self._known) < _MOST_KEPT:  # for later epochs
            self._known.update(zip(keys, values.tolist() if values.is_cpu else values, strict=True))
        return values


def log_probs(engine: Engine, batch: Batch) -> Tensor:
    """Each sequence's, under the model as it is."""
    states = partial(engine.network.states, batch.inputs, batch.trained)
    return ModelOutput(states, batch, engine.network.device).sequence_log_probs


def _keys(batch: Batch) -> list[bytes]:
    columns = torch.stack([batch.labels, *(value for value in per_token(batch.inputs).values() if value.ndim == 2)], -1)
    lengths = batch.inputs["attention_mask"].sum(1).tolist()
    return [
        hashlib.blake2b(row[:length].tobytes(), digest_size=12).digest()
        for row, length in zip(columns.numpy(), lengths, strict=True)
    ]
