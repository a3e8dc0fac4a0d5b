"""Which parts of a model are replaced by their fused forms in one run."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from lit_ft._compat.torch import has_hooks
from lit_ft.common.overrides import Override, new_forward
from lit_ft.compute.cpu.prepacked import can_prepack, pays
from lit_ft.compute.fused.block import FusedBlock, is_llama_block
from lit_ft.compute.fused.layers import PrepackedLinear, fused_forward
from lit_ft.compute.fused.mlp import FusedMLP, is_llama_mlp
from lit_ft.compute.fused.module import FusedModule
from lit_ft.compute.fused.stored import is_linear
from lit_ft.models.structure import blocks_of, decoder_of

MOST_PREPACKED_BYTES = 2**30  # what doesn't fit goes without; the gain is that of small layers anyway
_FEWEST_BYTES = 2**17


class Fusions:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._layers: list[Override] = []
        self._conditional: list[FusedModule | PrepackedLinear] = []
        self._last_block: Sequence[nn.Module] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusions, ()  # oneDNN's tensors can't be copied or pickled

    def find(self, model: nn.Module, prepack_in: torch.dtype | None, training: bool) -> None:
        """With `prepack_in`, constant weights may be copied in that dtype into the layout of the CPU's matmul."""
        self._layers = [
            new_forward(module, forward) for module in model.modules() if (forward := fused_forward(module))
        ]
        is_worth_it = prepack_in and pays(prepack_in, training) and can_prepack(prepack_in)
        prepacked = _prepack(model, prepack_in, training) if prepack_in and is_worth_it else []
        taken = {module for fused in prepacked for module in fused.module.modules()}
        blocks = blocks_of(decoder_of(model))
        self._conditional = [*prepacked]
        for module in (module for block in blocks for module in block.modules()):
            if (kind := _fused_kind(module)) and taken.isdisjoint(module.modules()):
                self._conditional.append(kind(module, None, training))
                taken.update(module.modules())
        self._last_block = blocks[-1:]

    def overrides(self) -> Iterator[Override]:
        yield from self._layers
        for fused in self._conditional:
            if "forward" not in vars(fused.module) and fused.prepare():
                yield new_forward(fused.module, fused)
                if isinstance(fused, FusedBlock) and fused.module in self._last_block:
                    # A hook might look at the other rows. As an override, this holds when backward repeats the block.
                    yield fused, "skips_unread_rows", not has_hooks(fused.module)


def _fused_kind(module: nn.Module) -> type[FusedModule] | None:
    return FusedBlock if is_llama_block(module) else FusedMLP if is_llama_mlp(module) else None


@torch.no_grad()
def _prepack(model: nn.Module, dtype: torch.dtype, training: bool) -> list[FusedModule | PrepackedLinear]:
    """From the head down, for as long as there is room."""
    found, room, unvisited = [], MOST_PREPACKED_BYTES, [model]
    while unvisited:
        module = unvisited.pop()
        kind = PrepackedLinear if is_linear(module) else _fused_kind(module)
        fused = kind(module, dtype, training) if kind else None
        if fused and _FEWEST_BYTES <= fused.bytes <= room and fused.prepare():
            found.append(fused)
            room -= fused.bytes
        elif not (isinstance(fused, FusedModule) and fused.prepare()):  # such a one is fused on its stored weights
            unvisited += [child for name, child in module.named_children() if not name.startswith("lora_")]
    return found
