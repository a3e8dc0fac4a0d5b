"""One forward pass, from a padded batch to the hidden states that the head needs. This is what strategies shard.

A batch stays on the host, where the row and its indices are worked out, so a pass never waits for the device.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from lit_ft.common.batch import Tensors, per_token, plain_token, upload
from lit_ft.common.overrides import Override, overriding
from lit_ft.compute.activation_checkpointing import checkpointed
from lit_ft.compute.attention import Mask, MaskMaker, Rule, SharedMask, attending_with
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.fused.fusions import Fusions
from lit_ft.compute.head import Head, NoHead
from lit_ft.compute.hybrid.mixers import mixers_of, on_tree
from lit_ft.compute.tree import Tree, build_tree, keys_of
from lit_ft.models.structure import backbone_of, blocks_of
from lit_ft.parallel import SequenceGroup

T = TypeVar("T")


class Route(Enum):
    PACKED = "packed, with shared prefixes computed once and a chunked head"
    PADDED = "padded, with a chunked head"
    WHOLE = "padded, through the model's own forward"


class States(NamedTuple):
    """What a forward pass leaves for the head."""

    hidden: Tensor
    """One row for each wanted position, in the order of the batch."""
    head: Head | NoHead
    token_index: Tensor | None = None
    """For each cell of the batch, its index among the tokens that the backbone computed, or -1."""
    router_losses: Tensor | None = None
    """For each sequence, the weighted loss that balances the load of its experts."""
    rows: Tensor | None = None
    """For each row of `hidden`, its index among the tokens that the backbone computed. It is on the host."""


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.route = Route.WHOLE
        self.compute_dtype = torch.float32
        self.device = torch.device("cpu")
        self.image_layers: list[nn.Module] = []
        self.checkpointed: Sequence[nn.Module] = ()
        self.offloads = False
        self.sequence_group: SequenceGroup | None = None
        self.loss_scale: float | None = None
        self.computed = Counter[str]()
        """The `tokens` that the blocks have computed, and the `positions` that reached the head."""
        self.fusions = Fusions()
        self.mixers = mixers_of(model)

    @property
    def config(self) -> PreTrainedConfig:
        """The language model's config, or None for a user's own module."""
        config: PreTrainedConfig = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    @property
    def multiple(self) -> int:
        """What a packed row is rounded up to. A CPU compiles a bf16 matmul for each new shape, and keeps it."""
        return 16 if self.device.type == "cpu" and self.compute_dtype != torch.float32 else 1

    def blocks(self) -> list[nn.Module]:
        """What strategies gather one at a time. Every pass runs each of them once."""
        return blocks_of(self.model)

    def forward(self, work: Callable[[], T]) -> T:
        """Run `work` with the weights outside the blocks gathered, and with our forms of the layers in place."""
        with overriding(self.fusions.overrides()), overriding(checkpointed(self.checkpointed, self.offloads)):
            return work()

    def states(self, inputs: Tensors, wanted: Tensor) -> States:
        """Run the backbone. `wanted` marks the cells of the batch whose hidden states are needed."""
        with overriding([(self.config, "use_cache", False)] if self.config else []):  # a repeated block would add to it
            return self._states(inputs, wanted)

    def _states(self, inputs: Tensors, wanted: Tensor) -> States:
        real = inputs["attention_mask"].bool()
        inputs = self.with_positions({**inputs, "input_ids": inputs["input_ids"].where(real, plain_token(inputs))})
        if self.route is Route.WHOLE:
            arguments = self.arguments_for(self.model, inputs)
            output = self.model(arguments.pop("input_ids", upload(inputs["input_ids"], self.device)), **arguments)
            logits = output if isinstance(output, Tensor) else output[0] if type(output) is tuple else output.logits
            return States(self._rows(logits.flatten(0, 1), wanted.flatten().nonzero()[:, 0]), NoHead(logits.shape[-1]))
        if self.route is Route.PACKED:
            # Nothing after the last wanted position matters, except to a router's statistics.
            output, index = self.run_packed(inputs, real if self._router_weight else wanted)
        else:
            # No token sees the padding after it. Told of it, the model would build a mask of width × width.
            output = self.run_backbone({**inputs, "attention_mask": torch.ones_like(inputs["attention_mask"])})
            index = torch.arange(wanted.numel(), device=wanted.device).view_as(wanted)
        hidden, head = output.last_hidden_state.flatten(0, 1), Head(self.model, output, self.loss_scale)
        head.share = (self.sequence_group.rank, self.sequence_group.size) if self.sequence_group else (0, 1)
        self.computed.update(tokens=len(hidden) // head.share[1], positions=int(wanted.sum()) // head.share[1])
        router_losses = self._router_losses(head, output, index, real) if self._router_weight else None
        return States(self._rows(hidden, index[wanted]), head, index, router_losses, index[wanted])

    def _rows(self, tensor: Tensor, index: Tensor) -> Tensor:
        return tensor[upload(index, self.device)]

    def with_positions(self, inputs: Tensors) -> Tensors:
        """The inputs with `position_ids`, where they don't follow from a token's place in its example."""
        if self.config is not None:
            return inputs
        ids = inputs["input_ids"]  # a user's module may have no defaults for them
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return {"position_ids": positions, "seq_position_ids": torch.zeros_like(ids), **inputs}

    def arguments_for(self, module: nn.Module, inputs: Tensors) -> Tensors:
        """The arguments of the model or of its backbone, for a padded batch or a packed row."""
        arguments = accepted(module, {**inputs, "use_cache": False})
        return {name: upload(v, self.device) if isinstance(v, Tensor) else v for name, v in arguments.items()}

    def generate_arguments(self, prompts: Tensors) -> Tensors:
        """The arguments of the model's own `generate`."""
        return prompts

    def run_backbone(self, inputs: Tensors) -> ModelOutput:
        backbone = backbone_of(self.model)
        return backbone(**self.arguments_for(backbone, inputs))

    def run_packed(
        self,
        inputs: Tensors,
        needed: Tensor,
        mask: Callable[[Tree, Rule, torch.device], Mask] = mask_for,
        mix: Callable[[Tree], Iterable[Override]] | None = None,
    ) -> tuple[ModelOutput, Tensor]:
        """The backbone's output for the row, which holds for the `needed` cells only, and each cell's index in it."""
        is_needed, ranks = needed.cpu().numpy(), self.sequence_group
        lengths = (is_needed * np.arange(1, needed.shape[1] + 1)).max(1)
        tree = build_tree(keys_of(inputs), lengths, self.multiple * (ranks.size if ranks else 1))
        tree.outputs = tree.index[is_needed]
        row = {**inputs, **{name: tree.flatten(value) for name, value in per_token(inputs).items()}}
        row["input_ids"][:, tree.real :] = plain_token(inputs)
        row.setdefault("position_ids", torch.from_numpy(tree.depth)[None].to(needed.device))
        make_mask, index = partial(mask, tree), torch.from_numpy(tree.index).to(needed.device)
        if ranks is None:
            with overriding(mix(tree) if mix else on_tree(self.mixers, tree, self.device)):
                return self.run_row(row, make_mask), index
        row |= {name: value.chunk(ranks.size, 1)[ranks.rank] for name, value in per_token(row).items()}
        output = self.run_row(row, partial(SharedMask, make_mask, ranks))
        output.last_hidden_state = ranks.all_tokens(output.last_hidden_state[0])[None]
        return output, index

    def run_row(self, row: Tensors, make_mask: MaskMaker) -> ModelOutput:
        with attending_with(make_mask, self.config):
            # With a mask, transformers doesn't take a drop in the positions for the start of an example.
            return self.run_backbone({**row, "attention_mask": torch.ones_like(row["input_ids"])})

    @property
    def _router_weight(self) -> float:
        if not (self.training and getattr(self.config, "output_router_logits", False)):
            return 0.0
        return getattr(self.config, "router_aux_loss_coef", None) or getattr(self.config, "aux_loss_coef", 0.0)

    def _router_losses(self, head: Head, output: ModelOutput, index: Tensor, real: Tensor) -> Tensor:
        """The load is balanced within each example. Over a micro-batch, the result would depend on the split."""
        hidden, losses = output.last_hidden_state.flatten(0, 1)[:1].detach(), []
        for own, is_real in zip(index, real, strict=True):
            logits = tuple(self._rows(layer.flatten(0, -2), own[is_real]) for layer in output.router_logits)
            losses.append(head.run(hidden, router_logits=logits).aux_loss.float())
        return self._router_weight * torch.stack(losses)


def accepted(callee: Any, inputs: Tensors) -> Tensors:
    """The inputs that a method, or a module's `forward`, names."""
    names = _parameter_names(type(callee).forward if isinstance(callee, nn.Module) else callee.__func__)
    return {name: value for name, value in inputs.items() if name in names}


@cache
def _parameter_names(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
