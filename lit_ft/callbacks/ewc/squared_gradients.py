"""The squared gradient of a single example, for EWC's Fisher, and a map of the parameters that it is taken for.

EWC (Elastic Weight Consolidation) sums these squares over examples into the Fisher, its measure of how much each
weight matters. Nothing here touches `.grad`, so no strategy reduces the gradients over the ranks before they are
squared.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ft.common.batch import Batch
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import LogitSum, sum_over_logits

BatchLoss = Callable[[Batch], LogitSum]
"""Gives the loss to differentiate for a batch, as a sum over the logits that is yet to be computed."""
SquaredGradients = Iterator[tuple[str, Tensor]]
"""Each trainable parameter's name, in order, with its squared gradient in fp32.

With sharded weights that is this rank's shard of the sum over all ranks. Otherwise it is whole, and this rank's alone.
"""


class Owner(NamedTuple):
    """A layer that holds a parameter, and the name of the attribute that holds it, such as `weight`."""

    layer: nn.Module
    attribute: str


class ParameterMap:
    """A record of where each trainable parameter lies in the model, which is looked up once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.network = engine.network
        self.shapes = engine.shapes()
        """The unsharded shape of each trainable parameter, by name."""
        self.block_of = {layer: block for block in self.network.blocks() for layer in block.modules()}
        """The transformer block that contains a layer. Layers outside the blocks are absent."""
        self._trainable = engine.trainable()

        self.owners: dict[str, list[Owner]] = {name: [] for name in self._trainable}
        """The layers that hold each trainable parameter. A tied parameter has several."""
        name_of = {parameter: name for name, parameter in self._trainable.items()}
        for layer in self.network.model.modules():
            for attribute, parameter in layer.named_parameters(recurse=False):
                if parameter in name_of:
                    self.owners[name_of[parameter]].append(Owner(layer, attribute))

    def live_tensor(self, name: str) -> Tensor:
        """Return the tensor that a parameter's layer holds at this moment.

        During a forward pass under FSDP that is the gathered weight, and not the shard that the optimizer has.
        """
        layer, attribute = self.owners[name][0]
        return getattr(layer, attribute)

    def zeros(self, name: str) -> Tensor:
        """Return zeros of a parameter's whole shape, on the network's device."""
        return torch.zeros(self.shapes[name], device=self.network.device)

    def reduce_scatter(self, name: str, square: Tensor) -> Tensor:
        """Sum a tensor of a parameter's whole shape over all ranks, and return this rank's shard of the sum."""
        backend = self.engine.backend
        parameter = self._trainable[name]
        shard = backend.shard_of(parameter, backend.all_reduce(square))
        return shard.to(backend.master(parameter).device, copy=backend.world_size > 1)

    def reduce_if_sharded(self, name: str, square: Tensor) -> Tensor:
        """Reduce-scatter a squared gradient at once if the weights are sharded, or else return it whole.

        With sharded weights no rank can hold the whole Fisher, and all ranks run the same passes anyway.
        """
        return self.reduce_scatter(name, square) if self.engine.backend.shards_weights else square


def square_gradient_of_example(parameters: ParameterMap, batch: Batch, loss_of: BatchLoss) -> SquaredGradients:
    """Yield each parameter's squared gradient for a batch of one example. This works for any model."""
    network = parameters.network
    squares: dict[str, Tensor] = {}

    def keep_square(name: str, gradient: Tensor) -> Tensor:
        """Keep a gradient's square, and hand autograd zeros that take no memory, so that the gradient can be freed."""
        squares[name] = parameters.reduce_if_sharded(name, gradient.float().square())
        return gradient.new_zeros(()).expand_as(gradient)

    with parameters.engine.backend.without_reduction(network):
        loss, weights = _forward_recording_weights(parameters, batch, loss_of)
        with ExitStack() as hooks:
            for name, weight in weights.items():
                hooks.enter_context(weight.register_hook(partial(keep_square, name)))
            torch.autograd.grad(loss, list(weights.values()), allow_unused=True)

    for name in parameters.shapes:
        if name in squares:
            yield name, squares.pop(name)
        else:  # the example did not use this parameter
            yield name, parameters.reduce_if_sharded(name, parameters.zeros(name))


def _forward_recording_weights(
    parameters: ParameterMap, batch: Batch, loss_of: BatchLoss
) -> tuple[Tensor, dict[str, Tensor]]:
    """Compute a batch's loss, and return it with the tensor that the pass used for each trainable parameter.

    FSDP puts a block's gathered weights in place only while the block runs, so they are recorded as it starts.
    """
    network = parameters.network
    weights = {name: parameters.live_tensor(name) for name in parameters.owners}

    def record_weights(block: nn.Module | None, *_: object) -> None:
        """Record the tensors that a block holds, or for None, those outside all blocks."""
        for name, owners in parameters.owners.items():
            if parameters.block_of.get(owners[0].layer) is block:
                weights[name] = parameters.live_tensor(name)

    def forward() -> Tensor:
        record_weights(None)
        states = network.states(batch.inputs, batch.trained)
        total, _ = sum_over_logits(states.head, states.hidden, [loss_of(batch)])
        return total

    with ExitStack() as hooks:
        for block in network.blocks():
            hooks.enter_context(block.register_forward_pre_hook(record_weights))
        loss = parameters.engine.run(forward)
    return loss, weights
