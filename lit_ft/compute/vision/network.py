"""The network of a multimodal model: the same passes, with image features where the placeholders stand."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.common.batch import Tensors
from lit_ft.common.errors import UsageError
from lit_ft.compute.network import Network, States, accepted
from lit_ft.compute.vision.features import Features
from lit_ft.models.builder import ImageTowers
from lit_ft.models.structure import blocks_of, head_of
from lit_ft.processing.images import LazyImage


class VisionNetwork(Network):
    """Ranks see different numbers of images, so the encoder and the aligner are gathered for the whole pass."""

    def __init__(self, model: PreTrainedModel, towers: ImageTowers) -> None:
        super().__init__(model)
        if not accepted(model.base_model, {"mm_encoder_outputs": None}) or model.config.is_encoder_decoder:
            raise UsageError(
                f"{type(model).__name__} is not supported: its decoder takes no image features in place of tokens."
            )
        self.vision, self.features = towers.vision, Features(model, towers)
        self.token_types: list[str] = []
        """The inputs by which the model is told where images are. The trial batch finds them."""
        text = {module for part in (model.get_decoder(), head_of(model)) if part for module in part.modules()}
        self.image_layers = [module for module in model.modules() if module not in text]

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model.get_decoder())

    def states(self, inputs: Tensors, wanted: Tensor) -> States:
        # Strategies need the same gradients, in the same order, from a rank that has no image. Being made first,
        # this zero is the last that backward reaches, and so completes all of them together.
        trained = [p for layer in self.image_layers for p in layer.parameters(recurse=False) if p.requires_grad]
        if not (trained and torch.is_grad_enabled()):
            return super().states(inputs, wanted)
        zero = sum(parameter.flatten()[0] * 0 for parameter in trained)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero):
            return super().states(inputs, wanted)

    def with_positions(self, inputs: Tensors) -> Tensors:
        backbone = self.model.base_model
        if not hasattr(backbone, "get_rope_index") or "position_ids" in inputs:
            return inputs
        arguments = {**inputs, **self._types(inputs), **self.features.layouts(self._pictures(inputs))}
        positions = backbone.get_rope_index(**accepted(backbone.get_rope_index, arguments))[0]
        return {**inputs, "position_ids": positions.movedim(0, -1)}  # the axes go last, so that it packs like any input

    def arguments_for(self, module: nn.Module, inputs: Tensors) -> Tensors:
        arguments = {**inputs, **self._image_inputs(inputs)}
        if "position_ids" in arguments and arguments["position_ids"].ndim == 3:
            arguments["position_ids"] = arguments["position_ids"].movedim(-1, 0)
        return super().arguments_for(module, arguments)

    def generate_arguments(self, prompts: Tensors) -> Tensors:
        layouts = self.features.layouts(self._pictures(prompts))
        layouts = {name: value.to(self.device) for name, value in layouts.items()}
        return accepted(self.model, {**prompts, **layouts, **self._image_inputs(prompts)})

    def _image_inputs(self, inputs: Tensors) -> Tensors:
        if not (pictures := self._pictures(inputs)):
            return {}
        return {
            "mm_encoder_outputs": {"image": self.features.of(pictures, self.device)},
            **self._types(inputs),
        }

    def _types(self, inputs: Tensors) -> Tensors:
        return dict.fromkeys(self.token_types, (inputs["input_ids"] == self.vision.placeholder).long())

    def _pictures(self, inputs: Tensors) -> list[LazyImage]:
        """The images in the order of their placeholders. A packed row has a shared image once."""
        if "images" not in inputs:
            return []
        by_key = {picture.key: picture for own in inputs["images"] for picture in own}
        keys, pictures, at = inputs["image_keys"][inputs["image_keys"] != 0].tolist(), [], 0
        while at < len(keys):
            pictures.append(by_key[keys[at]])
            at += pictures[-1].tokens
        return pictures
