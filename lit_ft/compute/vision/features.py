"""Image features, computed by the model's own code, with a frozen encoder run only once for each image.

The aligner is the projector between the vision encoder and the language model. What is cached of an image is whatever
the encoder handed to the aligner. To use that again, the model's code runs with the encoder's blocks skipped and the
aligner given the cached arguments. So no model's way of selecting, splitting or reordering features is copied here.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput as BackboneOutput

from lit_ft._compat.torch import copy_without_hooks
from lit_ft.common.overrides import overriding
from lit_ft.compute.network import accepted
from lit_ft.models.loaded import ImageTowers
from lit_ft.models.structure import blocks_of
from lit_ft.processing.images import LazyImage

_FIELDS_UNUSED_BY_DECODER = ("last_hidden_state", "hidden_states", "attentions")
_MAX_LAYOUT_ELEMENTS = 64  # a tensor this small describes an image, as its grid does, and holds no pixels

_AlignerCall = tuple[tuple[object, ...], dict[str, object]] | None
"""The args and kwargs of one call of an aligner, or None if they can't be reused."""


@dataclass
class _CachedImage:
    """What is kept of an image, on the host, so that the encoder need not see it again."""

    inputs: dict[str, tuple[Tensor, torch.dtype]]
    """The image processor's tensors as `_placeholder` shrinks them, without pixels, each with its original dtype."""
    aligner_calls: list[_AlignerCall]


