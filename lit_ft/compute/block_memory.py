"""The memory that one transformer block takes in a training pass, estimated from its layers' sizes.

A pass is one forward and backward computation. The formulas count the tensors that each kind of block makes in it, and
`tests/stand_in/peaks.py` compares them with real steps. A fused block is a Llama-style block that lit-ft runs with a
hand-written backward pass. Fused expert weights are unrelated: they are transformers' stacks of all experts' matrices.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_ft.common.options import as_list
from lit_ft.compute.fused.block import is_llama_block
from lit_ft.compute.hybrid.mixers import mixers_in
from lit_ft.models.experts import experts_of, fused_weight_names
from lit_ft.models.loaded import size_of

FP32_BYTES = 4
_NORM_BYTES_PER_FEATURE = 6  # a norm saves an fp32 and a 16-bit form of its input
_RECURRENCE_BYTES_PER_FEATURE = 26  # a recurrent layer saves several fp32 tensors for each of its chunks
_CPU_ATTENTION_KEYS = 384  # about how many keys a CPU's attention saves scores for, for each query


class BlockMemory(NamedTuple):
    """The bytes that one block takes. "Saved" memory stays until backward, and "working" memory only while it runs."""

    saved_per_token: float = 0
    working_per_token: float = 0
    saved_weights: float = 0
    """Copies of weights that are cast to the compute dtype for a pass."""
    working_weights: float = 0
    """Copies of weights that are dequantized or cast while the block runs."""

    def saved(self, tokens: int) -> float:
        """Return the bytes that a pass of this many tokens saves for backward."""
        return self.saved_per_token * tokens + self.saved_weights

    def working(self, tokens: int) -> float:
        """Return the further bytes that a pass of this many tokens takes while the block runs."""
        return self.working_per_token * tokens + self.working_weights


@dataclass(frozen=True)
class BlockEstimator:
    """Estimates the memory of a model's blocks, from what all of them have in common.

    Attributes:
        text_config: The language model's transformers config, or None if it has none.
        value_bytes: The bytes of one value in the compute dtype.
        residual_bytes: The bytes of one token's hidden state between two blocks.
        is_quantized: Whether the blocks' matrices are quantized.
        casts_weights: Whether autocast makes a 16-bit copy of each fp32 matrix.
        packs: Whether batches may be packed, as a fused block needs.
        fuses_trained_blocks: Whether a block whose own matrices are trained can take the fused forward pass.
        on_cpu: Whether attention runs on a CPU, where it saves scores.
        longest: The number of tokens in the largest group, which is the sequences of one row that a loss compares.
    """

    text_config: object
    value_bytes: int
    residual_bytes: int
    is_quantized: bool
    casts_weights: bool
    packs: bool
    fuses_trained_blocks: bool
    on_cpu: bool
    longest: int

    @property
    def _hidden_size(self) -> int:
        return getattr(self.text_config, "hidden_size", 0)

    def estimate(self, block: nn.Module) -> BlockMemory:
        """Estimate the memory that `block` takes."""
        is_fused = self.is_fused(block)
        saved, working = self._fused_activations(block) if is_fused else self._unfused_activations(block)

        expert_activations = self._expert_activations(block)
        if self.is_quantized:  # quantized experts are recomputed in backward, so they save nothing
            working += 1.5 * expert_activations
        else:
            saved += expert_activations
            working += 0.5 * expert_activations
        saved += self._token_mixing_activations(block)

        matrix_sizes = [size_of(weight) for weight in matmul_weights(block)]
        dequantized = 0
        if self.is_quantized:  # all the experts at once, or else one matrix at a time
            dequantized = self.value_bytes * (_expert_weight_count(block) or max(matrix_sizes, default=0))
        cast_count = max(matrix_sizes) if is_fused else sum(matrix_sizes)
        cast_copies = self.value_bytes * cast_count if self.casts_weights else 0

        if is_fused:  # it casts one matrix at a time, again in backward, and keeps only the copies of its adapters
            rank, adapter_count = _adapter_sizes(block)
            saved += self.value_bytes * rank
            return BlockMemory(saved, working, self.value_bytes * adapter_count, dequantized + cast_copies)
        return BlockMemory(saved, working, saved_weights=cast_copies, working_weights=dequantized)

    def is_fused(self, block: nn.Module) -> bool:
        """Return whether the block runs as lit-ft's fused Llama block, which saves less than autograd does."""
        if not (self.packs and is_llama_block(block) and _has_only_plain_adapters(block)):
            return False
        is_trained = any(weight.requires_grad for layer in _linear_layers(block) for weight in layer.parameters())
        return self.fuses_trained_blocks or not is_trained

    def _fused_activations(self, block: Any) -> tuple[float, float]:
        """Return the saved and the working bytes for each token of a fused Llama block."""
        attention = block.self_attn
        output_widths = [outputs for _, outputs in _linear_shapes(block)]

        saved_values = sum(output_widths) + attention.o_proj.in_features
        if hasattr(attention, "q_norm"):  # the queries and keys are saved both before and after their norms
            saved_values += attention.q_proj.out_features + attention.k_proj.out_features
        # Two of the saved tensors are in the residual's dtype, which may be wider than the compute dtype.
        wider_residuals = 2 * (self.residual_bytes - self.value_bytes * self._hidden_size)
        # The rest is small: each norm's scale, and each head's log-sum-exp.
        small_values = 2 + attention.q_proj.out_features // attention.head_dim
        saved = self.value_bytes * saved_values + wider_residuals + FP32_BYTES * small_values

        # The gate's backward has the gradients of its two inputs and of its output, and that output once more.
        working = self.value_bytes * 4 * max(output_widths, default=0) + 4 * self.residual_bytes
        return saved, working

    def _unfused_activations(self, block: nn.Module) -> tuple[float, float]:
        """Return the saved and the working bytes for each token of a block that autograd records."""
        shapes = _linear_shapes(block)
        input_widths = [inputs for inputs, _ in shapes]
        output_widths = [outputs for _, outputs in shapes]
        widest = max(output_widths, default=0)

        input_copies = 1 if _has_only_plain_adapters(block) else 3  # dropout or a LoRA variant saves more of them
        linear_bytes = self.value_bytes * (sum(input_widths) * input_copies + sum(output_widths) + widest)
        norm_bytes = _NORM_BYTES_PER_FEATURE * self._hidden_size * self._count_hidden_norms(block)
        # The outputs of attention and of the MLP are only added to the residual, so they aren't saved.
        unsaved_bytes = 2 * self.value_bytes * self._hidden_size
        saved = linear_bytes + norm_bytes - unsaved_bytes

        working = self.value_bytes * 2 * widest + FP32_BYTES * self._hidden_size
        return saved, working

    def _count_hidden_norms(self, block: nn.Module) -> int:
        """Count the block's norms over the whole hidden state, leaving out those over one attention head."""
        norms = [module for module in block.modules() if "Norm" in type(module).__name__]
        return sum(any(size_of(weight) == self._hidden_size for weight in norm.parameters()) for norm in norms)

    def _expert_activations(self, block: nn.Module) -> float:
        """Return the bytes of one token's activations in the experts that it is routed to, or 0 without experts."""
        weight_count = _expert_weight_count(block)
        if not weight_count:
            return 0

        config = self.text_config
        # An expert has three matrices of (hidden, intermediate), and makes four activations of (intermediate,).
        intermediate_values = weight_count / max(1, expert_count(config) * self._hidden_size) * 4 / 3
        input_and_output_values = 2 * self._hidden_size
        return self.value_bytes * experts_per_token(config) * (intermediate_values + input_and_output_values)

    def _token_mixing_activations(self, block: nn.Module) -> float:
        """Return the bytes saved for each token by recurrent or convolutional layers, or by attention on a CPU."""
        if mixers := mixers_in(block):
            features = sum(getattr(layer, "out_features", 0) for mixer in mixers for layer in mixer.children())
            return _RECURRENCE_BYTES_PER_FEATURE * features
        if self.on_cpu:
            heads = getattr(self.text_config, "num_attention_heads", 0)
            keys_per_query = min(self.longest / 2, _CPU_ATTENTION_KEYS)
            return self.value_bytes * heads * keys_per_query
        return 0


