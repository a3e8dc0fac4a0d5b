"""Models that score batches and are never trained, such as a DPO reference or a distillation teacher."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ft.common.batch import Batch
from lit_ft.common.overrides import Override, in_eval_mode, overriding
from lit_ft.compute.engine import Engine
from lit_ft.compute.network import States
from lit_ft.compute.output import ModelOutput
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.parallel import Shard

_LORA_MATRIX = re.compile(r"\.lora_(embedding_)?[AB]\.")


class FrozenModel(ABC):
    """A model whose predictions an objective compares with those of the model that is being trained.

    Objectives see only this interface. Its weights are either a `Snapshot` of the trained model's, such as its
    `OwnBase`, or those of a `SeparateModel`.
    """

    def __init__(self, engine: Engine) -> None:
        self.network = engine.network
        """The network that computes this model's forward pass."""

    def __call__(self, batch: Batch) -> ModelOutput:
        """Return the predictions at the positions whose next token is trained, without gradients.

        All ranks call it together, inside the trained network's forward pass. A rank with an empty batch computes a
        filler, one token that nothing reads, because the others may need its shards of the weights.
        """
        with torch.no_grad():
            states = self._states(batch if len(batch) else batch.filler())
        return ModelOutput(lambda: states, batch, self.network.device, frozen=True)

    @abstractmethod
    def _states(self, batch: Batch) -> States:
        """Run the frozen backbone on a batch that is not empty."""


class SeparateModel(FrozenModel):
    """Another model, loaded beside the trained one on the same devices and in the same precision."""

    def __init__(self, spec: ModelSpec, beside: Engine) -> None:
        backend = beside.backend.for_another_model()
        self._engine = Engine.build(spec, backend, Purpose.ASSIST, beside.network.compute_dtype)
        super().__init__(self._engine)

    def as_engine(self) -> AbstractContextManager[Engine]:
        """Return a context with the model's engine, to generate with."""
        return nullcontext(self._engine)

    def suits(self, engine: Engine) -> bool:
        """Return whether this model has the engine's device and compute dtype, so that it need not be loaded again."""
        return (self.network.device, self.network.compute_dtype) == (
            engine.network.device,
            engine.network.compute_dtype,
        )

    def _states(self, batch: Batch) -> States:
        # The result is in a list, because ZeRO 3 looks into whatever a forward pass returns.
        [states] = self.network(lambda: [self.network.states(batch.inputs, batch.trained)])
        return states


class _Slot(NamedTuple):
    """A module's attribute that holds a trainable parameter. A tied parameter has several such slots."""

    module: nn.Module
    attribute: str
    parameter_name: str


class Snapshot(FrozenModel):
    """The trained model with its weights frozen as they were at one moment, such as the start of the run.

    It takes no second model. The trained model's own layers run, with copies in place of the trainable weights.
    """

    def __init__(self, engine: Engine, weights: Mapping[str, Tensor] | None = None) -> None:
        """Copy the model's present trainable weights, or take the unsharded `weights` from a checkpoint."""
        super().__init__(engine)
        self._backend = engine.backend
        self._trainable = engine.trainable()
        # An adapter is small enough to keep whole on each rank, which saves gathering it in every pass.
        self._is_sharded = engine.backend.shards_weights and not engine.spec.has_adapter
        self._weights = {name: self._copy(name, weights) for name in self._trainable}

        slots = self._slots_by_module()
        self._block_slots: dict[nn.Module, list[_Slot]] = {}
        if engine.backend.shards_weights:
            for block in self.network.blocks():
                self._block_slots[block] = [slot for module in block.modules() for slot in slots.pop(module, [])]
        self._other_slots = [slot for module_slots in slots.values() for slot in module_slots]

    def state_dict(self) -> Mapping[str, Shard | Tensor]:
        """Return the frozen weights, in the form that a checkpoint takes."""
        return self._backend.shards(self._trainable, self._weights) if self._is_sharded else self._weights

    def _copy(self, name: str, weights: Mapping[str, Tensor] | None) -> Tensor:
        """Return this rank's copy of one trainable weight, from `weights` or else from the model."""
        backend, parameter = self._backend, self._trainable[name]
        shard = backend.master(parameter) if weights is None else backend.shard_of(parameter, weights[name])
        values = shard if self._is_sharded else backend.all_gather(parameter, shard)
        return values.to(backend.device, copy=True)

    def _slots_by_module(self) -> dict[nn.Module, list[_Slot]]:
        """Return the places where each module of the model holds a trainable parameter."""
        names = {parameter: name for name, parameter in self._trainable.items()}
        return {
            module: [
                _Slot(module, attribute, names[parameter])
                for attribute, parameter in module.named_parameters(recurse=False)
                if parameter in names
            ]
            for module in self.network.model.modules()
        }

    def _states(self, batch: Batch) -> States:
        # The head in the result holds on to the frozen weights, so it can be used after this `with` ends.
        with in_eval_mode(self.network), self._frozen_weights_in_place():
            return self.network.states(batch.inputs, batch.trained)

    @contextmanager
    def _frozen_weights_in_place(self) -> Iterator[None]:
        """Make the model's layers read the frozen weights.

        Under sharding, a block's are gathered just before it runs and dropped after it, as the strategy does its own.
        """
        with overriding(self._overrides(self._other_slots)), ExitStack() as hooks, ExitStack() as running_block:

            def enter_block(slots: list[_Slot], *_: object) -> None:
                running_block.enter_context(overriding(self._overrides(slots)))

            for block, slots in self._block_slots.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(enter_block, slots)))
                hooks.enter_context(block.register_forward_hook(lambda *_: running_block.close(), prepend=True))
            yield

    def _overrides(self, slots: list[_Slot]) -> Iterator[Override]:
        """Yield for each slot the (module, attribute, unsharded frozen weight) that `overriding` is to set.

        An instance attribute hides the parameter from the layer's code, and not from the optimizer or the strategy.
        """
        for module, attribute, name in slots:
            weight = self._weights[name]
            if self._is_sharded:
                weight = self._backend.all_gather(self._trainable[name], weight)
            yield module, attribute, weight.to(getattr(module, attribute).dtype)


class OwnBase(Snapshot):
    """The model that the trained adapter sits on, which is the trained model with zeros for the adapter's matrices."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine, {name: torch.zeros(shape) for name, shape in engine.shapes().items()})
        self._engine = engine

    @staticmethod
    def is_reachable(engine: Engine) -> bool:
        """Return whether the model trains nothing but such matrices. Which embeddings it trains is known only now."""
        return all(_LORA_MATRIX.search(name) for name in engine.trainable())

    @contextmanager
    def as_engine(self) -> Iterator[Engine]:
        """Set the adapter to zero, yield the trained model's engine, and put the adapter back."""
        engine = self._engine
        adapter = Snapshot(engine)._weights
        buffers = {name: value for name, value in engine.weights().items() if name not in adapter}
        engine.load_weights({**buffers, **self._weights}, "The base")  # type: ignore[dict-item]
        try:
            yield engine
        finally:
            engine.load_weights({**buffers, **adapter}, "The adapter")  # type: ignore[dict-item]
