"""The fused block and the fused MLP of a decode step, which computes one token of each sequence without gradients.

With so few tokens, a step's time goes into the fixed cost of each operation, so these forms launch as few as they can.
Whatever is the same in every step, such as the joined LoRA adapters, is worked out in the first one. They take the
place of a `FusedBlock` or a `FusedMLP`, which has already been found to have the code of the module that it replaces.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from lit_ft.common.overrides import Override, active_overrides, new_forward
from lit_ft.compute.attention import Mask, Scoring
from lit_ft.compute.fused.adapters import Adapter, placements_of
from lit_ft.compute.fused.block import FusedBlock
from lit_ft.compute.fused.layers import has_same_code
from lit_ft.compute.fused.mlp import FusedMLP
from lit_ft.compute.fused.module import FusedModule, LinearGroup
from lit_ft.compute.fused.stored import StoredWeight, compute_dtype
from lit_ft.models.quantize import is_4bit


def decoding_overrides() -> list[Override]:
    """Return the overrides that put a decode step's forms in place of the fused forms of the running forward pass.

    They keep copies of the adapters, biases and norms, so they serve only as long as no weight changes.
    """
    rotation = _Rotation()
    forms: dict[nn.Module, _DecodeForm] = {}
    for _, _, value in active_overrides():
        fused = getattr(value, "__func__", None)
        if isinstance(fused, FusedBlock) and _has_known_qk_norm(fused.module.self_attn):
            forms[fused.module] = _DecodeBlock(fused, rotation)
        elif isinstance(fused, FusedMLP):
            forms[fused.module] = _DecodeMLP(fused)
    return [new_forward(module, form) for module, form in forms.items()]


def _has_known_qk_norm(attention: Qwen3Attention) -> bool:
    """Return whether the attention has no QK-norm, or has Llama's RMSNorm with one epsilon for queries and keys."""
    if not has_same_code(type(attention), Qwen3Attention):
        return True
    norms = attention.q_norm, attention.k_norm
    are_known = all(has_same_code(type(norm), LlamaRMSNorm) for norm in norms)
    return are_known and attention.q_norm.variance_epsilon == attention.k_norm.variance_epsilon


