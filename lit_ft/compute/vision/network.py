"""The network of a multimodal model: the same passes, with image features where the placeholders stand."""

from typing import Any

import torch
from torch import nn

from lit_ft.common.batch import Tensors
from lit_ft.common.errors import UsageError
from lit_ft.compute.network import Network, States, accepted
from lit_ft.compute.vision.features import Features
from lit_ft.models.structure import blocks_of, head_of
from lit_ft.processing.images import Picture, Vision


class VisionNetwork(Network):
    """Ranks see different numbers of images, so the encoder and the aligner are gathered for the whole pass."""

    def __init__(
        self, model: Any, vision: Vision, encoders: list[nn.Module], aligners: list[nn.Module], cache_bytes: int
    ) -> None:
        super().__init__(model)
        if not accepted(model.base_model, {"mm_encoder_outputs": None}) or model.config.is_encoder_decoder:
            raise UsageError(
                f"{type(model).__name__} is not supported: its decoder takes no image features in place of tokens."
            )
        self.vision, self.features = vision, Features(model, vision, encoders, aligners, cache_bytes)
        self.token_types: list[str] = []
        """The inputs by which the model is told where images are. The trial batch finds them."""
        text = {module for part in (model.get_decoder(), head_of(model)) if part for module in part.modules()}
        self.image_layers = [module for module in model.modules() if module not in text]

    def blocks(self) -> list[nn.Module]:
        return blocks_of(self.model.get_decoder())

    def states(self, tokens: Tensors) -> States:
        # Strategies need the same gradients, in the same order, from a rank that has no image. Being made first,
        # this zero is the last that backward reaches, and so completes all of them together.
        trained = [
            p for layer in self.image_layers for p in layer._parameters.values() if p is not None and p.requires_grad
        ]
        if not (trained and torch.is_grad_enabled()):
            return super().states(tokens)
        zero = sum(parameter.flatten()[0] * 0 for parameter in trained)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output + zero):
            return super().states(tokens)

    def with_positions(self, tokens: Tensors) -> Tensors:
        backbone = self.model.base_model
        if not hasattr(backbone, "get_rope_index") or "position_ids" in tokens:
            return tokens
        inputs = {**tokens, **self._types(tokens), **self.features.layouts(self._pictures(tokens))}
        positions = backbone.get_rope_index(**accepted(backbone.get_rope_index, inputs))[0]
        return {**tokens, "position_ids": positions.movedim(0, -1)}  # the axes go last, so that it packs like any input

    def inputs_for(self, module: nn.Module, tokens: Tensors) -> Tensors:
        inputs = {**tokens, **self._image_inputs(tokens)}
        if "position_ids" in inputs and inputs["position_ids"].ndim == 3:
            inputs["position_ids"] = inputs["position_ids"].movedim(-1, 0)
        return super().inputs_for(module, inputs)

    def prompt_inputs(self, prompts: Tensors) -> Tensors:
        layouts = self.features.layouts(self._pictures(prompts))
        layouts = {name: value.to(self.device) for name, value in layouts.items()}
        return accepted(self.model, {**prompts, **layouts, **self._image_inputs(prompts)})

    def _image_inputs(self, tokens: Tensors) -> Tensors:
        if not (pictures := self._pictures(tokens)):
            return {}
        return {
            "mm_encoder_outputs": {"image": self.features.of(pictures, self.device)},
            **self._types(tokens),
        }

    def _types(self, tokens: Tensors) -> Tensors:
        return dict.fromkeys(self.token_types, (tokens["input_ids"] == self.vision.placeholder).long())

    def _pictures(self, tokens: Tensors) -> list[Picture]:
        """In the order of their placeholders. A packed row has a shared image once."""
        if "images" not in tokens:
            return []
        by_key = {picture.key: picture for own in tokens["images"] for picture in own}
        keys, pictures, at = tokens["image_keys"][tokens["image_keys"] != 0].tolist(), [], 0
        while at < len(keys):
            pictures.append(by_key[keys[at]])
            at += pictures[-1].tokens
        return pictures
