"""A whole block of Llama's kind over a packed row, with its seven linear layers as four.

It starts fewer operations, passes over memory less often, and keeps less for backward.
"""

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
from lit_ft.compute.fused.layers import is_copy
from lit_ft.compute.fused.mlp import FusedMLP, is_llama_mlp
from lit_ft.compute.fused.module import FusedModule, Projection, are_linear
from lit_ft.compute.fused.projection import project

# Mistral's and Qwen2's differ from Llama's only by a sliding window, which is in the mask.
_ATTENTIONS = llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention


def is_llama_block(block: llama.LlamaDecoderLayer) -> bool:
    """Whether the block has the code of Llama's, whatever its family."""
    if not is_copy(type(block), llama.LlamaDecoderLayer):
        return False
    attention, norms = block.self_attn, (block.input_layernorm, block.post_attention_layernorm)
    source = sys.modules.get(type(attention).__module__)
    functions = ("apply_rotary_pos_emb", "rotate_half")
    return (
        any(is_copy(type(attention), known) for known in _ATTENTIONS)
        and all(is_copy(getattr(source, name, None), getattr(llama, name)) for name in functions)
        and is_llama_mlp(block.mlp)
        and all(is_copy(type(norm), llama.LlamaRMSNorm) for norm in norms)
        and are_linear(FusedBlock.groups_of(block))
        and not any("forward" in vars(part) for part in (block, attention))
    )


class FusedBlock(FusedModule):
    def __init__(self, block: llama.LlamaDecoderLayer, prepack_in: torch.dtype | None, training: bool) -> None:
        super().__init__(block, prepack_in, training)
        self._norms_heads = is_copy(type(block.self_attn), Qwen3Attention)
        self.skips_unread_rows = False

    @staticmethod
    def groups_of(module: llama.LlamaDecoderLayer) -> list[list[nn.Module]]:
        own = module.self_attn
        return [[own.q_proj, own.k_proj, own.v_proj], [own.o_proj], *FusedMLP.groups_of(module.mlp)]

    def prepare(self) -> bool:
        attention = self.module.self_attn
        return not (attention.training and attention.attention_dropout) and super().prepare()

    def __call__(self, module: llama.LlamaDecoderLayer, hidden: Tensor, *args: Any, **options: Any) -> Tensor:
        mask = options.get("attention_mask")
        if args or not isinstance(mask, Mask) or (projections := self._projections(hidden)) is None:
            return type(module).forward(module, hidden, *args, **options)
        rows, wanted = hidden.squeeze(0), self._output_rows(mask, hidden.device)
        heads = project(rows, *projections[0], Norm(module.input_layernorm))
        attended = self._attend(heads, projections[0][0].widths, mask, *options["position_embeddings"])
        if wanted is None:
            return self._finish(rows, attended, projections)[None]
        finished = self._finish(rows.index_select(0, wanted), attended.index_select(0, wanted), projections)
        return rows.index_copy(0, wanted, finished)[None]

    def _output_rows(self, mask: Mask, device: torch.device) -> Tensor | None:
        """The last block passes the other rows through unchanged."""
        tree = mask.tree
        if not self.skips_unread_rows or tree is None or tree.outputs is None:
            return None
        is_read = np.isin(np.arange(len(tree)), tree.outputs)
        count = max(1, -(-int(is_read.sum()) // tree.multiple)) * tree.multiple
        return upload(torch.from_numpy(np.argsort(~is_read, kind="stable")[:count]), device)

    def _finish(self, rows: Tensor, attended: Tensor, projections: list[Projection]) -> Tensor:
        """What follows attention, where each row is by itself."""
        _, out_of_attention, into_mlp, out_of_mlp = projections
        rows = rows + project(attended, *out_of_attention)
        wide = project(rows, *into_mlp, Norm(self.module.post_attention_layernorm))
        return rows + project(wide, *out_of_mlp, Gate())

    def _attend(self, heads: Tensor, widths: list[int], mask: Mask, cos: Tensor, sin: Tensor) -> Tensor:
        attention = self.module.self_attn
        queries, keys, values = (width // attention.head_dim for width in widths)
        turning, value = heads.view(len(heads), -1, attention.head_dim).split([queries + keys, values], 1)
        if self._norms_heads:
            query, key = turning.split([queries, keys], 1)
            turning = torch.cat([attention.q_norm(query), attention.k_norm(key)], 1)
        query, key = Rotary.apply(turning, cos[0, :, None], sin[0, :, None]).split([queries, keys], 1)
        value = value.contiguous()  # a view would keep the unrotated queries and keys until backward
        query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
        output, _ = tree_attention(attention, query, key, value, mask, scaling=attention.scaling)
        return output.reshape(len(heads), -1)
