"""Two ways to the squared gradients of single examples. Neither touches `.grad`, so no strategy reduces anything."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from transformers.pytorch_utils import Conv1D

from lit_ft.common.batch import Batch
from lit_ft.common.overrides import overriding
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import LogitSum, sum_over_logits
from lit_ft.compute.network import Route, States

BatchLoss = Callable[[Batch], LogitSum]
Squares = Iterator[tuple[str, Tensor]]
"""Each trainable parameter's name, in order, with an fp32 tensor as `ParameterMap.kept` leaves it."""


class ParameterMap:
    """Where each trainable parameter lies in the model, looked up once."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.network, self.shapes = engine, engine.network, engine.shapes()
        self.block_of = {layer: block for block in self.network.blocks() for layer in block.modules()}
        names = {parameter: name for name, parameter in engine.trainable().items()}
        self.slots: dict[str, list[tuple[nn.Module, str]]] = {name: [] for name in names.values()}
        """For each trainable parameter, the layers that hold it and its name in each."""
        for layer in self.network.model.modules():
            for key, parameter in layer.named_parameters(recurse=False):
                if parameter in names:
                    self.slots[names[parameter]].append((layer, key))
        self._trainable = engine.trainable()

    def over_ranks(self, name: str, square: Tensor) -> Tensor:
        """This rank's shard of the sum over all ranks."""
        backend, parameter = self.engine.backend, self._trainable[name]
        own = backend.shard_of(parameter, backend.all_reduce(square))
        return own.to(backend.master(parameter).device, copy=backend.world_size > 1)

    def kept(self, name: str, square: Tensor) -> Tensor:
        """Where no rank can hold the whole, ranks run the same passes and share out each square at once."""
        return self.over_ranks(name, square) if self.engine.backend.shards_weights else square


def of_one_example(layout: ParameterMap, batch: Batch, term: BatchLoss) -> Squares:
    """The squared gradient of a batch of one example. It works for any model."""
    network, slots = layout.network, layout.slots
    # Under FSDP, a pass uses other tensors than those that the optimizer has.
    gathered = {name: getattr(*own[0]) for name, own in slots.items()}

    def note(unit: nn.Module | None, *_: Any) -> None:
        gathered.update(
            {name: getattr(*own[0]) for name, own in slots.items() if layout.block_of.get(own[0][0]) is unit}
        )

    squares: dict[str, Tensor] = {}

    def take(name: str, gradient: Tensor) -> Tensor:
        """Autograd is left with a stand-in of no size, so the whole gradient never exists."""
        squares[name] = layout.kept(name, gradient.float().square())
        return gradient.new_zeros(()).expand_as(gradient)

    def work() -> Tensor:
        note(None)
        hidden, head, *_ = network.states(batch.inputs, batch.trained)
        return sum_over_logits(head, hidden, [term(batch)])[0]

    with layout.engine.backend.without_reduction(network):
        with ExitStack() as stack:
            for block in network.blocks():
                stack.enter_context(block.register_forward_pre_hook(note))
            loss = layout.engine.run(work)
        with ExitStack() as stack:
            for name in slots:
                stack.enter_context(gathered[name].register_hook(partial(take, name)))
            torch.autograd.grad(loss, [gathered[name] for name in slots], allow_unused=True)
    for name, shape in layout.shapes.items():
        yield (
            name,
            squares.pop(name) if name in squares else layout.kept(name, torch.zeros(shape, device=network.device)),
        )


def can_go_by_layer(layout: ParameterMap) -> bool:
    """Whether every trained parameter is in a linear layer, a table or a norm of the language model."""
    shapes, of_images = layout.shapes, set(layout.network.image_layers)
    return layout.network.route is not Route.WHOLE and all(
        layer not in of_images
        and (
            isinstance(layer, nn.Linear | Conv1D | nn.Embedding)
            or (len(shapes[name]) == 1 and not list(layer.children()))
        )
        for name, own in layout.slots.items()
        for layer, _ in own
    )


class _Call(NamedTuple):
    layer: nn.Module
    input: Tensor
    output: GradientEdge


