"""The model as it was earlier, without a second model: its own layers, with copies of the weights that are trained."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lit_ft.common.batch import Tensors
from lit_ft.compute.network import Network, States
from lit_ft.models.structure import in_eval_mode
from lit_ft.parallel import Verbs

Slots = list[tuple[nn.Module, str, str]]
"""Modules, an attribute of each, and the name of the parameter that it holds."""


class Teacher:
    def __init__(
        self,
        network: Network,
        verbs: Verbs,
        trainable: Mapping[str, nn.Parameter],
        weights: Mapping[str, Tensor] | None,
        sharded: bool,
    ) -> None:
        """Without whole `weights`, it takes the model's present ones. If `sharded`, a rank keeps only its parts."""
        self._network, self._verbs, self._trainable, self._sharded = network, verbs, trainable, sharded
        self._weights = {}
        for name, parameter in trainable.items():
            part = verbs.master(parameter) if weights is None else verbs.part_of(parameter, weights[name])
            self._weights[name] = (part if sharded else verbs.whole_of(parameter, part)).to(verbs.device, copy=True)
        names = {parameter: name for name, parameter in trainable.items()}
        slots = {
            module: [(module, key, names[p]) for key, p in module.named_parameters(recurse=False) if p in names]
            for module in network.model.modules()
        }
        self._in_blocks = {
            block: [slot for module in block.modules() for slot in slots.pop(module, [])]
            for block in (network.blocks() if verbs.shards_weights else ())
        }
        self._outside = [slot for own in slots.values() for slot in own]

    def gather(self) -> dict[str, Tensor]:
        """The whole weights, on the CPU of rank 0. All ranks call this together."""
        if self._sharded:
            return self._verbs.gather(self._trainable, self._weights)
        return {name: weight.cpu() for name, weight in self._weights.items() if self._verbs.rank == 0}

    def states(self, tokens: Tensors) -> States:
        """Call it inside the network's forward pass. The head that it returns keeps the teacher's weights."""
        with in_eval_mode(self._network), torch.no_grad(), self._in_place():
            return self._network.states(tokens)

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_uncover, self._outside)
            self._cover(self._outside)
            for block, slots in self._in_blocks.items():  # one at a time, as a strategy gathers them
                stack.enter_context(block.register_forward_pre_hook(partial(self._cover, slots)))
                stack.enter_context(
                    block.register_forward_hook(partial(_uncover, slots), prepend=True, always_call=True)
                )
            yield

    def _cover(self, slots: Slots, *_: object) -> None:
        """An attribute of the instance hides the parameter from the layer's code, and from nothing else."""
        for module, key, name in slots:
            weight = self._weights[name]
            whole = self._verbs.whole_of(self._trainable[name], weight) if self._sharded else weight
            vars(module)[key] = whole.to(getattr(module, key).dtype)


def _uncover(slots: Slots, *_: object) -> None:
    for module, key, _name in slots:
        vars(module).pop(key, None)
