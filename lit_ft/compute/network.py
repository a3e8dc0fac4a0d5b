"""One forward pass, from a padded batch to the hidden states that the LM head needs.

`Network` is the module that strategies wrap and shard. A batch stays on the host, where the packed sequence and its
indices are worked out, so a pass never waits for the device.

The backbone is the model without its LM head. A packed sequence holds all of a batch's sequences as one prefix tree,
with no padding between them and each shared prefix once. A `Route` says whether a batch is packed or stays padded.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import MethodType
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput as BackboneOutput

from lit_ft.common.batch import Batch, Tensors, first_text_token, per_token_inputs, upload
from lit_ft.common.overrides import Override, overriding
from lit_ft.compute.activation_checkpointing import checkpointing_overrides
from lit_ft.compute.attention import Mask, MaskFunction, MaskMaker, SequenceParallelMask, attending_with
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.fused.fusions import Fusions
from lit_ft.compute.head import Head, NoHead
from lit_ft.compute.hybrid.mixers import mixers_of, tree_overrides
from lit_ft.compute.rope import LengthDependentRope
from lit_ft.compute.tree import Tree, build_tree, token_keys
from lit_ft.models.structure import backbone_of, blocks_of
from lit_ft.parallel import SequenceGroup

T = TypeVar("T")

_CPU_16_BIT_MULTIPLE = 16


class Route(Enum):
    """How a batch goes through the model, from the fastest way to the most general. The values are for the log."""

    PACKED = "packed, with shared prefixes computed once and a chunked head"
    PADDED = "padded, with a chunked head"
    WHOLE = "padded, through the model's own forward"


@dataclass(frozen=True)
class NetworkSettings:
    """Where and how a network computes. The defaults are correct for any model, and the `Engine` chooses better."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    compute_dtype: torch.dtype = torch.float32
    route: Route = Route.WHOLE
    checkpointed_blocks: Sequence[nn.Module] = ()
    """The blocks whose activations are recomputed in the backward pass."""
    offloads_activations: bool = False
    """Whether the inputs of checkpointed blocks are kept in the host's memory."""


class States(NamedTuple):
    """The hidden states that a forward pass leaves for the LM head."""

    hidden: Tensor
    """The last hidden state at each position that the caller wanted, in the order of the batch: (positions, hidden).

    On the route `WHOLE` these are the logits already, and `head` does nothing.
    """
    head: Head | NoHead
    token_index: Tensor | None = None
    """Each batch position's index among the tokens that the backbone computed, or -1: (sequences, width)."""
    router_losses: Tensor | None = None
    """The weighted load-balancing loss of a mixture of experts: (sequences,)."""
    packed_index: Tensor | None = None
    """Each wanted position's index among the tokens that the backbone computed, on the host: (positions,).

    Positions in a shared prefix have the same index. This and `token_index` are None on the route `WHOLE`.
    """