def _join_adapters(adapters: list[Adapter], out_features: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a new A, (total rank, in_features), and a new B, (out_features, total rank), that act as all the adapters.

    The adapters' A's are stacked, and their B's lie along a diagonal.
    """
    lora_a = torch.cat([adapter.lora_a for adapter in adapters]).to(dtype)
    lora_b = lora_a.new_zeros(out_features, lora_a.shape[0])
    for adapter, (ranks, outputs) in zip(adapters, placements_of(adapters), strict=True):
        lora_b[outputs, ranks] = adapter.lora_b
    return lora_a, lora_b


class _Projection:
    """Linear layers that read the same input, with their LoRA adapters joined once for all steps.

    The layers' own weights are not copied. They are looked up in each call, because a strategy may swap them.
    """

    def __init__(self, group: LinearGroup, dtype: torch.dtype) -> None:
        """`dtype` is that of the matmuls."""
        stored = StoredWeight(group.base_layers)
        self.widths = stored.widths
        self._dtype = dtype
        self._layers: list[Any] = group.base_layers
        self._prepacked = group.prepacked if group.prepacked and group.prepacked.dtype == dtype else None
        self._is_plain = all(type(layer) is nn.Linear and layer.weight.dtype == dtype for layer in self._layers)
        self._calls_layers = not (self._prepacked or self._is_plain)
        self._bias = None if self._calls_layers else stored.bias
        self.needs_autocast = self._calls_layers and not all(map(is_4bit, self._layers))
        """Whether the weights have another dtype. Autocast then casts them, and keeps its copies for all steps."""

        self._adapter: tuple[Tensor, Tensor, float] | None = None
        """The transposes of the joined A and B, and their scale."""
        if group.adapters:
            lora_a, lora_b = _join_adapters(group.adapters, sum(self.widths), dtype)
            self._adapter = lora_a.T, lora_b.T, group.adapters[0].scale

    def __call__(self, inputs: Tensor) -> Tensor:
        """Apply the layers and their adapters, from (tokens, in_features) to (tokens, sum of `widths`)."""
        inputs = inputs.to(self._dtype)
        output = self._multiply(inputs)
        if self._bias is not None:
            output += self._bias
        if self._adapter is not None:
            lora_a, lora_b, scale = self._adapter
            output.addmm_(inputs @ lora_a, lora_b, alpha=scale)
        return output

    def added_to(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """Return `residual + self(inputs)` for a single layer. If that is a bare matmul, it does the addition too."""
        is_bare = self._is_plain and self._prepacked is None and self._bias is None and self._adapter is None
        if is_bare and residual.dtype == inputs.dtype == self._dtype:
            return torch.addmm(residual, inputs, self._layers[0].weight.T)
        return residual + self(inputs)

    def _multiply(self, inputs: Tensor) -> Tensor:
        """Return the layers' outputs side by side. They include the biases only if the layers' own code runs."""
        if self._prepacked:
            return self._prepacked.matmul(inputs)
        if self._calls_layers:  # bitsandbytes can multiply a few tokens by a 4-bit weight without dequantizing it
            outputs = [layer(inputs) for layer in self._layers]
            return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

        output = inputs.new_empty(len(inputs), sum(self.widths))
        for layer, layer_output in zip(self._layers, output.split_with_sizes(self.widths, 1), strict=True):
            torch.mm(inputs, layer.weight.T, out=layer_output)
        return output


class _Norm:
    """Llama's RMSNorm as torch's own operator, which is one kernel on a GPU if its weight has the input's dtype."""

    def __init__(self, module: LlamaRMSNorm, dtype: torch.dtype) -> None:
        self._weight = module.weight.to(dtype, copy=True)
        self._epsilon = module.variance_epsilon

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.rms_norm(inputs, self._weight.shape, self._weight, self._epsilon)


class _Rotation:
    """Llama's rotary embedding, `heads * cos + rotate_half(heads) * sin`, set up once a step for all blocks.

    On a GPU, each token's rotation becomes a matrix, so that applying it is one launch. That would be slower on a CPU.
    """

    def __init__(self) -> None:
        self._angles: tuple[Tensor, Tensor] | None = None
        self._factors: tuple[Tensor, ...] = ()

    def __call__(self, heads: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        """Rotate `heads`, (tokens, heads, head_dim), by `angles`: cosines and sines, each (1, tokens, head_dim)."""
        if angles is not self._angles:
            self._angles = angles
            self._factors = self._factors_for(heads, *angles)

        if heads.is_cuda:
            return torch.bmm(heads, *self._factors)
        cos, signed_sin = self._factors
        return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin).to(heads.dtype)

    @staticmethod
    def _factors_for(heads: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        """Return matrices, (tokens, head_dim, head_dim), or else cosines and signed sines, (tokens, 1, head_dim)."""
        cos = cos[0, :, None]
        sin_first, sin_second = sin[0, :, None].chunk(2, -1)
        signed_sin = torch.cat([-sin_first, sin_second], -1)
        if not heads.is_cuda:
            return cos, signed_sin

        head_dim = heads.shape[-1]
        identity = torch.eye(head_dim, dtype=cos.dtype, device=cos.device)
        swap_halves = identity.roll(head_dim // 2, -1)
        return (torch.addcmul(identity * cos, swap_halves, signed_sin).to(heads.dtype),)


class _DecodeForm:
    """A fused module's form for decode steps. It is set up in its first call, when the weights are in place."""

    def __init__(self, fused: FusedModule) -> None:
        self._fused = fused
        self._projections: list[_Projection] | None = None

    def __call__(self, module: nn.Module, hidden: Tensor, *args: object, **kwargs: Any) -> Tensor:
        """Apply the module to `hidden`, (..., hidden). The fused form runs instead if the adapters can't be joined."""
        if self._projections is None:
            self._projections = [_Projection(group, compute_dtype(hidden)) for group in self._fused.groups() or ()]
            if self._projections:
                self._set_up(module, hidden, self._projections)

        if not self._projections or args or hidden.ndim < 2 or not hidden.numel():
            return self._fused(module, hidden, *args, **kwargs)
        return self._compute(module, hidden.flatten(0, -2), self._projections, **kwargs).view_as(hidden)

    def _set_up(self, module: Any, hidden: Tensor, projections: list[_Projection]) -> None:
        """Work out whatever else is the same in every step."""

    def _compute(self, module: Any, hidden: Tensor, projections: list[_Projection], **kwargs: Any) -> Tensor:
        """Apply the module, from (tokens, hidden) to the same shape."""
        raise NotImplementedError


def _gate(gate_up: Tensor) -> Tensor:
    """Compute `silu(gate) * up` from the two halves of `gate_up`, (tokens, 2 * features)."""
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate).mul_(up)


class _DecodeMLP(_DecodeForm):
    """Llama's MLP in a decode step."""

    def _compute(self, module: nn.Module, hidden: Tensor, projections: list[_Projection], **kwargs: object) -> Tensor:
        gate_up_proj, down_proj = projections
        return down_proj(_gate(gate_up_proj(hidden)))


class _DecodeBlock(_DecodeForm):
    """Llama's decoder block in a decode step. On a GPU it takes 15 launches, and 10 more with LoRA."""

    def __init__(self, fused: FusedBlock, rotation: _Rotation) -> None:
        super().__init__(fused)
        self._rotate = rotation

    def _set_up(self, module: LlamaDecoderLayer, hidden: Tensor, projections: list[_Projection]) -> None:
        attention = module.self_attn
        self._attention_norm = _Norm(module.input_layernorm, hidden.dtype)
        self._mlp_norm = _Norm(module.post_attention_layernorm, hidden.dtype)
        self._scoring = Scoring(attention.scaling, dropout=0.0, softcap=None, sinks=None)
        self._head_dim = attention.head_dim
        self._query_heads, self._key_heads, _ = (width // self._head_dim for width in projections[0].widths)

        self._qk_norm: tuple[Tensor, float] | None = None
        """The weights of the QK-norm, (query heads + key heads, head_dim), and its epsilon."""
        if has_same_code(type(attention), Qwen3Attention):
            weights = [attention.q_norm.weight] * self._query_heads + [attention.k_norm.weight] * self._key_heads
            self._qk_norm = torch.stack(weights), attention.q_norm.variance_epsilon

        # Autocast would have each norm cast its input to fp32, and its output would then be cast back.
        is_mixed = torch.amp.is_autocast_available(hidden.device.type) and torch.is_autocast_enabled(hidden.device.type)
        self._leaves_autocast = is_mixed and not any(projection.needs_autocast for projection in projections)

    def _compute(self, module: nn.Module, hidden: Tensor, projections: list[_Projection], **kwargs: Any) -> Tensor:
        qkv_proj, o_proj, gate_up_proj, down_proj = projections
        with torch.autocast(hidden.device.type, enabled=False) if self._leaves_autocast else nullcontext():
            qkv = qkv_proj(self._attention_norm(hidden))
            attended = self._attend(qkv, kwargs["attention_mask"], kwargs["position_embeddings"])
            hidden = o_proj.added_to(hidden, attended)
            return down_proj.added_to(hidden, _gate(gate_up_proj(self._mlp_norm(hidden))))

    def _attend(self, qkv: Tensor, mask: Mask, angles: tuple[Tensor, Tensor]) -> Tensor:
        """Compute attention from the queries, keys and values side by side, giving (tokens, query heads * head_dim)."""
        tokens = len(qkv)
        heads = qkv.view(tokens, -1, self._head_dim)
        query_key, value = heads.split_with_sizes([self._query_heads + self._key_heads, self._key_heads], 1)
        if self._qk_norm is not None:
            weights, epsilon = self._qk_norm
            query_key = F.rms_norm(query_key, [self._head_dim], eps=epsilon).mul_(weights).to(qkv.dtype)

        rotated = self._rotate(query_key, angles).transpose(0, 1)
        query, key = rotated.split_with_sizes([self._query_heads, self._key_heads])
        return mask.attend(query, key, value.transpose(0, 1), self._scoring).reshape(tokens, -1)
