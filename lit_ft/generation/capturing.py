"""Which models' decode steps can be captured as CUDA graphs, and the few shapes that those steps are padded to."""

from collections.abc import Collection

from torch import nn
from transformers.models.llama.modeling_llama import LlamaModel, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.mistral.modeling_mistral import MistralModel
from transformers.models.qwen2.modeling_qwen2 import Qwen2Model
from transformers.models.qwen3.modeling_qwen3 import Qwen3Model

from lit_ft._compat.torch import has_hooks
from lit_ft.compute.fused.layers import has_same_code
from lit_ft.compute.network import Network
from lit_ft.models.structure import backbone_of

_KNOWN_BACKBONES = LlamaModel, MistralModel, Qwen2Model, Qwen3Model
_LARGEST_GAP = 64


def can_capture(network: Network, fused_modules: Collection[object]) -> bool:
    """Return whether all the code of the backbone's decode step is known never to wait for the device.

    A wait would break the capture, and a hook would not be called in a replay. `fused_modules` are the modules that
    have a form for decode steps.
    """
    backbone = backbone_of(network.model)
    return (
        any(has_same_code(type(backbone), known) for known in _KNOWN_BACKBONES)
        and type(backbone.embed_tokens) is nn.Embedding
        and has_same_code(type(backbone.rotary_emb), LlamaRotaryEmbedding)
        and not network.rope.looks_at_length
        and all(block in fused_modules for block in network.blocks())
        and has_same_code(type(backbone.norm), LlamaRMSNorm)
        and not any(map(has_hooks, backbone.modules()))
    )


def padded_size(size: int) -> int:
    """Round a number of sequences or of pages up to a power of two, or from 64 on to a multiple of that."""
    if size > _LARGEST_GAP:
        return -(-size // _LARGEST_GAP) * _LARGEST_GAP
    return 1 << (size - 1).bit_length()
