"""The squared gradients of many examples from a single backward pass, for EWC's Fisher.

EWC (Elastic Weight Consolidation) sums them into the Fisher, its measure of how much each weight matters.

The backward pass gives the gradient of each layer's output. That gradient and the layer's input, both cut down to one
example's tokens, give that example's gradient of the layer's weights. Nothing here touches `.grad`, so no strategy
reduces the gradients over the ranks before they are squared.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from transformers.pytorch_utils import Conv1D

from lit_ft.callbacks.ewc.squared_gradients import BatchLoss, ParameterMap, SquaredGradients
from lit_ft.common.batch import Batch
from lit_ft.common.overrides import overriding
from lit_ft.compute.head import sum_over_logits
from lit_ft.compute.network import Route, States


def can_square_by_layer(parameters: ParameterMap) -> bool:
    """Return whether `square_gradients_by_layer` supports this model.

    Every trained parameter must be in a linear layer, an embedding or a norm, and none in the layers for images.
    """
    if parameters.network.route is Route.WHOLE:  # the model's own forward doesn't say where each example's tokens lie
        return False

    image_layers = set(parameters.network.image_layers)
    for name, owners in parameters.owners.items():
        for layer, _ in owners:
            is_norm = len(parameters.shapes[name]) == 1 and not list(layer.children())
            is_supported = is_norm or isinstance(layer, nn.Linear | Conv1D | nn.Embedding)
            if layer in image_layers or not is_supported:
                return False
    return True


class _LayerCall(NamedTuple):
    """A layer's call in the forward pass: its input, and the place of its output in the autograd graph."""

    layer: nn.Module
    input: Tensor
    output: GradientEdge


def square_gradients_by_layer(parameters: ParameterMap, batch: Batch, loss_of: BatchLoss) -> SquaredGradients:
    """Yield each parameter's squared gradients, summed over the examples of a batch.

    The network must compute each example's tokens apart, and not once for a prefix that several examples have.
    """
    head = _HeadSquares(parameters)
    with parameters.engine.backend.without_reduction(parameters.network):
        loss, token_index, calls = _forward_recording_calls(parameters, batch, loss_of, head)
        grad_outputs = _output_gradients(loss, calls)

    spans = _example_spans(token_index)
    token_count = max(span.stop for span in spans)
    for name, owners in parameters.owners.items():
        square = head.squares.pop(name) if name in head.squares else parameters.zeros(name)
        for layer, attribute in owners:
            if layer not in grad_outputs or _count_tokens(grad_outputs[layer]) < token_count:
                continue  # the layer did not see all tokens, so the spans don't describe its input
            shape = parameters.shapes[name]
            for example, gradient in _example_gradients(calls[layer], grad_outputs[layer], attribute, shape, spans):
                square.addcmul_(gradient, gradient)
                head.add_cross_term(name, example, gradient, square)
        yield name, parameters.reduce_if_sharded(name, square)


def _forward_recording_calls(
    parameters: ParameterMap, batch: Batch, loss_of: BatchLoss, head: "_HeadSquares"
) -> tuple[Tensor, Tensor, dict[nn.Module, _LayerCall]]:
    """Run the forward pass, and record the call of each layer that holds a trained parameter.

    Returns:
        The loss, the `(sequences, positions)` index of each position among the computed tokens, and the calls.
    """
    calls: dict[nn.Module, _LayerCall] = {}

    def record_call(layer: nn.Module, args: tuple[Tensor, ...], kwargs: Mapping[str, object], output: object) -> None:
        if len(args) == 1 and not kwargs and isinstance(output, Tensor) and output.requires_grad:
            calls[layer] = _LayerCall(layer, args[0].detach(), get_gradient_edge(output))

    def forward() -> tuple[Tensor, Tensor | None]:
        states = parameters.network.states(batch.inputs, batch.trained)
        return head.compute_loss(states, batch, loss_of), states.token_index

    trained_layers = {owner.layer for owners in parameters.owners.values() for owner in owners}
    with ExitStack() as hooks:
        for layer in trained_layers:
            hooks.enter_context(layer.register_forward_hook(record_call, with_kwargs=True))
        loss, token_index = parameters.engine.run(forward)
    assert token_index is not None
    return loss, token_index, calls


def _output_gradients(loss: Tensor, calls: Mapping[nn.Module, _LayerCall]) -> dict[nn.Module, Tensor]:
    """Compute the gradient of the loss with respect to each recorded layer's output, where it has one."""
    if not calls:
        return {}
    grads = torch.autograd.grad(loss, [call.output for call in calls.values()], allow_unused=True)
    return {layer: grad for layer, grad in zip(calls, grads, strict=True) if grad is not None}


def _example_spans(token_index: Tensor) -> list[slice]:
    """Return each example's range among the computed tokens. `token_index` is -1 at positions that were left out."""
    spans = []
    for indices in token_index.tolist():
        length = sum(index >= 0 for index in indices)
        spans.append(slice(indices[0], indices[0] + length))
    return spans


def _count_tokens(activations: Tensor) -> int:
    """Count the tokens of a tensor shaped `(tokens, features)` or `(sequences, positions, ..., features)`."""
    leading_sizes = activations.shape[:-1]
    return leading_sizes[:2].numel()


