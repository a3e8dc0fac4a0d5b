"""One forward pass from a padded batch to its loss. This module is what strategies shard.

A batch stays on the host, where the row and its indices are worked out, so a pass never waits for the device.
"""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.common.batch import IGNORE, Tensors, TokenScores, upload
from lit_ft.compute.attention import Mask, Rule, attending_with
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.fused import Shortcuts, reading_only
from lit_ft.compute.head import Head, NoHead, Term, score
from lit_ft.compute.tree import Tree, build_tree, keys_of, per_token
from lit_ft.models.structure import blocks_of


class Route(Enum):
    PACKED = "packed, with shared prefixes computed once and a chunked head"
    PADDED = "padded, with a chunked head"
    WHOLE = "padded, through the model's own forward"


class States(NamedTuple):
    """What the head needs."""

    hidden: Tensor
    """One row for each trained position, in the order of the batch."""
    head: Head | NoHead
    place: Tensor | None = None
    """For each cell of the batch, its row among the tokens that the backbone computed, or -1."""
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
        self.device = torch.device("cpu")
        self.image_layers: list[nn.Module] = []
        self.shortcuts = Shortcuts()

    @property
    def config(self) -> Any:
        config: Any = getattr(self.model, "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    def blocks(self) -> list[nn.Module]:
        """What strategies gather one at a time. Every pass runs each of them once."""
        return blocks_of(self.model)

    def forward(self, work: Callable[["Network"], Any]) -> Any:
        """Run `work` with the weights outside the blocks gathered."""
        with self.shortcuts.in_use():
            return work(self)

    def scores(self, tokens: Tensors, makers: Sequence[TermMaker]) -> TokenScores:
        shifted = tokens["labels"][:, 1:]
        trained = shifted != IGNORE
        is_reference = references(tokens)[:, None].expand_as(trained)[trained]
        own, others = (upload(rows.nonzero()[:, 0], self.device) for rows in (~is_reference, is_reference))
        labels = upload(shifted[trained], self.device)
        terms = [make(self, tokens, labels[own]) for make in makers]
        hidden, head, _, router_loss = self.states(tokens)
        if "is_reference" not in tokens:
            scores = self.score(head, hidden, labels, terms)
        else:
            scores = self.score(head, hidden[own], labels[own], [term for term in terms if not term.on_reference])
            more = self.score(head, hidden[others], labels[others], [term for term in terms if term.on_reference])
            scores = scores._replace(loss=scores.loss + more.loss, terms={**scores.terms, **more.terms})
        if router_loss is None:
            return scores
        return scores._replace(loss=scores.loss + router_loss, terms={**scores.terms, "router": router_loss.detach()})

    def score(self, head: Head | NoHead, hidden: Tensor, labels: Tensor, terms: Sequence[Term]) -> TokenScores:
        vocabulary = hidden.shape[-1] if isinstance(head, NoHead) else self.config.vocab_size
        return score(head, hidden, labels, terms, vocabulary)

    def states(self, tokens: Tensors) -> States:
        trained = torch.nn.functional.pad(tokens["labels"][:, 1:] != IGNORE, (0, 1))
        tokens = self.with_positions(tokens)
        if self.route is Route.WHOLE:
            inputs = self.inputs_for(self.model, tokens)
            output = self.model(inputs.pop("input_ids", upload(tokens["input_ids"], self.device)), **inputs)
            logits = output if isinstance(output, Tensor) else output[0] if type(output) is tuple else output.logits
            return States(self._rows(logits.flatten(0, 1), trained.flatten().nonzero()[:, 0]), NoHead())
        real = tokens["attention_mask"].bool()
        if self.route is Route.PACKED:
            # Nothing after the last trained position matters, except to a router's statistics.
            output, place = self.run_packed(tokens, real if self._router_weight else trained)
        else:
            output = self.run_backbone(tokens)
            place = torch.arange(trained.numel(), device=trained.device).view_as(trained)
        hidden, head = output.last_hidden_state.flatten(0, 1), self.head(output)
        router_loss = None
        if self._router_weight:
            router_loss = self._router_loss(head, output, place, real, trained & ~references(tokens)[:, None])
        return States(self._rows(hidden, place[trained]), head, place, router_loss)

    def _rows(self, tensor: Tensor, index: Tensor) -> Tensor:
        return tensor[upload(index, self.device)]

    def head(self, output: Any) -> Head:
        return Head(self.model, self.model.base_model, output)

    def with_positions(self, tokens: Tensors) -> Tensors:
        """The batch with `position_ids`, where they don't follow from a token's place in its example."""
        if self.config is not None:
            return tokens
        ids = tokens["input_ids"]  # a user's module may have no defaults for them
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return {"position_ids": places, "seq_position_ids": torch.zeros_like(ids), **tokens}

    def inputs_for(self, module: nn.Module, tokens: Tensors) -> Tensors:
        """The arguments of the model or of its backbone, for a padded batch or a packed row."""
        inputs = {name: value for name, value in tokens.items() if name != "labels"}
        inputs = accepted(module, {**inputs, "use_cache": False})
        return {name: upload(v, self.device) if isinstance(v, Tensor) else v for name, v in inputs.items()}

    def prompt_inputs(self, prompts: Tensors) -> Tensors:
        """The arguments of the model's own `generate`."""
        return prompts

    def run_backbone(self, tokens: Tensors) -> Any:
        backbone = self.model.base_model
        return backbone(**self.inputs_for(backbone, tokens))

    def run_packed(
        self, tokens: Tensors, needed: Tensor, mask: Callable[[Tree, Rule, torch.device], Mask] = mask_for
    ) -> tuple[Any, Tensor]:
        """The backbone's output for the row, which holds for the `needed` cells only, and each cell's place in it."""
        is_needed = needed.cpu().numpy()
        lengths = (is_needed * np.arange(1, needed.shape[1] + 1)).max(1)
        # A CPU compiles a bf16 matmul for each new shape and keeps it, so shapes should be few.
        multiple = 16 if self.device.type == "cpu" and self.compute_dtype != torch.float32 else 1
        tree = build_tree(keys_of(tokens), lengths, multiple)
        row = {**tokens, **{name: tree.flatten(value) for name, value in per_token(tokens).items()}}
        row.setdefault("position_ids", torch.from_numpy(tree.depth)[None].to(needed.device))
        with reading_only(tree.place[is_needed], tree, self.blocks()):
            return self.run_row(row, partial(mask, tree)), torch.from_numpy(tree.place).to(needed.device)

    def run_row(self, row: Tensors, make_mask: Callable[[Rule, torch.device], Mask]) -> Any:
        with attending_with(make_mask, self.config):
            # With a mask, transformers doesn't take a drop in the positions for the start of an example.
            return self.run_backbone({**row, "attention_mask": torch.ones_like(row["input_ids"])})

    @property
    def _router_weight(self) -> float:
        if not (self.training and getattr(self.config, "output_router_logits", False)):
            return 0.0
        return getattr(self.config, "router_aux_loss_coef", None) or getattr(self.config, "aux_loss_coef", 0.0)

    def _router_loss(self, head: Head, output: Any, place: Tensor, real: Tensor, trained: Tensor) -> Tensor:
        """The load is balanced within each example. Over a micro-batch, the result would depend on the split."""
        hidden = output.last_hidden_state.flatten(0, 1)[:1].detach()
        total = hidden.new_zeros((), dtype=torch.float32)
        for own, is_real, count in zip(place, real, trained.sum(1).tolist(), strict=True):
            logits = tuple(self._rows(layer.flatten(0, -2), own[is_real]) for layer in output.router_logits)
            total = total + count * head.run(hidden, router_logits=logits).aux_loss
        return self._router_weight * total


def references(tokens: Tensors) -> Tensor:
    """Which examples of a batch are there for the terms with `on_reference` alone."""
    ids = tokens["input_ids"]
    return tokens.get("is_reference", ids.new_zeros(len(ids), dtype=torch.bool))


def accepted(callee: Any, inputs: Tensors) -> Tensors:
    """The inputs that a method, or a module's `forward`, names."""
    names = _parameter_names(type(callee).forward if isinstance(callee, nn.Module) else callee.__func__)
    return {name: value for name, value in inputs.items() if name in names}


@cache
def _parameter_names(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
