"""A whole decoder block of Llama's kind over a packed sequence, with its seven linear layers run as four.

It launches fewer operations than the block's own code, passes over memory less often, and saves less for backward.
A packed sequence is all sequences of a forward pass as one, with each shared prefix once. A `Mask` describes its
layout, a prefix tree, and arrives in place of the attention mask.
"""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from lit_ft.common.batch import upload
from lit_ft.compute.attention import Mask, tree_attention
from lit_ft.compute.fused.elementwise import Gate, Norm, Rotary
from lit_ft.compute.fused.layers import has_same_code
from lit_ft.compute.fused.mlp import FusedMLP, is_llama_mlp
from lit_ft.compute.fused.module import FusedModule, Projection, are_linear
from lit_ft.compute.fused.projection import project

# Mistral's and Qwen2's differ from Llama's only by a sliding window, which is in the mask. Qwen3's adds QK-norm.
_KNOWN_ATTENTIONS = llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention
_ROTARY_FUNCTIONS = "apply_rotary_pos_emb", "rotate_half"


def is_llama_block(block: llama.LlamaDecoderLayer) -> bool:
    """Return whether the module has the code of Llama's decoder block, whatever its family, and can be fused."""
    if not has_same_code(type(block), llama.LlamaDecoderLayer):
        return False
    attention = block.self_attn
    norms = block.input_layernorm, block.post_attention_layernorm
    modeling_file = sys.modules.get(type(attention).__module__)
    return (
        any(has_same_code(type(attention), known) for known in _KNOWN_ATTENTIONS)
        and all(has_same_code(getattr(modeling_file, name, None), getattr(llama, name)) for name in _ROTARY_FUNCTIONS)
        and is_llama_mlp(block.mlp)
        and all(has_same_code(type(norm), llama.LlamaRMSNorm) for norm in norms)
        and are_linear(FusedBlock.linear_groups(block))
        and not any("forward" in vars(module) for module in (block, attention))
    )


class FusedBlock(FusedModule):
    """A replacement for the `forward` of Llama's decoder block: attention, then an MLP, each after an RMSNorm."""

    module: llama.LlamaDecoderLayer

    def __init__(self, block: llama.LlamaDecoderLayer, prepack_in: torch.dtype | None, training: bool) -> None:
        super().__init__(block, prepack_in, training)
        self._has_qk_norm = has_same_code(type(block.self_attn), Qwen3Attention)
        self.skips_unread_tokens = False
        """Whether tokens whose output nothing reads pass through unchanged. Only the last block may do that."""

    @staticmethod
    def linear_groups(module: llama.LlamaDecoderLayer) -> list[list[nn.Module]]:
        """Group the linear layers by their input: query, key and value; attention's output; gate and up; down."""
        attention = module.self_attn
        qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
        return [qkv, [attention.o_proj], *FusedMLP.linear_groups(module.mlp)]

    def prepare(self) -> bool:
        """Get ready for a pass, and return whether the fused form can be used, which attention dropout rules out."""
        attention = self.module.self_attn
        has_dropout = attention.training and attention.attention_dropout
        return not has_dropout and super().prepare()

    def __call__(self, module: llama.LlamaDecoderLayer, hidden: Tensor, *args: object, **kwargs: Any) -> Tensor:
        """Apply the block to a packed sequence, (1, tokens, hidden), or fall back to the block's own code.

        The fused form needs a `Mask` as `attention_mask`, and the rotary cosines and sines as `position_embeddings`.
        """
        mask = kwargs.get("attention_mask")
        if args or not isinstance(mask, Mask) or (projections := self._projections(hidden)) is None:
            return type(module).forward(module, hidden, *args, **kwargs)

        residual = hidden.squeeze(0)
        read_tokens = self._tokens_to_finish(mask, hidden.device)
        qkv_proj = projections[0]
        qkv = project(residual, *qkv_proj, Norm(module.input_layernorm))
        attended = self._attend(qkv, qkv_proj.weight.widths, mask, *kwargs["position_embeddings"])
        if read_tokens is None:
            return self._finish(residual, attended, projections)[None]

        finished = self._finish(
            residual.index_select(0, read_tokens), attended.index_select(0, read_tokens), projections
        )
        return residual.index_copy(0, read_tokens, finished)[None]

    def _tokens_to_finish(self, mask: Mask, device: torch.device) -> Tensor | None:
        """Return the indices of the tokens whose output is read, or None if all tokens must be computed.

        Unread tokens are added to round the count up to a positive multiple of `tree.multiple`, like the packed length.
        """
        tree = mask.tree
        if not self.skips_unread_tokens or tree is None or tree.outputs is None:
            return None
        is_read = np.isin(np.arange(len(tree)), tree.outputs)
        count = max(1, math.ceil(int(is_read.sum()) / tree.multiple)) * tree.multiple
        read_first = np.argsort(~is_read, kind="stable")
        return upload(torch.from_numpy(read_first[:count]), device)

    def _finish(self, residual: Tensor, attended: Tensor, projections: list[Projection]) -> Tensor:
        """Add attention's output projection and then the MLP to the residual, (tokens, hidden).

        `attended` is the result of `_attend`. No token depends on another here, so both may hold any subset of them.
        """
        _, o_proj, gate_up_proj, down_proj = projections
        residual = residual + project(attended, *o_proj)
        gate_up = project(residual, *gate_up_proj, Norm(self.module.post_attention_layernorm))
        return residual + project(gate_up, *down_proj, Gate())

    def _attend(self, qkv: Tensor, widths: list[int], mask: Mask, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate the queries and keys and compute attention, giving (tokens, query heads * head_dim).

        Args:
            qkv: The queries, keys and values side by side, (tokens, sum of `widths`).
            widths: The numbers of features of the queries, the keys and the values.
            mask: The layout of the packed sequence.
            cos: The rotary embedding's cosines, (1, tokens, head_dim).
            sin: Its sines, of the same shape.
        """
        attention = self.module.self_attn
        tokens = len(qkv)
        head_counts = [width // attention.head_dim for width in widths]
        heads = qkv.view(tokens, -1, attention.head_dim)
        if self._has_qk_norm:
            query, key, value = heads.split_with_sizes(head_counts, 1)
            heads = torch.cat([attention.q_norm(query).to(qkv.dtype), attention.k_norm(key).to(qkv.dtype), value], 1)

        rotated = Rotary.apply(heads, head_counts, cos[0, :, None], sin[0, :, None])
        query, key, value = (states.transpose(0, 1)[None] for states in rotated)
        output, _ = tree_attention(attention, query, key, value, mask, scaling=attention.scaling)
        return output.reshape(tokens, -1)