class _HeadSquares:
    """The squared gradients of the language-model head's own parameters, summed over a batch's examples.

    The loss computes the head's gradient along with its logits, a chunk at a time, and sums it over all the tokens that
    it is given. So a trained head is given one example at a time.
    """

    def __init__(self, parameters: ParameterMap) -> None:
        self._parameters = parameters
        self.squares: dict[str, Tensor] = {}
        self._tied_gradients: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        """By tied parameter and example: the example's distinct token ids, and the head's gradient at those ids."""

    def compute_loss(self, states: States, batch: Batch, loss_of: BatchLoss) -> Tensor:
        """Fill `squares`, and return a scalar that gives the hidden states the same gradient as the batch's loss.

        `states.hidden` holds the last hidden states at the positions that have a loss: (trained tokens, hidden).
        """
        head = states.head

        def loss_from(hidden: Tensor, sequences: Batch) -> Tensor:
            total, _ = sum_over_logits(head, hidden, [loss_of(sequences)])
            return total

        if not head.parameters:
            return loss_from(states.hidden, batch)

        name_of = {self._parameters.live_tensor(name): name for name in self._parameters.owners}
        hidden_by_example = states.hidden.detach().split(batch.trained.sum(1).tolist())
        hidden_grads = []
        for example, hidden in enumerate(hidden_by_example):
            sequence = batch.select([example])
            hidden = hidden.detach().requires_grad_()  # (trained tokens, hidden)
            grad_hidden, *head_grads = torch.autograd.grad(loss_from(hidden, sequence), [hidden, *head.parameters])
            hidden_grads.append(grad_hidden)
            for parameter, gradient in zip(head.parameters, head_grads, strict=True):
                self._add_square(name_of[parameter], example, sequence, gradient.float())
        return (states.hidden * torch.cat(hidden_grads)).sum()

    def _add_square(self, name: str, example: int, sequence: Batch, gradient: Tensor) -> None:
        """Add the square of one example's gradient, and keep what `add_cross_term` needs if the weight is tied."""
        is_tied = len(self._parameters.owners[name]) > 1
        if is_tied:
            token_ids = sequence.inputs["input_ids"].unique()
            self._tied_gradients[name, example] = token_ids, gradient[token_ids]

        if name not in self.squares:
            self.squares[name] = torch.zeros_like(gradient)
        self.squares[name].addcmul_(gradient, gradient)

    def add_cross_term(self, name: str, example: int, gradient: Tensor, square: Tensor) -> None:
        """Add the term 2ab of (a + b)² to `square`, for an embedding matrix that is tied to the head.

        Here a is `gradient`, from the embedding lookup, and b is the head's gradient. Both are `(vocabulary, hidden)`,
        and a is zero outside the example's token ids. Other parameters are left as they are.
        """
        if (name, example) not in self._tied_gradients:
            return
        token_ids, grad_head = self._tied_gradients[name, example]
        square[token_ids] = torch.addcmul(square[token_ids], gradient[token_ids], grad_head, value=2).clamp_(min=0)


def _example_gradients(
    call: _LayerCall, grad_output: Tensor, attribute: str, shape: torch.Size, spans: list[slice]
) -> Iterator[tuple[int, Tensor]]:
    """Yield each example's index and its fp32 gradient of one of a layer's parameters.

    Args:
        call: The layer and its input.
        grad_output: The gradient of the layer's output: `(sequences, positions, ..., features)`, or
            `(tokens, features)` in models that have flattened their sequences already.
        attribute: The parameter's name in the layer, such as `weight`.
        shape: The parameter's whole shape.
        spans: Each example's range among the flattened tokens.
    """
    layer = call.layer
    inputs = call.input
    if grad_output.ndim > 2:
        inputs = inputs.flatten(0, 1)
        grad_output = grad_output.flatten(0, 1)
    if inputs.is_floating_point():
        inputs = inputs.float()
    grad_output = grad_output.float()

    # An embedding's or a norm's output is linear in each of its parameters, so any values give the same gradient.
    # Ones stand in for the real values, which would have to be gathered.
    stand_ins = {
        name: grad_output.new_ones(()).expand(shape).requires_grad_()
        for name, _ in layer.named_parameters(recurse=False)
    }
    for example, span in enumerate(spans):
        example_input = inputs[span]
        example_grad = grad_output[span]
        if not len(example_input):
            continue
        if isinstance(layer, nn.Linear | Conv1D):
            yield example, _linear_gradient(layer, attribute, example_input, example_grad)
        else:
            with overriding((layer, name, ones) for name, ones in stand_ins.items()):
                output = layer.forward(example_input)  # without the layer's hooks
            yield example, torch.autograd.grad(output, stand_ins[attribute], example_grad)[0]


def _linear_gradient(layer: nn.Module, attribute: str, inputs: Tensor, grad_output: Tensor) -> Tensor:
    """Compute the gradient of a linear layer's weight or bias from `(..., in)` inputs and `(..., out)` gradients."""
    grad_output = grad_output.flatten(0, -2)
    if attribute == "bias":
        return grad_output.sum(0)
    inputs = inputs.flatten(0, -2)
    if isinstance(layer, nn.Linear):
        return grad_output.T @ inputs  # (out, in)
    return inputs.T @ grad_output  # Conv1D stores its weight as (in, out)