def matmul_weights(block: nn.Module) -> list[nn.Parameter]:
    """Return the weights of a block's linear layers and its fused expert weights, without those of adapters.

    These are the matrices that quantization shrinks and that autocast copies.
    """
    linear_weights = [cast(nn.Parameter, layer.weight) for layer in _linear_layers(block)]
    return linear_weights + expert_weights(block)


def expert_weights(module: nn.Module) -> list[nn.Parameter]:
    """Return the fused expert weights within a module, each of which holds one matrix of every expert."""
    return [getattr(experts, name) for experts in experts_of(module).values() for name in fused_weight_names(experts)]


def expert_count(text_config: object) -> int:
    """Return the number of experts in each mixture-of-experts layer, or 0 for a dense model."""
    return _first_count(text_config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def experts_per_token(text_config: object) -> int:
    """Return the number of experts that a token is routed to in each layer, or 0 for a dense model."""
    return _first_count(text_config, "num_experts_per_tok", "top_k_experts", "moe_topk")


def _first_count(text_config: object, *names: str) -> int:
    """Return the first of these config fields that is set, or 0. Of a list with a count for each layer, the largest."""
    for name in names:
        if count := getattr(text_config, name, None):  # a family's dense models have such fields too, as null
            return max(as_list(count))
    return 0


def _expert_weight_count(block: nn.Module) -> int:
    return sum(size_of(weight) for weight in expert_weights(block))


def _linear_layers(block: nn.Module) -> list[nn.Linear | Conv1D]:
    """Return a block's linear layers, without those of adapters."""
    return [
        module
        for name, module in block.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name
    ]


def _linear_shapes(block: nn.Module) -> list[tuple[int, int]]:
    """Return the numbers of input and of output features for each of a block's linear layers."""
    return [
        (layer.in_features, layer.out_features) if isinstance(layer, nn.Linear) else (layer.nx, layer.nf)
        for layer in _linear_layers(block)
    ]


def _adapter_sizes(block: nn.Module) -> tuple[int, int]:
    """Return the sum of the ranks of a block's LoRA adapters, and the number of their weights."""
    layers = [module for module in block.modules() if isinstance(module, LoraLayer)]
    rank = sum(sum(layer.r.values()) for layer in layers)
    return rank, sum(size_of(weight) for name, weight in block.named_parameters() if "lora_" in name)


def _has_only_plain_adapters(block: nn.Module) -> bool:
    """Return whether no LoRA layer of the block has dropout or is a variant, such as DoRA."""
    for module in block.modules():
        if isinstance(module, LoraLayer):
            has_dropout = any(hasattr(dropout, "p") for dropout in module.lora_dropout.values())
            if module.lora_variant or has_dropout:
                return False
    return True
