"""A loaded model on the devices of a run.

A pass is one forward and backward computation, and a micro-batch that is too large for one is split into several. The
route is how a pass goes through the model: packed into one sequence without padding, padded, or by the model's own
`forward`. The memory plan sets the size of a pass and the blocks that use activation checkpointing.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import persistent_buffers
from lit_ft.common.batch import Batch
from lit_ft.common.console import log
from lit_ft.common.errors import Fp16Overflow, UsageError, check_shapes, first_line
from lit_ft.common.overrides import in_eval_mode
from lit_ft.compute.budget import MemoryOptions
from lit_ft.compute.classifier import ClassifierNetwork
from lit_ft.compute.memory import MemoryConfig
from lit_ft.compute.memory_plan import MemoryPlan, plan_memory
from lit_ft.compute.network import Network, Route
from lit_ft.compute.passes import split_into_passes
from lit_ft.compute.routes import RouteChoice, choose_route, gradient_fault
from lit_ft.compute.vision.network import VisionNetwork
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.classifier.layers import change_head
from lit_ft.models.classifier.source import ClassifierSource
from lit_ft.models.factory import load_model
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.quantize import failed_weight_reader, prepare_for_sharding
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.parallel import Backend, Shard

T = TypeVar("T")
Packing = Literal["auto"] | bool
"""Whether batches must be packed, must not be, or are packed wherever that is exact."""

_UNPLANNED_PASS_TOKENS = 2048


class Engine:
    """Runs one loaded model under any strategy. The training step, callbacks and generation all go through it.

    Make one with `Engine.build`, after which it can run. `prepare` makes it faster for a particular run, and changes
    no result. The engine alone decides the settings of its network.
    """

    def __init__(self, loaded: LoadedModel, backend: Backend) -> None:
        self.loaded = loaded
        self.backend = backend
        self.network = _network_for(loaded)
        self.memory_plan: MemoryPlan | None = None
        """How the present run uses the device's memory, once `prepare` has planned that."""
        self._sharded_by: str | None = None
        """The name of the strategy that has sharded the weights, if one has."""
        self._route_checked_for: Literal["inference", "training"] | None = None

    @classmethod
    def build(
        cls, spec: ModelSpec, backend: Backend, purpose: Purpose, compute_dtype: torch.dtype = torch.float32
    ) -> Self:
        """Load a model, and cast and shard it for the backend. All of the backend's ranks call this together.

        A model that a trainer runs is moved to its device by that trainer. With `Purpose.ASSIST` the model is frozen
        and runs outside any trainer, as a teacher does, so it is moved and prepared here. With `Purpose.EXPORT` it
        never runs, and is only loaded.
        """
        engine = cls(load_model(spec, purpose, compute_dtype, backend), backend)
        if purpose is Purpose.EXPORT:
            return engine
        if purpose is Purpose.ASSIST and not spec.has_files:
            # This is the user's own object, whose weights must keep their dtype for the fit that follows.
            engine._change_settings(device=backend.load_device, compute_dtype=compute_dtype)
        else:
            engine.move_to(backend, compute_dtype)
        if purpose is Purpose.ASSIST:
            engine.put_weights_on_device()
            engine.network.eval()
            engine.prepare("auto", training=False, quietly=True)
        return engine

    @property
    def spec(self) -> ModelSpec:
        """The description that the model was loaded from."""
        return self.loaded.spec

    @property
    def is_sharded(self) -> bool:
        """Whether a strategy has sharded the weights, which can't be undone."""
        return self._sharded_by is not None

    def move_to(self, backend: Backend, compute_dtype: torch.dtype) -> None:
        """Cast and shard the model for a trainer's strategy and precision. It may have run under another trainer."""
        self.backend = backend
        self._change_settings(device=torch.device("cpu") if backend.device.type == "cpu" else backend.device)
        if self.is_sharded:
            if (self._sharded_by, self.network.compute_dtype) != (backend.name, compute_dtype):
                raise UsageError(
                    f"This model is sharded by {self._sharded_by}, in {self.network.compute_dtype}. "
                    "For another strategy or precision, load the run's model/ folder into a new one."
                )
            return

        network, model = self.network, self.loaded.model
        self.loaded.cast(compute_dtype)
        self._change_settings(compute_dtype=compute_dtype)
        unpacked_sizes = prepare_for_sharding(model, compute_dtype, network.device) if backend.shards_weights else {}
        backend.shard_model(network, network.blocks(), compute_dtype, self.spec.has_files)
        for name, size in unpacked_sizes.items():  # sharding has replaced the quantized parameters
            model.get_parameter(name).unpacked_size = size
        self._sharded_by = backend.name if backend.shards_weights else None

    def change_score_head(self, head: ScoreHead) -> None:
        """Give a loaded classifier other outputs, such as more classes for another fit. It keeps those that stay."""
        present = self.spec.score_head
        if self.is_sharded and present is not None and head.labels != present.labels:
            raise UsageError("The head of a sharded model can't change. Load the run's model/ folder into a new one.")
        change_head(self.loaded.model, present, head)
        self.loaded = replace(self.loaded, spec=replace(self.spec, score_head=head))

    def put_weights_on_device(self) -> None:
        """Get the model ready to run outside a trainer, which leaves the weights on the CPU when it has finished.

        If the user has moved the weights to an accelerator, the model computes there.
        """
        weights_device = next(self.network.parameters()).device
        if weights_device.type != "cpu":
            self._change_settings(device=weights_device)
        if not self.backend.shards_weights:
            self.network.to(self.network.device)

    def prepare(
        self,
        packing: Packing,
        training: bool,
        memory: tuple[MemoryOptions, MemoryConfig] | None = None,
        quietly: bool = False,
    ) -> None:
        """Choose how a run computes its batches: the memory plan, the fused layers and the route.

        All ranks call this together, once the strategy is set up.

        Args:
            packing: The user's `model.packing`.
            training: Whether the run takes gradients.
            memory: The user's memory options and what the run needs. Without them, any earlier plan stays.
            quietly: Log the route only if it is not the packed one, which is the fastest.
        """
        if memory is not None:
            options, config = memory
            plan = self.memory_plan = plan_memory(self.loaded, options, config, self.backend)
            self._change_settings(
                checkpointed_blocks=plan.checkpointed_blocks, offloads_activations=options.activation_offload
            )
        self._fuse_layers(training)

        needed_check: Literal["inference", "training"] = "training" if training else "inference"
        if self._route_checked_for in ("training", needed_check):
            return
        route, reason = self._choose_route(packing is not False, training)
        self._change_settings(route=route)
        if packing is True and route is not Route.PACKED:
            raise UsageError(
                f"Packing is not exact for this model: {reason}. Use model.packing=auto, and no sequence_parallel."
            )
        if reason:
            log.info(f"Batches run {route.value}, because {reason}.")
        elif not quietly:
            log.info(f"Batches run {route.value}.")
        self._route_checked_for = needed_check

    def release(self) -> None:
        """Drop the fused layers that `prepare` made, after a run, and with them any copies of the weights."""
        self.network.fusions.clear()

    def _change_settings(self, **changes: object) -> None:
        self.network.settings = replace(self.network.settings, **changes)  # type: ignore[arg-type]

    def _fuse_layers(self, training: bool) -> None:
        """Find the layers that have a fused form. On a CPU with memory to spare, also prepack the frozen weights.

        Prepacking keeps a copy of a matrix in the layout that the CPU's matmul reads fastest.
        """
        network = self.network
        is_short_of_memory = self.backend.shards_weights or self.spec.quantize or network.settings.checkpointed_blocks
        prepacks = network.device.type == "cpu" and not is_short_of_memory
        network.fusions.find(network.model, network.compute_dtype if prepacks else None, training)

    def _choose_route(self, try_packing: bool, training: bool) -> RouteChoice:
        """Return the fastest route whose logits, and for training whose gradient, equal the model's own.

        Rank 0's trials decide, so that all ranks take the same route.
        """
        choice: RouteChoice | Fp16Overflow
        try:
            # The result is in a list, because ZeRO 3 looks into whatever a forward pass returns.
            [choice] = self.infer(lambda: [choose_route(self.network, try_packing)])
        except Fp16Overflow as overflow:
            choice = overflow
        except RuntimeError as error:
            if (reader := failed_weight_reader(error)) is None:
                raise
            raise UsageError(
                f"The model's code fails on quantized weights ({first_line(error)}), because {type(reader).__name__} "
                "reads a layer's weight without calling the layer. Remove model.quantize."
            ) from error
        choice = self.backend.broadcast(choice)
        if isinstance(choice, Fp16Overflow):  # on all ranks at once, so that they can go on together in fp32
            raise choice
        while training and choice.route is not Route.WHOLE:
            fault = gradient_fault(self.network, choice.route, self._local_gradient, self.backend.broadcast)
            if fault is None:
                break
            choice = RouteChoice(Route.PADDED if choice.route is Route.PACKED else Route.WHOLE, fault)
        return choice

    def _local_gradient(self, compute_loss: Callable[[], Tensor], tensor: Tensor) -> Tensor:
        """Run `compute_loss` as a forward pass without dropout, and return this rank's gradient for one tensor.

        `gradient_fault` compares routes by it. The gradient is not reduced over ranks, and is zero if the loss doesn't
        depend on `tensor`.
        """
        with in_eval_mode(self.network), torch.enable_grad(), self.backend.without_reduction(self.network):
            loss = self.run(compute_loss)
            gradient = torch.autograd.grad(loss, tensor, allow_unused=True)[0] if loss.requires_grad else None
        return torch.zeros_like(tensor) if gradient is None else gradient

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` as a forward pass of the network, in the run's precision. All ranks call this together."""
        with self.backend.strategy.precision_plugin.forward_context():
            return self.network(work)

    def infer(self, work: Callable[[], T]) -> T:
        """Call `work` as `run` does, in eval mode and without gradients."""
        with self.inference():
            return self.run(work)

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Enter eval mode, turn gradients off, and tell the strategy that no optimizer step follows."""
        with in_eval_mode(self.network), torch.no_grad(), self.backend.inference(self.network):
            yield

    @property
    def pass_tokens(self) -> int:
        """The most tokens that are computed in one forward and backward pass."""
        return _UNPLANNED_PASS_TOKENS if self.memory_plan is None else self.memory_plan.pass_tokens

    def lower_pass_tokens(self, pass_tokens: int) -> None:
        """Use smaller passes than were planned for the rest of the run, after a step has run out of memory."""
        assert self.memory_plan is not None
        self.memory_plan = replace(self.memory_plan, pass_tokens=pass_tokens)

    @property
    def splits_batches(self) -> bool:
        """Whether a micro-batch may take more than one backward pass."""
        return self.memory_plan is None or self.memory_plan.splits_batches

    def passes(self, batch: Batch) -> list[Batch]:
        """Split a micro-batch into passes that fit in memory.

        All ranks call this together. Under sharding they must make equally many passes, so a rank with fewer gets
        fillers: batches of one token that trains nothing.
        """
        if not self.splits_batches:
            return [batch]
        # A packed sequence is padded to a multiple, and must stay within the limit after that.
        limit, multiple = self.pass_tokens, self.network.length_multiple
        if limit > multiple:
            limit -= limit % multiple
        packed = self.network.route is Route.PACKED
        passes = split_into_passes(batch, limit, packed, self.network.rope.with_lengths(batch.inputs))
        missing = self.backend.agree_on_pass_count(len(passes)) - len(passes)
        return [batch.filler() for _ in range(missing)] + passes

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the parameters that are trained, under the names that they have in the model."""
        parameters = self.loaded.model.named_parameters()
        return {name: parameter for name, parameter in parameters if parameter.requires_grad}

    def shapes(self) -> dict[str, torch.Size]:
        """Return the unsharded shape of each trainable parameter, by name."""
        return {name: self.backend.shape(parameter) for name, parameter in self.trainable().items()}

    def weights(self) -> dict[str, Shard | Tensor]:
        """Return what a checkpoint holds of the model: this rank's shards of the trained weights, and the buffers."""
        return {**self.backend.shards(self.trainable()), **persistent_buffers(self.loaded.model)}

    def load_weights(self, weights: Mapping[str, Tensor], origin: object) -> None:
        """Load unsharded weights and buffers, or refuse them if their names or shapes are not the model's.

        `origin` says where they came from, such as a checkpoint's path, in the error.
        """
        buffers = persistent_buffers(self.loaded.model)
        check_shapes(origin, weights, {**self.shapes(), **{name: buffer.shape for name, buffer in buffers.items()}})
        self.backend.load_weights(self.trainable(), weights)
        for name, buffer in buffers.items():
            buffer.copy_(weights[name])


def _network_for(loaded: LoadedModel) -> Network:
    """Return the network that runs this kind of model."""
    source = loaded.spec.source
    if isinstance(source, ClassifierSource):
        return ClassifierNetwork(loaded.model, source.is_encoder)
    return Network(loaded.model) if loaded.towers is None else VisionNetwork(loaded.model, loaded.towers)
