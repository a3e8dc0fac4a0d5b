"""The choice of which modules of a model are replaced by their fused forms in a run.

A fused form is a faster replacement for a module's `forward`. It is put in place by an override, which sets an
attribute for the length of one forward pass. A prepacked weight is a copy of a constant weight in the layout of the
CPU's matmul.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from lit_ft._compat.torch import has_hooks
from lit_ft.common.overrides import Override, new_forward
from lit_ft.compute.cpu.prepacked import can_prepack, is_worthwhile
from lit_ft.compute.fused.block import FusedBlock, is_llama_block
from lit_ft.compute.fused.layers import PrepackedLinear, fused_forward
from lit_ft.compute.fused.mlp import FusedMLP, is_llama_mlp
from lit_ft.compute.fused.module import FusedModule
from lit_ft.compute.fused.stored import is_linear
from lit_ft.models.structure import blocks_of, decoder_of

MAX_PREPACKED_BYTES = 2**30
"""The memory for prepacked copies of weights. Layers that don't fit get none; small ones gain the most anyway."""
_MIN_PREPACKED_BYTES = 2**17
"""A module whose copies would be smaller than this is not prepacked."""


class Fusions:
    """The fused forms of a model's modules, which a forward pass puts in place as overrides of their `forward`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all fused forms, which frees their prepacked weights."""
        self._layer_overrides: list[Override] = []
        """The replacements for single layers, which every pass uses."""
        self._fused_modules: list[FusedModule | PrepackedLinear] = []
        """The replacements that are asked before each pass whether they can be used."""
        self._last_block: Sequence[nn.Module] = []
        """The decoder's last block, or nothing if the model has no blocks."""

    def __reduce__(self) -> tuple[type["Fusions"], tuple[()]]:
        """Copy and pickle as an empty instance, because prepacked (oneDNN) tensors allow neither."""
        return Fusions, ()

    def find(self, model: nn.Module, prepack_in: torch.dtype | None, training: bool) -> None:
        """Choose the fused forms for a model's modules, in place of any chosen before.

        Args:
            model: The model. It is not changed.
            prepack_in: The dtype in which constant weights may be copied into the CPU matmul's layout, or None.
            training: Whether backward passes will run.
        """
        self._layer_overrides = [
            new_forward(module, forward) for module in model.modules() if (forward := fused_forward(module))
        ]

        prepacked = []
        if prepack_in and is_worthwhile(prepack_in, training) and can_prepack(prepack_in):
            prepacked = _prepack(model, prepack_in, training)
        self._fused_modules = [*prepacked]

        # The remaining blocks and MLPs are fused without copies, and multiply by the layers' own weights.
        already_fused = {module for fused in prepacked for module in fused.module.modules()}
        blocks = blocks_of(decoder_of(model))
        for block in blocks:
            for module in block.modules():
                fused_class = _fused_class(module)
                if fused_class and already_fused.isdisjoint(module.modules()):
                    self._fused_modules.append(fused_class(module, None, training))
                    already_fused.update(module.modules())
        self._last_block = blocks[-1:]

    def overrides(self) -> Iterator[Override]:
        """Yield the overrides that put the fused forms in place for one pass."""
        yield from self._layer_overrides
        for fused in self._fused_modules:
            if "forward" in vars(fused.module) or not fused.prepare():
                continue
            yield new_forward(fused.module, fused)
            if isinstance(fused, FusedBlock) and fused.module in self._last_block:
                # The last block may skip the tokens whose output nothing reads, unless a hook might read them. As an
                # override, the flag has the same value when the backward pass recomputes the block, even if a hook
                # has been added or removed by then.
                yield fused, "skips_unread_tokens", not has_hooks(fused.module)


def _fused_class(module: nn.Module) -> type[FusedModule] | None:
    """Return the class that fuses this module as a whole, if there is one."""
    if is_llama_block(module):
        return FusedBlock
    if is_llama_mlp(module):
        return FusedMLP
    return None


@torch.no_grad()
def _prepack(model: nn.Module, dtype: torch.dtype, training: bool) -> list[FusedModule | PrepackedLinear]:
    """Return fused forms with prepacked weights, for as many modules as fit in `MAX_PREPACKED_BYTES`.

    The model is walked from its LM head towards its first block. `dtype` is that of the copies.
    """
    prepacked = []
    free_bytes = MAX_PREPACKED_BYTES
    unvisited = [model]
    while unvisited:
        module = unvisited.pop()
        fused_class = PrepackedLinear if is_linear(module) else _fused_class(module)
        fused = fused_class(module, dtype, training) if fused_class else None
        if fused and _MIN_PREPACKED_BYTES <= fused.prepacked_bytes <= free_bytes and fused.prepare():
            prepacked.append(fused)
            free_bytes -= fused.prepacked_bytes
            continue

        will_be_fused_on_stored_weights = isinstance(fused, FusedModule) and fused.prepare()
        if not will_be_fused_on_stored_weights:
            unvisited += [child for name, child in module.named_children() if not name.startswith("lora_")]
    return prepacked
