"""One forward pass from a padded batch to its loss. This module is what strategies shard."""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.batch import IGNORE, Tensors, TokenScores
from lit_ft.models.attention import attending_over
from lit_ft.models.head import Head, NoHead, Term, score
from lit_ft.models.packing import build_tree


class Route(Enum):
    PACKED = "packed, with shared prefixes computed once and a chunked head"
    PADDED = "padded, with a chunked head"
    WHOLE = "padded, through the model's own forward"


class States(NamedTuple):
    """What the head needs."""

    hidden: Tensor
    """One row for each trained position, in the order of the batch."""
    head: Head | NoHead
    router_loss: Tensor | None = None
    """Summed over trained tokens, like the other terms."""


TermMaker = Callable[["Network", Tensors, Tensor], Term]
"""Given the network, the batch and the labels of its trained positions."""


class Network(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.route = Route.WHOLE
        self.compute_dtype = torch.float32

    @property
    def config(self) -> Any:
        config: Any = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    def forward(self, work: Callable[["Network"], Any]) -> Any:
        """Run `work` with the weights outside the blocks gathered."""
        return work(self)

    def scores(self, tokens: Tensors, makers: Sequence[TermMaker]) -> TokenScores:
        shifted = tokens["labels"][:, 1:]
        labels = shifted[shifted != IGNORE]
        terms = [make(self, tokens, labels) for make in makers]
        hidden, head, router_loss = self.states(tokens)
        vocabulary = hidden.shape[-1] if isinstance(head, NoHead) else self.config.vocab_size
        scores = score(head, hidden, labels, terms, vocabulary)
        if router_loss is None:
            return scores
        return scores._replace(loss=scores.loss + router_loss, terms={**scores.terms, "router": router_loss.detach()})

    def states(self, tokens: Tensors) -> States:
        trained = torch.nn.functional.pad(tokens["labels"][:, 1:] != IGNORE, (0, 1))
        inputs = {name: value for name, value in tokens.items() if name != "labels"}
        if self.route is Route.WHOLE:
            output = self.model(inputs.pop("input_ids"), **accepted(self.model, {**inputs, "use_cache": False}))
            return States((output if isinstance(output, Tensor) else output.logits)[trained], NoHead())
        if self.route is Route.PACKED:
            output, place = self._packed(inputs, trained)
        else:
            output = self.backbone_output(inputs)
            place = torch.arange(trained.numel(), device=trained.device).view_as(trained)
        hidden = output.last_hidden_state.flatten(0, 1)
        head = Head(self.model, self.model.base_model, output)
        router_loss = None
        if self._router_weight:
            router_loss = self._router_loss(head, output, place, tokens["attention_mask"].bool(), trained)
        return States(hidden[place[trained]], head, router_loss)

    def backbone_output(self, inputs: Tensors) -> Any:
        backbone = self.model.base_model
        return backbone(**accepted(backbone, {**inputs, "use_cache": False}))

    def _packed(self, inputs: Tensors, trained: Tensor) -> tuple[Any, Tensor]:
        # Nothing after the last trained position matters, except to a router's statistics.
        needed = inputs.pop("attention_mask").bool() if self._router_weight else trained
        inputs = accepted(self.model.base_model, {n: v for n, v in inputs.items() if n != "attention_mask"})
        lengths = (needed.cpu().numpy() * np.arange(1, needed.shape[1] + 1)).max(1)
        lengths[0] = max(1, lengths[0])  # even a filler runs every layer, in step with the other ranks
        # A CPU compiles a bf16 matmul for each new shape and keeps it, so shapes should be few.
        multiple = 16 if trained.device.type == "cpu" and self.compute_dtype != torch.float32 else 1
        tree = build_tree(torch.stack(list(inputs.values()), -1).cpu().numpy(), lengths, multiple)
        row = {name: tree.flatten(value) for name, value in inputs.items()}
        row.setdefault("position_ids", torch.from_numpy(tree.depth)[None].to(trained.device))
        # With a mask, transformers doesn't take a drop in the positions for the start of an example.
        row["attention_mask"] = torch.ones_like(row["input_ids"])
        with attending_over(tree, self.config):
            return self.backbone_output(row), torch.from_numpy(tree.place).to(trained.device)

    @property
    def _router_weight(self) -> float:
        if not (self.training and getattr(self.config, "output_router_logits", False)):
            return 0.0
        return getattr(self.config, "router_aux_loss_coef", None) or getattr(self.config, "aux_loss_coef", 0.0)

    def _router_loss(self, head: Head | NoHead, output: Any, place: Tensor, real: Tensor, trained: Tensor) -> Tensor:
        """The load is balanced within each example. Over a micro-batch, the result would depend on the split."""
        assert isinstance(head, Head)
        hidden = output.last_hidden_state.flatten(0, 1)[:1].detach()
        total = hidden.new_zeros((), dtype=torch.float32)
        for own, is_real, count in zip(place, real, trained.sum(1), strict=True):
            logits = tuple(layer.flatten(0, -2)[own[is_real]] for layer in output.router_logits)
            total = total + count * head.run(hidden, router_logits=logits).aux_loss
        return self._router_weight * total


def accepted(module: nn.Module, inputs: Tensors) -> Tensors:
    """The inputs that the module's `forward` names."""
    names = _parameter_names(type(module).forward)
    return {name: value for name, value in inputs.items() if name in names}


@cache
def _parameter_names(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
