"""A model whose weights have been loaded, adapted and frozen."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lit_ft._compat.deepspeed import whole_shape
from lit_ft._compat.transformers import fp32_modules
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.models.structure import blocks_of, embeddings_of, head_of
from lit_ft.optim.groups import TrainableParameter
from lit_ft.parallel import Backend
from lit_ft.processing.images import Vision


class ImageTowers(NamedTuple):
    """The modules of a multimodal model that turn an image into features for the language model."""

    vision: Vision
    """The processor that makes the encoders' inputs."""
    encoders: list[nn.Module]
    aligners: list[nn.Module]
    """The projectors from the encoder's output to the language model's hidden size."""
    cache_bytes: int
    """The most host memory that may be spent on caching a frozen encoder's output."""


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """The transformers model that was built from a spec, with what was found out while building it."""

    spec: ModelSpec
    """The spec that it was built from, with `untrained_tokens` filled in."""
    purpose: Purpose
    """Whether it was loaded to be trained, only run, or exported."""
    model: PreTrainedModel
    adapter: PeftModel | None
    """peft's wrapper around `model`. It is kept apart, so that parameters have the model's own names."""
    size: int
    """The parameter count, before any quantization or sharding."""
    adapter_has_embeddings: bool
    """Whether the adapter came with embedding matrices of its own, which its export must keep."""
    towers: ImageTowers | None = None
    """The image encoders and their projectors, or None for a model that is given only text."""

    @property
    def has_master_weights(self) -> bool:
        """Whether the whole model is held in fp32, as in a full fine-tune."""
        return not (self.spec.has_adapter or self.spec.quantize or self.purpose.is_frozen)

    def cast(self, compute_dtype: torch.dtype) -> None:
        """Cast trainable weights to fp32 and frozen ones to the compute dtype. A full fine-tune is all in fp32."""
        always_fp32 = ["lora_", *fp32_modules(self.model)]
        rounds_frozen_weights = not self.has_master_weights
        for name, parameter in self.model.named_parameters():
            # bitsandbytes' quantized parameters are subclasses, and stay as they are.
            if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
                continue
            needs_fp32 = parameter.requires_grad or any(pattern in name for pattern in always_fp32)
            dtype = compute_dtype if rounds_frozen_weights and not needs_fp32 else torch.float32
            parameter.data = parameter.data.to(dtype)

    def describe_trainable(self, backend: Backend, lr: float) -> dict[str, TrainableParameter]:
        """Return what the optimizer's parameter groups need to know about each trainable parameter, by name.

        `lr` is the run's learning rate, unused here. A multimodal model derives each part's rate from it.
        """
        embedding_layers = [*embeddings_of(self.model), *filter(None, [head_of(self.model)])]
        embeddings = {parameter for layer in embedding_layers for parameter in layer.parameters()}
        in_blocks = {parameter for block in blocks_of(self.model) for parameter in block.parameters()}

        described = {}
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                continue
            shape = backend.shape(parameter)
            is_embedding = parameter in embeddings or ".trainable_tokens_" in name or ".lora_embedding_" in name
            is_hidden_matrix = parameter in in_blocks and len(shape) == 2
            described[name] = TrainableParameter(parameter, shape, is_embedding, is_hidden_matrix)
        return described


def size_of(parameter: nn.Parameter) -> int:
    """Return a parameter's number of elements as it was before any quantization or sharding."""
    if unpacked_size := getattr(parameter, "unpacked_size", None):
        return unpacked_size
    quant_state = getattr(parameter, "quant_state", None)
    return torch.Size(quant_state.shape if quant_state else whole_shape(parameter)).numel()
