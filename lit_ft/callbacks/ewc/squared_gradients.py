"""Two ways to the squared gradients of single examples. Neither touches `.grad`, so no strategy reduces anything."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from transformers.pytorch_utils import Conv1D

from lit_ft.common.batch import IGNORE, Tensors
from lit_ft.compute.network import Network, Route, States, TermMaker
from lit_ft.compute.passes import select
from lit_ft.models.structure import without_hooks

Squares = Iterator[tuple[str, Tensor]]
"""Each trainable parameter's name, in order, with a whole fp32 tensor."""


class Subject:
    """What is asked of a Lightning module, looked up once."""

    def __init__(self, module: Any) -> None:
        self.network, self.verbs, self.device, self.passes = module.network, module.verbs, module.device, module.passes
        self.precision, self.shapes = module.trainer.precision_plugin.forward_context, module.shapes()
        self.block_of = {layer: block for block in self.network.blocks() for layer in block.modules()}
        names = {parameter: name for name, parameter in module.trainable().items()}
        self.slots: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in names.values()}
        """For each trainable parameter, the layers that hold it and its name in each."""
        for layer in self.network.model.modules():
            for key, parameter in layer.named_parameters(recurse=False):
                if parameter in names:
                    self.slots[names[parameter]].append((layer, key))


def of_one_example(subject: Subject, tokens: Tensors, term: TermMaker) -> Squares:
    """Works for any model."""
    network, slots = subject.network, subject.slots
    gathered = {
        name: getattr(*own[0]) for name, own in slots.items()
    }  # under FSDP, a pass uses other tensors than those that the optimizer has

    def note(unit: nn.Module | None, *_: Any) -> None:
        gathered.update(
            {name: getattr(*own[0]) for name, own in slots.items() if subject.block_of.get(own[0][0]) is unit}
        )

    def work(network: Network) -> Tensor:
        note(None)
        return network.scores(tokens, [term]).loss

    with subject.verbs.without_reduction(network):
        with ExitStack() as stack, subject.precision():
            for block in network.blocks():
                stack.enter_context(block.register_forward_pre_hook(note))
            loss = network(work)
        gradients = list(torch.autograd.grad(loss, [gathered[name] for name in slots], allow_unused=True))
    for name, shape in subject.shapes.items():
        gradient = gradients.pop(0)
        yield name, torch.zeros(shape, device=subject.device) if gradient is None else gradient.float().square()


def can_go_by_layer(subject: Subject) -> bool:
    """Whether every trained parameter is in a linear layer, a table or a norm of the language model."""
    shapes, of_images = subject.shapes, set(subject.network.image_layers)
    return subject.network.route is not Route.WHOLE and all(
        layer not in of_images
        and (isinstance(layer, nn.Linear | Conv1D | nn.Embedding) or (len(shapes[name]) == 1 and not layer._modules))
        for name, own in subject.slots.items()
        for layer, _ in own
    )


class _Call(NamedTuple):
    layer: nn.Module
    input: Tensor
    output: GradientEdge