class ImageFeatures:
    """The source of a multimodal model's image features, with a cache of a frozen encoder's outputs.

    `towers` holds the model's vision encoders and aligners, its image processor and the size of the cache.
    """

    def __init__(self, model: PreTrainedModel, towers: ImageTowers) -> None:
        vision, encoders, aligners, cache_bytes = towers
        self._model = model
        self._vision = vision
        self._encoders = encoders
        self._aligners: list[nn.Module] = []
        for aligner in aligners:
            self._aligners += aligner if isinstance(aligner, nn.ModuleList) else [aligner]

        # An aligner may lie inside an encoder, and training it doesn't make that encoder a trained one.
        aligner_parameters = {parameter for aligner in aligners for parameter in aligner.parameters()}
        encoder_parameters = {parameter for encoder in encoders for parameter in encoder.parameters()}
        self._is_frozen = not any(parameter.requires_grad for parameter in encoder_parameters - aligner_parameters)

        self._free_bytes = cache_bytes if self._is_frozen and aligners else 0
        self._cache: dict[tuple[int, torch.dtype], _CachedImage] = {}
        self._returns_tuple: dict[nn.Module, bool] = {}
        """Whether each of the encoder's blocks returns a tuple, which it must also do when it is skipped."""

    def layouts(self, images: list[LazyImage]) -> dict[str, Tensor]:
        """Return the small integer tensors that describe the images, such as their grids, joined over the images.

        An example is `image_grid_thw`. The model needs them for its multimodal rotary positions, and in `generate`.
        """
        if not images:
            return {}
        layouts = [self._layout(image) for image in images]
        return {name: torch.cat([layout[name] for layout in layouts]) for name in layouts[0]}

    def _layout(self, image: LazyImage) -> dict[str, Tensor]:
        """Return the small integer tensors among the image processor's outputs for one image."""
        return {
            name: tensor
            for name, tensor in self._processor_inputs(image).items()
            if tensor.numel() <= _MAX_LAYOUT_ELEMENTS and not tensor.is_floating_point()
        }

    def encode(self, images: list[LazyImage], device: torch.device) -> BackboneOutput:
        """Return what the model's `get_image_features` gives for these images together.

        Each distinct image is encoded by itself, on a copy of the backbone that shares its weights but has no hooks.
        """
        backbone = self._model.base_model
        decoder = self._model.get_decoder()
        backbone_copy = copy_without_hooks(backbone, {decoder: decoder})
        copies = _map_to_copies(backbone, backbone_copy)
        if self._is_frozen:
            for encoder in self._encoders:
                copies[encoder].eval()
        for aligner in self._aligners:
            copies[aligner].train(aligner.training)

        distinct_images = {image.key: image for image in images}
        output_by_key = {
            key: self._encode(image, backbone_copy, copies, device) for key, image in distinct_images.items()
        }
        outputs = [output_by_key[image.key] for image in images]
        names = [name for name in outputs[0] if name not in _FIELDS_UNUSED_BY_DECODER]
        fields = {name: _join_images([output[name] for output in outputs]) for name in names}
        return type(outputs[0])(**fields)

    def _cache_key(self, image: LazyImage) -> tuple[int, torch.dtype]:
        """Return the image's key with autocast's dtype, on which the encoder's output also depends."""
        device_type = next(self._model.parameters()).device.type
        is_mixed = torch.is_autocast_enabled(device_type)
        return image.key, torch.get_autocast_dtype(device_type) if is_mixed else torch.float32

    def _processor_inputs(self, image: LazyImage) -> dict[str, Tensor]:
        """Return the image processor's tensors for an image. A cached image is not read, and gets dummy pixels."""
        cached = self._cache.get(self._cache_key(image))
        if cached is not None:
            return {name: tensor.to(dtype) for name, (tensor, dtype) in cached.inputs.items()}
        image.inputs = self._vision.inputs(image)
        return image.inputs

    def _encode(
        self,
        image: LazyImage,
        backbone_copy: PreTrainedModel,
        copies: dict[nn.Module, nn.Module],
        device: torch.device,
    ) -> BackboneOutput:
        """Run `get_image_features` on one image, reusing the encoder's output if it is cached and caching it if not.

        `copies` maps each of the backbone's modules to its counterpart in `backbone_copy`.
        """
        cached = self._cache.get(self._cache_key(image))
        inputs = self._processor_inputs(image)
        cached_calls = iter(apply_to_collection(cached.aligner_calls, Tensor, Tensor.to, device) if cached else ())
        encoder_modules = {module for encoder in self._encoders for module in copies[encoder].modules()}
        calls: list[_AlignerCall] = []

        def record_or_replay(aligner: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> _AlignerCall:
            """Record an aligner's arguments, or return cached ones in their place. Returning None keeps them."""
            if cached:
                calls.append(next(cached_calls))
            elif not calls or aligner in encoder_modules:
                calls.append((args, kwargs))
            else:  # a later aligner may be given what an earlier one made, and that changes as they are trained
                calls.append(None)
            return calls[-1]

        with ExitStack() as stack:
            for aligner in self._aligners:
                stack.enter_context(copies[aligner].register_forward_pre_hook(record_or_replay, with_kwargs=True))
            for block in (block for encoder in self._encoders for block in blocks_of(encoder)):
                if cached:
                    skip = partial(_skip_block, self._returns_tuple.get(block, False))
                    stack.enter_context(overriding([(copies[block], "forward", skip)]))
                else:
                    stack.enter_context(copies[block].register_forward_hook(partial(self._note_output_type, block)))

            get_features = backbone_copy.get_image_features
            arguments = accepted(get_features, {name: tensor.to(device) for name, tensor in inputs.items()})
            output = get_features(**arguments, return_dict=True)

        if cached is None:
            self._add_to_cache(image, inputs, calls)
        return output

    def _note_output_type(self, block: nn.Module, block_copy: nn.Module, inputs: object, output: object) -> None:
        """Record whether an encoder's block returns a tuple. This is a forward hook on the block's copy."""
        self._returns_tuple[block] = isinstance(output, tuple)

    def _add_to_cache(self, image: LazyImage, inputs: dict[str, Tensor], calls: list[_AlignerCall]) -> None:
        """Cache an image's inputs and the aligners' arguments on the host, if they fit.

        A full cache evicts nothing: each epoch passes over every image, so eviction would lose them all.
        """
        if self._free_bytes <= 0:
            return
        cached = _CachedImage(
            inputs={name: (_placeholder(tensor.cpu()), tensor.dtype) for name, tensor in inputs.items()},
            aligner_calls=apply_to_collection(calls, Tensor, Tensor.to, "cpu", copy=True),
        )

        tensors: list[Tensor] = []
        apply_to_collection([cached.inputs, cached.aligner_calls], Tensor, tensors.append)
        self._free_bytes -= sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        if self._free_bytes >= 0:
            self._cache[self._cache_key(image)] = cached


def _map_to_copies(module: nn.Module, copy: nn.Module) -> dict[nn.Module, nn.Module]:
    """Map a module and its descendants to their counterparts in `copy`, without entering a child that both share."""
    copies = {module: copy}
    if copy is not module:
        for name, child in module.named_children():
            copies |= _map_to_copies(child, copy.get_submodule(name))
    return copies


def _skip_block(as_tuple: bool, hidden_states: Tensor, *_: object, **__: object) -> Tensor | tuple[Tensor, None]:
    """Return the hidden states unchanged, in place of an encoder block's `forward`."""
    return (hidden_states, None) if as_tuple else hidden_states


def _placeholder(tensor: Tensor) -> Tensor:
    """Return a small stand-in for an image processor's tensor, for use when the encoder's blocks are skipped.

    Pixels, whose values don't matter then, and masks of all ones become a single 1 expanded to their shape. Other masks
    become booleans. Small tensors and all others stay as they are.
    """
    if tensor.numel() <= _MAX_LAYOUT_ELEMENTS:
        return tensor
    if tensor.is_floating_point() or bool((tensor == 1).all()):
        return tensor.new_ones(()).expand_as(tensor)
    is_mask = tensor.bool().to(tensor.dtype).equal(tensor)
    return tensor.bool() if is_mask else tensor


def _join_images(values: list[Any]) -> object:
    """Join one field of several images' outputs into the field that they would have had together.

    A field is a tensor, a list with a tensor for each image, or a list of such fields for several layers.
    """
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if all(isinstance(element, Tensor) for element in values[0]):
        return [tensor for tensors in values for tensor in tensors]
    return [_join_images(list(layer_values)) for layer_values in zip(*values, strict=True)]
