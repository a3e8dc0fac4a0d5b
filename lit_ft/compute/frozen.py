"""A model that is not trained, whose predictions an objective compares with those of the one that is."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lit_ft.common.batch import Batch
from lit_ft.common.overrides import Override, in_eval_mode, overriding
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import ModelOutput
from lit_ft.parallel import Shard

_Slots = list[tuple[nn.Module, str, str]]
"""Modules, an attribute of each, and the name of the parameter that it holds."""


class FrozenModel:
    """The model as it was earlier, without a second model: its own layers, with copies of the trained weights."""

    def __init__(self, engine: Engine, weights: Mapping[str, Tensor] | None = None) -> None:
        """Without whole `weights`, it takes the model's present ones."""
        network, backend = self._network, self._backend = engine.network, engine.backend
        self._trainable = engine.trainable()
        self._sharded = backend.shards_weights and not engine.builder.has_adapter
        self._weights = {}
        for name, parameter in self._trainable.items():
            shard = backend.master(parameter) if weights is None else backend.shard_of(parameter, weights[name])
            kept = shard if self._sharded else backend.all_gather(parameter, shard)
            self._weights[name] = kept.to(backend.device, copy=True)
        names = {parameter: name for name, parameter in self._trainable.items()}
        slots = {
            module: [(module, key, names[p]) for key, p in module.named_parameters(recurse=False) if p in names]
            for module in network.model.modules()
        }
        self._in_blocks = {
            block: [slot for module in block.modules() for slot in slots.pop(module, [])]
            for block in (network.blocks() if backend.shards_weights else ())
        }
        self._outside = [slot for own in slots.values() for slot in own]

    def state_dict(self) -> Mapping[str, Shard | Tensor]:
        return self._backend.shards(self._trainable, self._weights) if self._sharded else self._weights

    def __call__(self, batch: Batch) -> ModelOutput:
        """Call it inside the network's forward pass, on all ranks."""
        run = batch if len(batch) else batch.filler()
        with in_eval_mode(self._network), torch.no_grad(), self._in_place():
            states = self._network.states(run.inputs, run.trained)  # its head keeps the frozen weights
        return ModelOutput(lambda: states, batch, self._network.device, frozen=True)

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        with overriding(self._overrides(self._outside)), ExitStack() as hooks, ExitStack() as current:

            def enter(slots: _Slots, *_: object) -> None:
                current.enter_context(overriding(self._overrides(slots)))

            for block, slots in self._in_blocks.items():  # one at a time, as a strategy gathers them
                hooks.enter_context(block.register_forward_pre_hook(partial(enter, slots)))
                hooks.enter_context(block.register_forward_hook(lambda *_: current.close(), prepend=True))
            yield

    def _overrides(self, slots: _Slots) -> Iterator[Override]:
        """An attribute of the instance hides the parameter from the layer's code, and from nothing else."""
        for module, key, name in slots:
            weight = self._weights[name]
            whole = self._backend.all_gather(self._trainable[name], weight) if self._sharded else weight
            yield module, key, whole.to(getattr(module, key).dtype)
