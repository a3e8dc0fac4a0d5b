"""A loaded model on the devices of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import persistent_buffers
from lit_ft.common.batch import Batch
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_shapes
from lit_ft.common.overrides import in_eval_mode
from lit_ft.compute.budget import MemoryOptions, free_memory, memory_advice
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.compute.network import Network, Route
from lit_ft.compute.passes import split_into_passes
from lit_ft.compute.routes import choose_route, gradient_fault
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.quantize import prepare_for_sharding
from lit_ft.models.structure import blocks_of
from lit_ft.parallel import Backend, Shard, backend_for

T = TypeVar("T")


class Engine:
    """Owns the network, and is how the step, the callbacks and generation run it under any strategy."""

    def __init__(
        self,
        builder: ModelBuilder,
        dtype: torch.dtype = torch.float32,
        backend: Backend | None = None,
        is_lazy: bool = False,
    ) -> None:
        self.builder, self.backend = builder, backend or backend_for(None)
        self.loaded = loaded = builder.load(dtype, self.backend, is_lazy)
        self.network = Network(loaded.model) if loaded.towers is None else VisionNetwork(loaded.model, loaded.towers)
        self.pass_tokens = 2048
        self.splits_batches = True
        """Whether a micro-batch may take more than one backward pass."""
        self._sharded_by: str | None = None
        self._checked_for: set[bool] = set()
        """Whether the route has been tried for training, and for inference."""
        if not is_lazy:
            self.place(dtype, self.backend)

    def place(self, dtype: torch.dtype, backend: Backend) -> None:
        """Cast and shard the model for a trainer. It may have been under another one."""
        network, self.backend = self.network, backend
        network.device = torch.device("cpu") if backend.device.type == "cpu" else backend.device
        if self._sharded_by is None:
            if not (self.builder.unlearnt or backend.shards_weights) and self.builder.find_unlearnt(network.model):
                log.warning(
                    "The base model never learnt some of the template's tokens, and this adapter, which was made "
                    "before the data was known, can't train them. Let `fit` load the model."
                )
            self.builder.cast(network.model, dtype)
            network.compute_dtype = dtype
            shapes = prepare_for_sharding(network.model, dtype, network.device) if backend.shards_weights else {}
            backend.shard_model(network, network.blocks(), dtype, has_own=self.builder.has_files)
            for name, size in shapes.items():
                network.model.get_parameter(name).unpacked_size = size
            self._sharded_by = backend.name if backend.shards_weights else None
        elif (self._sharded_by, network.compute_dtype) != (backend.name, dtype):
            raise UsageError(
                f"This model is sharded by {self._sharded_by}, in {network.compute_dtype}. "
                "For another strategy or precision, load the run's model/ folder into a new one."
            )

    def budget(self, options: MemoryOptions, setting: MemoryConfig) -> None:
        """Choose the size of a pass and the blocks to repeat, alike on all ranks."""
        network, backend = self.network, self.backend
        self.footprint = footprint = MemoryEstimator(self.loaded, self.builder, setting)
        if getattr(network.model, "is_activation_checkpointing", False) and options.activation_checkpointing == "auto":
            options = replace(options, activation_checkpointing=True)
        if not (getattr(network.model, "supports_gradient_checkpointing", True) and footprint.blocks):
            if options.activation_checkpointing not in ("auto", False) or options.activation_offload:
                name = type(network.model).__name__
                raise UsageError(f"{name} does not support model.activation_checkpointing. Turn it off.")
            options = replace(options, activation_checkpointing=False)
        memory = min(backend.all_gather_object(free_memory(network.device, backend.local_ranks)))
        budget = options.budget(footprint, memory, self.splits_batches)
        count, total = budget.checkpointed, len(footprint.blocks)
        network.checkpointed = blocks_of(network.model) if count and count == total else footprint.blocks[:count]
        self.pass_tokens, network.offloads = budget.pass_tokens, options.activation_offload
        self.memory_advice = memory_advice(
            footprint, options, self.builder.has_adapter, bool(self.builder.quantize), budget
        )
        if setting.optim is not None:
            sizes = f"about {budget.estimate.total / 1e9:.1f} of {memory / 1e9:.1f} GB"
            repeats = f", with activation checkpointing in {count} of {total} blocks" * bool(count)
            log.info(f"Passes of up to {max(self.pass_tokens, setting.longest):,} tokens{repeats}: {sizes}.")
            if not budget.fits:
                log.warning(f"The run may not fit. {self.memory_advice}")

    def prepare(self, packing: Literal["auto"] | bool, training: bool, quietly: bool = False) -> None:
        """Settle how a run computes its batches, once the strategy is set up. A fall-back is always logged."""
        network = self.network
        saves_memory = self.backend.shards_weights or self.builder.quantize or network.checkpointed
        prepacks = network.device.type == "cpu" and not saves_memory
        network.fusions.find(network.model, network.compute_dtype if prepacks else None, training)
        if self._checked_for & {True, training}:
            return
        with self.inference():
            # In a list, because ZeRO 3 looks into whatever a forward pass returns.
            [reason] = self.run(lambda: [choose_route(network, packing is not False, network.device)])
        network.route = self.backend.broadcast(network.route)
        while training and network.route is not Route.WHOLE:
            if (fault := self.backend.broadcast(gradient_fault(network, self._gradient))) is None:
                break
            reason, network.route = fault, Route.PADDED if network.route is Route.PACKED else Route.WHOLE
        route = network.route
        if packing is True and route is not Route.PACKED:
            raise UsageError(
                f"Packing is not exact for this model: {reason}. Use model.packing=auto, and no sequence_parallel."
            )
        if reason or not quietly:
            log.info(f"Batches run {route.value}{f', because {reason}' if reason else ''}.")
        self._checked_for.add(training)

    def _gradient(self, loss: Callable[[], Tensor], of: Tensor) -> Tensor:
        with in_eval_mode(self.network), torch.enable_grad(), self.backend.without_reduction(self.network):
            value = self.run(loss)
            found = torch.autograd.grad(value, of, allow_unused=True)[0] if value.requires_grad else None
        return torch.zeros_like(of) if found is None else found

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` as a forward pass of the network, in the run's precision. All ranks call this together."""
        with self.backend.strategy.precision_plugin.forward_context():
            return self.network(work)

    def infer(self, work: Callable[[], T]) -> T:
        with self.inference():
            return self.run(work)

    def to_device(self) -> None:
        """For a model that no trainer moves."""
        if not self.backend.shards_weights:
            self.network.to(self.network.device)
        self.network.eval()

    @contextmanager
    def inference(self) -> Iterator[None]:
        with in_eval_mode(self.network), torch.no_grad(), self.backend.inference(self.network):
            yield

    def passes(self, batch: Batch) -> list[Batch]:
        """The batch in parts that fit. Where ranks must keep in step, each gets as many as any other."""
        if not self.splits_batches:
            return [batch]
        multiple = self.network.multiple if self.pass_tokens > self.network.multiple else 1
        passes = split_into_passes(
            batch, self.pass_tokens // multiple * multiple, packed=self.network.route is Route.PACKED
        )
        return [batch.filler() for _ in range(self.backend.passes_for_all(len(passes)) - len(passes))] + passes

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that are trained, under the names that they have in the model."""
        return {name: p for name, p in self.network.model.named_parameters() if p.requires_grad}

    def shapes(self) -> dict[str, torch.Size]:
        """The whole shapes of the trainable parameters, however they are sharded."""
        return {name: self.backend.shape(parameter) for name, parameter in self.trainable().items()}

    def weights(self) -> dict[str, Shard | Tensor]:
        """What a checkpoint holds of the model: the trained weights and the buffers."""
        return {**self.backend.shards(self.trainable()), **persistent_buffers(self.network.model)}

    def load_weights(self, weights: Mapping[str, Tensor], origin: object) -> None:
        buffers = persistent_buffers(self.network.model)
        check_shapes(origin, weights, {**self.shapes(), **{name: buffer.shape for name, buffer in buffers.items()}})
        self.backend.load_weights(self.trainable(), weights)
        for name, buffer in buffers.items():
            buffer.copy_(weights[name])