class Network(nn.Module):
    """Wraps a causal LM, and runs its backbone on a batch by the fastest route that is exact for it."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.settings = NetworkSettings()
        """Replaced by the `Engine` that owns this network, and by nothing else."""
        self.image_layers: list[nn.Module] = []
        """The modules that only images go through."""
        self.computed = Counter[str]()
        """Counts of the `tokens` that the blocks computed and the `positions` that reached the head, for FLOPs."""
        self.fusions = Fusions()
        self.mixers = mixers_of(model)
        """The recurrent and convolutional layers of a hybrid model."""
        self.rope = LengthDependentRope(model)
        self._sequence_group: SequenceGroup | None = None
        self._loss_scale: float | None = None

    @property
    def device(self) -> torch.device:
        """The device that the network computes on."""
        return self.settings.device

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the matmuls."""
        return self.settings.compute_dtype

    @property
    def route(self) -> Route:
        """The route that batches take."""
        return self.settings.route

    @property
    def sequence_group(self) -> SequenceGroup | None:
        """The ranks that divide the tokens of the running forward pass, under sequence parallelism."""
        return self._sequence_group

    @property
    def config(self) -> PreTrainedConfig:
        """The language model's config, or None for a user's own module."""
        config: PreTrainedConfig = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    @property
    def length_multiple(self) -> int:
        """The multiple that a packed sequence's length is rounded up to.

        A CPU compiles a 16-bit matmul for each new shape and keeps it, so the number of shapes must stay small.
        """
        return _CPU_16_BIT_MULTIPLE if self.device.type == "cpu" and self.compute_dtype != torch.float32 else 1

    def blocks(self) -> list[nn.Module]:
        """Return the transformer blocks that a sharding strategy gathers one at a time. Each pass runs each once."""
        return blocks_of(self.model)

    def forward(
        self, work: Callable[[], T], sequence_group: SequenceGroup | None = None, loss_scale: float | None = None
    ) -> T:
        """Call `work` as one forward pass, with fused layers and activation checkpointing in place.

        A sharding strategy gathers the weights outside the blocks around this call, so `states` and the LM head may
        only be used inside it.

        Args:
            work: The computation, which typically calls `states` and takes a loss.
            sequence_group: The ranks that divide this pass's tokens among them, under sequence parallelism.
            loss_scale: The factor by which fp16 training will scale the loss. The head needs it, because it takes its
                gradient during the forward pass.
        """
        outer_pass = self._sequence_group, self._loss_scale
        self._sequence_group = sequence_group
        self._loss_scale = loss_scale
        checkpointing = checkpointing_overrides(self.settings.checkpointed_blocks, self.settings.offloads_activations)
        try:
            with overriding(self.fusions.overrides()), overriding(checkpointing):
                return work()
        finally:
            self._sequence_group, self._loss_scale = outer_pass

    def states(self, inputs: Tensors, wanted: Tensor, route: Route | None = None) -> States:
        """Run the backbone on a right-padded batch, and return the hidden states at the wanted positions.

        Args:
            inputs: The model's inputs on the host, each (sequences, width).
            wanted: Whether the hidden state at each position is needed: (sequences, width).
            route: A route to try in place of the network's own.
        """
        # A checkpointed block would add its keys to a KV cache a second time when it is recomputed.
        without_kv_cache = [(self.config, "use_cache", False)] if self.config else []
        with overriding(without_kv_cache):
            is_real = inputs["attention_mask"].bool()
            input_ids = inputs["input_ids"].where(is_real, first_text_token(inputs))
            inputs = self.with_positions({**inputs, "input_ids": input_ids})
            inputs = self.rope.with_lengths(inputs)
            route = route or self.route
            if route is Route.WHOLE:
                return self._logits_from_model(inputs, wanted)
            return self._states_from_backbone(inputs, wanted, is_real, packs=route is Route.PACKED)

    def trial_states(self, batch: Batch, route: Route) -> States:
        """Return the states by whose logits a trial compares the routes, at each of a batch's trained positions."""
        return self.states(batch.inputs, batch.trained, route)

    def _logits_from_model(self, inputs: Tensors, wanted: Tensor) -> States:
        """Run the model's own `forward`, which computes the logits of every position, and keep the wanted ones."""
        arguments = self.arguments_for(self.model, inputs)
        arguments.pop("input_ids", None)  # a user's module may have another name for its first argument
        with overriding(self.rope.overrides(inputs)):
            output = self.model(upload(inputs["input_ids"], self.device), **arguments)
        if isinstance(output, Tensor):
            logits = output
        elif type(output) is tuple:
            logits = output[0]
        else:
            logits = output.logits
        wanted_logits = self._select(logits.flatten(0, 1), wanted.flatten().nonzero()[:, 0])
        return States(wanted_logits, NoHead(logits.shape[-1]))

    def _states_from_backbone(self, inputs: Tensors, wanted: Tensor, is_real: Tensor, packs: bool) -> States:
        """Run the backbone alone, packed or padded, and leave the logits to a head that works in chunks."""
        if packs:
            # Nothing after the last wanted position matters, except to a router's statistics.
            output, token_index = self.run_packed(inputs, is_real if self._router_loss_weight else wanted)
        else:
            # No token attends to the padding after it. Told of the padding, the model would build a width × width mask.
            output = self.run_backbone({**inputs, "attention_mask": torch.ones_like(inputs["attention_mask"])})
            token_index = torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)
        hidden = output.last_hidden_state.flatten(0, 1)

        group = self._sequence_group
        rank, ranks = (group.rank, group.size) if group else (0, 1)
        head = self._head_for(output, share=(rank, ranks))
        self.computed.update(tokens=len(hidden) // ranks, positions=int(wanted.sum()) // ranks)

        router_losses = None
        if self._router_loss_weight and isinstance(head, Head):
            router_losses = self._router_losses(head, output, token_index, is_real)
        wanted_index = token_index[wanted]
        return States(self._select(hidden, wanted_index), head, token_index, router_losses, wanted_index)

    def _head_for(self, output: BackboneOutput, share: tuple[int, int]) -> Head | NoHead:
        """Return what turns the hidden states of a backbone's output into logits."""
        return Head(self.model, output, self._loss_scale, share)

    def _select(self, tensor: Tensor, host_index: Tensor) -> Tensor:
        """Index a tensor on the device by indices on the host, without waiting for the device."""
        return tensor[upload(host_index, self.device)]

    def with_positions(self, inputs: Tensors) -> Tensors:
        """Return the inputs with `position_ids` added, if the model can't work them out for itself."""
        if self.config is not None:
            return inputs
        # A user's own module may have no defaults for these.
        input_ids = inputs["input_ids"]
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        return {"position_ids": position_ids, "seq_position_ids": torch.zeros_like(input_ids), **inputs}

    def arguments_for(self, module: nn.Module, inputs: Tensors) -> Tensors:
        """Return the inputs that the module's `forward` names, on the device."""
        arguments = accepted(module, {**inputs, "use_cache": False})
        return {
            name: upload(value, self.device) if isinstance(value, Tensor) else value
            for name, value in arguments.items()
        }

    def generate_arguments(self, prompts: Tensors) -> Tensors:
        """Return the arguments of transformers' `generate` for a batch of left-padded prompts.

        For text they are the prompts themselves. `VisionNetwork` adds the images' features.
        """
        return prompts

    def run_backbone(self, inputs: Tensors) -> BackboneOutput:
        """Run the model without its LM head."""
        backbone = backbone_of(self.model)
        with overriding(self.rope.overrides(inputs)):
            return backbone(**self.arguments_for(backbone, inputs))

    def run_packed(
        self,
        inputs: Tensors,
        needed: Tensor,
        mask: Callable[[Tree, MaskFunction, torch.device], Mask] = mask_for,
        mix: Callable[[Tree], Iterable[Override]] | None = None,
    ) -> tuple[BackboneOutput, Tensor]:
        """Pack a batch into one sequence, in which each shared prefix occurs once, and run the backbone on that.

        Args:
            inputs: The model's right-padded inputs, each (sequences, width).
            needed: The positions whose output is read: (sequences, width). Tokens after a sequence's last needed one
                are left out, and the output is valid at the needed positions only.
            mask: Makes the attention mask for the prefix tree.
            mix: Makes the overrides (temporary attributes) by which a hybrid model's recurrent and convolutional layers
                follow the tree's branches. Generation brings its own.

        Returns:
            The backbone's output for the packed sequence, and each batch position's index in that sequence, or -1
            if it was left out: (sequences, width).
        """
        group = self._sequence_group
        is_needed = needed.cpu().numpy()
        lengths = (is_needed * np.arange(1, needed.shape[1] + 1)).max(1)
        tree = build_tree(token_keys(inputs), lengths, self.length_multiple * (group.size if group else 1))
        tree.outputs = tree.index[is_needed]

        packed = {**inputs, **{name: tree.pack(value) for name, value in per_token_inputs(inputs).items()}}
        packed["input_ids"][:, tree.real_tokens :] = first_text_token(inputs)
        packed.setdefault("position_ids", torch.from_numpy(tree.depth)[None].to(needed.device))
        make_mask = partial(mask, tree)
        token_index = torch.from_numpy(tree.index).to(needed.device)

        if group is not None:
            return self._run_sequence_parallel(packed, make_mask, group), token_index
        with overriding(mix(tree) if mix else tree_overrides(self.mixers, tree, self.device)):
            return self.run_packed_inputs(packed, make_mask), token_index

    def _run_sequence_parallel(self, packed: Tensors, make_mask: MaskMaker, group: SequenceGroup) -> BackboneOutput:
        """Run the backbone on this rank's slice of a packed sequence, and gather the hidden states of all slices."""
        rank_slice = {name: value.chunk(group.size, 1)[group.rank] for name, value in per_token_inputs(packed).items()}
        output = self.run_packed_inputs(packed | rank_slice, partial(SequenceParallelMask, make_mask, group))
        output.last_hidden_state = group.all_tokens(output.last_hidden_state[0])[None]
        return output

    def run_packed_inputs(self, packed: Tensors, make_mask: MaskMaker) -> BackboneOutput:
        """Run the backbone on inputs that are packed already, with our attention in place of the model's."""
        with attending_with(make_mask, self.config):
            # Without a mask, transformers would take each drop in `position_ids` for the start of a new sequence.
            return self.run_backbone({**packed, "attention_mask": torch.ones_like(packed["input_ids"])})

    @property
    def _router_loss_weight(self) -> float:
        """The weight of a mixture of experts' load-balancing loss, or 0 if this pass has no such loss."""
        if not (self.training and getattr(self.config, "output_router_logits", False)):
            return 0.0
        return getattr(self.config, "router_aux_loss_coef", None) or getattr(self.config, "aux_loss_coef", 0.0)

    def _router_losses(self, head: Head, output: BackboneOutput, token_index: Tensor, is_real: Tensor) -> Tensor:
        """Compute each sequence's weighted load-balancing loss with the model's own code: (sequences,).

        The load is balanced within each sequence. Balanced over a micro-batch, the loss would depend on how a step is
        divided into micro-batches and passes.
        """
        any_hidden_state = output.last_hidden_state.flatten(0, 1)[:1].detach()
        losses = []
        for sequence_index, sequence_is_real in zip(token_index, is_real, strict=True):
            tokens = sequence_index[sequence_is_real]
            router_logits = tuple(self._select(logits.flatten(0, -2), tokens) for logits in output.router_logits)
            losses.append(head.run(any_hidden_state, router_logits=router_logits).aux_loss.float())
        return self._router_loss_weight * torch.stack(losses)


def accepted(callee: nn.Module | MethodType, inputs: Tensors) -> Tensors:
    """Return the inputs that are named in the signature of a method, or of a module's `forward`."""
    function = type(callee).forward if isinstance(callee, nn.Module) else callee.__func__
    names = _parameter_names(function)
    return {name: value for name, value in inputs.items() if name in names}


@cache
def _parameter_names(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