def by_layer(layout: ParameterMap, batch: Batch, term: BatchLoss) -> Squares:
    """One backward pass for a batch that shares no token. A layer's inputs and output gradients give the rest."""
    network, slots, shapes = layout.network, layout.slots, layout.shapes
    calls: dict[nn.Module, _Call] = {}
    head = _HeadSquares(slots)

    def note(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if len(inputs) == 1 and not options and isinstance(output, Tensor) and output.requires_grad:
            calls[layer] = _Call(layer, inputs[0].detach(), get_gradient_edge(output))

    def work() -> tuple[Tensor, Any]:
        states = network.states(batch.inputs, batch.trained)
        return head.loss(states, batch, term), states.token_index

    with layout.engine.backend.without_reduction(network):
        with ExitStack() as stack:
            for layer in {layer for own in slots.values() for layer, _ in own}:
                stack.enter_context(layer.register_forward_hook(note, with_kwargs=True))
            loss, index = layout.engine.run(work)
        found = torch.autograd.grad(loss, [call.output for call in calls.values()], allow_unused=True) if calls else ()
    grads = {layer: grad for layer, grad in zip(calls, found, strict=True) if grad is not None}
    spans = [slice(row[0], row[0] + sum(cell >= 0 for cell in row)) for row in index.tolist()]
    computed = max(span.stop for span in spans)
    for name, own in slots.items():
        square = head.squares.pop(name) if name in head.squares else torch.zeros(shapes[name], device=network.device)
        for layer, key in own:
            if layer in grads and grads[layer].shape[:-1][:2].numel() >= computed:
                for example, gradient in _gradients(calls[layer], grads[layer], key, shapes[name], spans):
                    square.addcmul_(gradient, gradient)
                    head.add_cross_term(name, example, gradient, square)
        yield name, layout.kept(name, square)


class _HeadSquares:
    """The head takes its gradient in the forward pass, so it goes one example at a time if it is trained."""

    def __init__(self, slots: dict[str, list[tuple[nn.Module, str]]]) -> None:
        self._slots = slots
        self.squares: dict[str, Tensor] = {}
        self._rows: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def loss(self, states: States, batch: Batch, term: BatchLoss) -> Tensor:
        hidden, head = states.hidden, states.head

        def score(part: Batch, rows: Tensor) -> Tensor:
            return sum_over_logits(head, rows, [term(part)])[0]

        if not head.parameters:
            return score(batch, hidden)
        names = {getattr(*own[0]): name for name, own in self._slots.items()}
        grads = []
        for example, rows in enumerate(hidden.detach().split(batch.trained.sum(1).tolist())):
            part, rows = batch.select([example]), rows.detach().requires_grad_()
            grad, *gradients = torch.autograd.grad(score(part, rows), [rows, *head.parameters])
            grads.append(grad)
            for parameter, gradient in zip(head.parameters, gradients, strict=True):
                name, gradient = names[parameter], gradient.float()
                if len(self._slots[name]) > 1:
                    ids = part.inputs["input_ids"].unique()
                    self._rows[name, example] = ids, gradient[ids]
                if name not in self.squares:
                    self.squares[name] = torch.zeros_like(gradient)
                self.squares[name].addcmul_(gradient, gradient)
        return (hidden * torch.cat(grads)).sum()

    def add_cross_term(self, name: str, example: int, gradient: Tensor, square: Tensor) -> None:
        """For a table that is tied to the head: (a + b)² has 2ab, and a is zero outside the example's ids."""
        if (name, example) in self._rows:
            ids, of_head = self._rows[name, example]
            square[ids] = torch.addcmul(square[ids], gradient[ids], of_head, value=2).clamp_(min=0)


def _gradients(
    call: _Call, grad: Tensor, key: str, shape: torch.Size, spans: list[slice]
) -> Iterator[tuple[int, Tensor]]:
    layer, inputs = call.layer, call.input
    if grad.ndim > 2:  # some models have flattened their examples already
        inputs, grad = inputs.flatten(0, 1), grad.flatten(0, 1)
    inputs, grad = inputs.float() if inputs.is_floating_point() else inputs, grad.float()
    is_linear = isinstance(layer, nn.Linear | Conv1D)
    # Another layer's output is linear in each of its parameters, so any values give the gradient, ungathered.
    ones = {n: grad.new_ones(()).expand(shape).requires_grad_() for n, _ in layer.named_parameters(recurse=False)}
    for example, span in enumerate(spans):
        x, y = inputs[span], grad[span]
        if not len(x):
            continue
        if not is_linear:
            with overriding((layer, name, value) for name, value in ones.items()):
                output = layer.forward(x)  # without its hooks
            yield example, torch.autograd.grad(output, ones[key], y)[0]
        elif key == "bias":
            yield example, y.flatten(0, -2).sum(0)
        else:
            x, y = x.flatten(0, -2), y.flatten(0, -2)
            yield example, y.T @ x if isinstance(layer, nn.Linear) else x.T @ y
