"""The network of a multimodal model: the same forward pass, with image features in place of placeholder tokens.

A placeholder is the token that stands in `input_ids` for one of an image's feature vectors. The aligner is the
projector from the vision encoder to the language model, and `ImageTowers` holds both. A packed sequence is a batch's
sequences joined into one, with each shared prefix once.
"""

from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import BatchFeature, PreTrainedModel

from lit_ft.common.batch import Tensors
from lit_ft.common.errors import UsageError
from lit_ft.compute.network import Network, Route, States, accepted
from lit_ft.compute.vision.features import ImageFeatures
from lit_ft.models.loaded import ImageTowers
from lit_ft.models.structure import blocks_of, head_of
from lit_ft.processing.images import LazyImage


class VisionNetwork(Network):
    """A `Network` that encodes a batch's images and gives their features to the language model."""

    def __init__(self, model: PreTrainedModel, towers: ImageTowers) -> None:
        super().__init__(model)
        if not accepted(model.base_model, {"mm_encoder_outputs": None}) or model.config.is_encoder_decoder:
            raise UsageError(
                f"{type(model).__name__} is not supported: its decoder takes no image features in place of tokens."
            )
        self.vision = towers.vision
        self.features = ImageFeatures(model, towers)
        text_roots = filter(None, (model.get_decoder(), head_of(model)))
        text_layers = {module for root in text_roots for module in root.modules()}
        self.image_layers = [module for module in model.modules() if module not in text_layers]

    def processed_example(self) -> BatchFeature:
        """Return the processor's own output for a short question about an image of seeded noise.

        It shows which inputs the processor makes, and is what the model is tried on before a run.
        """
        pixels = np.random.default_rng(0).integers(0, 256, (56, 84, 3), dtype=np.uint8)
        return self.vision.process(Image.fromarray(pixels), " Is it a cat or a dog?")

    @cached_property
    def token_type_names(self) -> list[str]:
        """The names of the inputs that mark image tokens, if the processor makes any and the model takes them."""
        example = self.processed_example()
        candidates = [name for name in ("token_type_ids", "mm_token_type_ids") if name in example]
        return list(accepted(self.model, dict.fromkeys(candidates)))

    def blocks(self) -> list[nn.Module]:
        """Return the language model's blocks.

        Ranks see different numbers of images, so the encoder's blocks can't be gathered one at a time. The encoder
        and the aligner are gathered for the whole pass instead.
        """
        return blocks_of(self.model.get_decoder())

    def states(self, inputs: Tensors, wanted: Tensor, route: Route | None = None) -> States:
        """Run the backbone as `Network.states` does, and give trained image layers a gradient even without images."""
        trained = [
            parameter
            for layer in self.image_layers
            for parameter in layer.parameters(recurse=False)
            if parameter.requires_grad
        ]
        if not (trained and torch.is_grad_enabled()):
            return super().states(inputs, wanted, route)
        # Strategies need the same gradients, in the same order, from a rank that has no image. Being made first,
        # this zero is the last that backward reaches, and so completes all of them together.
        zero = sum(parameter.flatten()[0] * 0 for parameter in trained)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero):
            return super().states(inputs, wanted, route)

    def with_positions(self, inputs: Tensors) -> Tensors:
        """Return the inputs with multimodal rotary `position_ids`, (sequences, width, axes), if the model uses them."""
        backbone = self.model.base_model
        if not hasattr(backbone, "get_rope_index") or "position_ids" in inputs:
            return inputs
        arguments = {**inputs, **self._token_types(inputs), **self.features.layouts(self._images(inputs))}
        position_ids = backbone.get_rope_index(**accepted(backbone.get_rope_index, arguments))[0]
        # With the axes last, the positions are packed like any other per-token input.
        return {**inputs, "position_ids": position_ids.movedim(0, -1)}

    def arguments_for(self, module: nn.Module, inputs: Tensors) -> Tensors:
        """Return the module's arguments with the image features, and with the axes of the positions first."""
        arguments = {**inputs, **self._image_inputs(inputs)}
        if "position_ids" in arguments and arguments["position_ids"].ndim == 3:
            arguments["position_ids"] = arguments["position_ids"].movedim(-1, 0)
        return super().arguments_for(module, arguments)

    def generate_arguments(self, prompts: Tensors) -> Tensors:
        """Return the arguments of transformers' `generate`, with the features and grid sizes of the images."""
        layouts = self.features.layouts(self._images(prompts))
        layouts = {name: value.to(self.device) for name, value in layouts.items()}
        return accepted(self.model, {**prompts, **layouts, **self._image_inputs(prompts)})

    def _image_inputs(self, inputs: Tensors) -> Tensors:
        """Encode the batch's images, and return the arguments by which the model receives their features."""
        images = self._images(inputs)
        if not images:
            return {}
        return {"mm_encoder_outputs": {"image": self.features.encode(images, self.device)}, **self._token_types(inputs)}

    def _token_types(self, inputs: Tensors) -> Tensors:
        """Return the inputs that are 1 at image tokens and 0 elsewhere, under each name that the model takes."""
        is_image_token = inputs["input_ids"] == self.vision.placeholder
        return dict.fromkeys(self.token_type_names, is_image_token.long())

    def _images(self, inputs: Tensors) -> list[LazyImage]:
        """Return the images in the order of their placeholders. A packed sequence has a shared image only once."""
        if "images" not in inputs:
            return []
        by_key = {image.key: image for sequence_images in inputs["images"] for image in sequence_images}
        placeholder_keys = inputs["image_keys"][inputs["image_keys"] != 0].tolist()
        images = []
        position = 0
        while position < len(placeholder_keys):
            image = by_key[placeholder_keys[position]]
            images.append(image)
            position += image.tokens
        return images
