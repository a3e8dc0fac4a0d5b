"""Images to features, through the model's own code, with a frozen encoder run once for each image.

What is kept of an image is whatever the encoder handed to the aligner. To use it again, the model's code runs with
its encoder's blocks skipped and the aligner given what was kept. So no family's way of selecting, splitting or
reordering features is copied here.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from lit_ft._compat.torch import without_hooks
from lit_ft.common.overrides import overriding
from lit_ft.compute.network import accepted
from lit_ft.models.builder import ImageTowers
from lit_ft.models.structure import blocks_of
from lit_ft.processing.images import LazyImage

_NOT_FOR_THE_DECODER = ("last_hidden_state", "hidden_states", "attentions")
_SMALL = 64


@dataclass
class _Cached:
    inputs: dict[str, tuple[Tensor, torch.dtype]]
    """The processor's tensors, with stand-ins for the pixels."""
    aligner_calls: list[Any]


class Features:
    def __init__(self, model: PreTrainedModel, towers: ImageTowers) -> None:
        vision, encoders, aligners, cache_bytes = towers
        self._model, self._vision, self._encoders = model, vision, encoders
        self._aligners = [one for part in aligners for one in (part if isinstance(part, nn.ModuleList) else [part])]
        aligned = {parameter for aligner in aligners for parameter in aligner.parameters()}
        self._is_frozen = not any(p.requires_grad and p not in aligned for one in encoders for p in one.parameters())
        self._room = cache_bytes if self._is_frozen and aligners else 0
        self._seen: dict[tuple[int, torch.dtype], _Cached] = {}
        self._returns_tuple: dict[nn.Module, bool] = {}

    def layouts(self, pictures: list[LazyImage]) -> dict[str, Tensor]:
        """The small tensors that describe the images, such as their grids."""
        found = [
            {n: v for n, v in self._inputs(p).items() if v.numel() <= _SMALL and not v.is_floating_point()}
            for p in pictures
        ]
        return {name: torch.cat([own[name] for own in found]) for name in found[0]} if found else {}

    def of(self, pictures: list[LazyImage], device: torch.device) -> ModelOutput:
        """What the model's `get_image_features` gives for these images together."""
        backbone, decoder = self._model.base_model, self._model.get_decoder()
        twin = without_hooks(backbone, {decoder: decoder})
        twins = _pair(backbone, twin)
        for encoder in self._encoders if self._is_frozen else ():
            twins[encoder].eval()
        for aligner in self._aligners:
            twins[aligner].train(aligner.training)
        distinct = {picture.key: picture for picture in pictures}
        outputs = {key: self._encode(picture, twin, twins, device) for key, picture in distinct.items()}
        each = [outputs[picture.key] for picture in pictures]
        fields = {name: _joined([one[name] for one in each]) for name in each[0] if name not in _NOT_FOR_THE_DECODER}
        return type(each[0])(**fields)

    def _key(self, picture: LazyImage) -> tuple[int, torch.dtype]:
        is_mixed = torch.is_autocast_enabled(kind := next(self._model.parameters()).device.type)
        return picture.key, torch.get_autocast_dtype(kind) if is_mixed else torch.float32

    def _inputs(self, picture: LazyImage) -> dict[str, Tensor]:
        if (seen := self._seen.get(self._key(picture))) is not None:
            return {name: value.to(dtype) for name, (value, dtype) in seen.inputs.items()}
        picture.inputs = self._vision.inputs(picture)
        return picture.inputs

    def _encode(
        self, picture: LazyImage, twin: PreTrainedModel, twins: dict[nn.Module, nn.Module], device: torch.device
    ) -> ModelOutput:
        seen, inputs = self._seen.get(self._key(picture)), self._inputs(picture)
        calls: list[Any] = []
        kept = iter(apply_to_collection(seen.aligner_calls, Tensor, Tensor.to, device) if seen else ())

        inside_encoder = {module for encoder in self._encoders for module in twins[encoder].modules()}

        def before_aligner(aligner: nn.Module, *arguments: Any) -> Any:
            # A later part of the aligner may be given what an earlier one made, and that changes as they are trained.
            is_first = not calls or aligner in inside_encoder
            calls.append(next(kept) if seen else arguments if is_first else None)
            return calls[-1]

        with ExitStack() as stack:
            for aligner in self._aligners:
                stack.enter_context(twins[aligner].register_forward_pre_hook(before_aligner, with_kwargs=True))
            for block in (block for encoder in self._encoders for block in blocks_of(encoder)):
                if seen:
                    skip = partial(_skip, self._returns_tuple.get(block, False))
                    stack.enter_context(overriding([(twins[block], "forward", skip)]))
                else:
                    stack.enter_context(twins[block].register_forward_hook(partial(self._note_output, block)))
            arguments = accepted(twin.get_image_features, {name: value.to(device) for name, value in inputs.items()})
            output = twin.get_image_features(**arguments, return_dict=True)
        if seen is None:
            self._keep(picture, inputs, calls)
        return output

    def _note_output(self, block: nn.Module, twin: nn.Module, inputs: Any, output: Any) -> None:
        self._returns_tuple[block] = isinstance(output, tuple)

    def _keep(self, picture: LazyImage, inputs: dict[str, Tensor], calls: list[Any]) -> None:
        """When it is full it keeps what it has. Epochs pass over every image, so evicting would lose them all."""
        if self._room <= 0:
            return
        seen = _Cached(
            {name: (_stand_in(value.cpu()), value.dtype) for name, value in inputs.items()},
            apply_to_collection(calls, Tensor, Tensor.to, "cpu", copy=True),
        )
        tensors: list[Tensor] = []
        apply_to_collection([seen.inputs, seen.aligner_calls], Tensor, tensors.append)
        self._room -= sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self._room >= 0:
            self._seen[self._key(picture)] = seen


def _pair(module: nn.Module, twin: nn.Module) -> dict[nn.Module, nn.Module]:
    pairs = {module: twin}
    for name, child in module.named_children() if twin is not module else ():
        pairs |= _pair(child, twin.get_submodule(name))
    return pairs


def _skip(as_tuple: bool, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
    return (hidden_states, None) if as_tuple else hidden_states


def _stand_in(value: Tensor) -> Tensor:
    if value.numel() <= _SMALL:
        return value
    if value.is_floating_point() or bool((value == 1).all()):
        return value.new_ones(()).expand_as(value)
    return value.bool() if value.bool().to(value.dtype).equal(value) else value


def _joined(parts: list[Any]) -> Any:
    """A field is a tensor, a list with a tensor for each image, or a list of such lists for several layers."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if all(isinstance(item, Tensor) for item in parts[0]):
        return [item for part in parts for item in part]
    return [_joined(list(layer)) for layer in zip(*parts, strict=True)]