def by_layer(subject: Subject, tokens: Tensors, term: TermMaker) -> Squares:
    """One backward pass for a batch that shares no token. A layer's inputs and output gradients give the rest."""
    network, slots, shapes = subject.network, subject.slots, subject.shapes
    calls: dict[nn.Module, _Call] = {}
    head = _HeadSquares(slots)

    def note(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if len(inputs) == 1 and not options and isinstance(output, Tensor) and output.requires_grad:
            calls[layer] = _Call(layer, inputs[0].detach(), get_gradient_edge(output))

    def work(network: Network) -> tuple[Tensor, Tensor | None]:
        states = network.states(tokens)
        return head.loss(network, states, tokens, term), states.place

    with subject.verbs.without_reduction(network):
        with ExitStack() as stack, subject.precision():
            for layer in {layer for own in slots.values() for layer, _ in own}:
                stack.enter_context(layer.register_forward_hook(note, with_kwargs=True))
            loss, place = network(work)
        found = torch.autograd.grad(loss, [call.output for call in calls.values()], allow_unused=True) if calls else ()
    slopes = {layer: slope for layer, slope in zip(calls, found, strict=True) if slope is not None}
    spans = [slice(row[0], row[0] + sum(cell >= 0 for cell in row)) for row in place.tolist()]
    computed = max(span.stop for span in spans)
    for name, own in slots.items():
        square = head.squares.pop(name) if name in head.squares else torch.zeros(shapes[name], device=subject.device)
        for layer, key in own:
            if layer in slopes and slopes[layer].shape[:-1][:2].numel() >= computed:
                for example, gradient in _gradients(calls[layer], slopes[layer], key, shapes[name], spans):
                    square.addcmul_(gradient, gradient)
                    head.add_cross_term(name, example, gradient, square)
        yield name, square


class _HeadSquares:
    """The head takes its gradient in the forward pass, so it goes one example at a time if it is trained."""

    def __init__(self, slots: dict[str, list[tuple[nn.Module, str]]]) -> None:
        self._slots = slots
        self.squares: dict[str, Tensor] = {}
        self._rows: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def loss(self, network: Network, states: States, tokens: Tensors, term: TermMaker) -> Tensor:
        hidden, head = states.hidden, states.head

        def score(part: Tensors, rows: Tensor) -> Tensor:
            labels = part["labels"][:, 1:][part["labels"][:, 1:] != IGNORE].to(rows.device)
            return network.score(head, rows, labels, [term(network, part, labels)]).loss

        if not head.parameters:
            return score(tokens, hidden)
        names = {getattr(*own[0]): name for name, own in self._slots.items()}
        slopes = []
        for example, rows in enumerate(hidden.detach().split((tokens["labels"][:, 1:] != IGNORE).sum(1).tolist())):
            part, rows = select(tokens, [example], tokens["labels"].shape[1]), rows.detach().requires_grad_()
            slope, *gradients = torch.autograd.grad(score(part, rows), [rows, *head.parameters])
            slopes.append(slope)
            for parameter, gradient in zip(head.parameters, gradients, strict=True):
                name, gradient = names[parameter], gradient.float()
                if len(self._slots[name]) > 1:
                    ids = part["input_ids"].unique()
                    self._rows[name, example] = ids, gradient[ids]
                if name not in self.squares:
                    self.squares[name] = torch.zeros_like(gradient)
                self.squares[name].addcmul_(gradient, gradient)
        return (hidden * torch.cat(slopes)).sum()

    def add_cross_term(self, name: str, example: int, gradient: Tensor, square: Tensor) -> None:
        """Of a table that is tied to the head: (a + b)² has 2ab, and a is zero outside the example's ids."""
        if (name, example) in self._rows:
            ids, of_head = self._rows[name, example]
            square[ids] = torch.addcmul(square[ids], gradient[ids], of_head, value=2).clamp_(min=0)


def _gradients(
    call: _Call, slope: Tensor, key: str, shape: torch.Size, spans: list[slice]
) -> Iterator[tuple[int, Tensor]]:
    layer, inputs = call.layer, call.input
    if slope.ndim > 2:  # some models have flattened their examples already
        inputs, slope = inputs.flatten(0, 1), slope.flatten(0, 1)
    inputs, slope = inputs.float() if inputs.is_floating_point() else inputs, slope.float()
    is_linear = isinstance(layer, nn.Linear | Conv1D)
    if not is_linear:
        # Its output is linear in each of its parameters, so any values give the gradient, and none need be gathered.
        layer = without_hooks(layer)
        vars(layer).pop("forward", None)
        vars(layer).update(
            {
                name: slope.new_ones(()).expand(shape).requires_grad_()
                for name, p in layer._parameters.items()
                if p is not None
            }
        )
    for example, span in enumerate(spans):
        x, y = inputs[span], slope[span]
        if not len(x):
            continue
        if not is_linear:
            yield example, torch.autograd.grad(layer(x), getattr(layer, key), y)[0]
        elif key == "bias":
            yield example, y.flatten(0, -2).sum(0)
        else:
            x, y = x.flatten(0, -2), y.flatten(0, -2)
            yield example, y.T @ x if isinstance(layer, nn.Linear) else x.T @ y
