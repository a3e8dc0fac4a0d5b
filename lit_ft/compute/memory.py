"""The memory that a run takes on each device, worked out from the model's structure and the options."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_ft.compute.fused.block import is_llama_block
from lit_ft.compute.fused.fusions import MOST_PREPACKED_BYTES
from lit_ft.compute.head import chunk_logits
from lit_ft.compute.hybrid.mixers import mixers_in
from lit_ft.models.builder import LoadedModel, ModelBuilder, size_of
from lit_ft.models.experts import experts_of, stacks_of
from lit_ft.models.structure import blocks_of, decoder_of, head_of
from lit_ft.optim.build import find_recipe
from lit_ft.optim.options import Optim
from lit_ft.parallel import backend_for

_QUANTIZED_BYTES = {"nf4": 0.52, "int8": 1.0}
_PROCESS_BYTES = 0.75e9  # Python and the libraries, in the host's memory
_KEYS_OF_A_SPAN = 384  # about what a CPU's attention keeps scores for


@dataclass
class MemoryConfig:
    """What decides a run's memory besides its model."""

    device: str
    dtype: torch.dtype
    optim: Optim | None = None
    """None if it doesn't train."""
    strategy: str = "ddp"
    shards: int = 1
    weight_copies: int = 0
    """Further fp32 copies of the trained weights, as EWC and a frozen model keep."""
    others: list["MemoryEstimator"] = field(default_factory=list)
    """Models that only run forward, such as a teacher."""
    longest: int = 0
    """The tokens of the largest group, which no pass can be smaller than."""
    batch: int = 0
    """The most tokens that a micro-batch may have."""
    sequence_parallel: int = 1

    @property
    def stage(self) -> int:
        """As ZeRO counts: from 1 the optimizer is sharded, from 2 the gradients too, and at 3 the weights."""
        return 3 if "sdp" in self.strategy else next((n for n in (1, 2, 3) if f"stage_{n}" in self.strategy), 0)


class Estimate(NamedTuple):
    weights: int
    gradients: int
    optimizer: int
    activations: int
    host: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class _Block(NamedTuple):
    kept: float
    """The bytes that each token leaves for backward."""
    working: float
    """The bytes that each token needs besides, while the block runs."""
    copies: float
    """The bytes of weights that are cast for a pass, and kept for backward."""
    unpacked: float
    """The bytes of weights that are dequantized or cast while it runs."""


class MemoryEstimator:
    """Takes a model that is loaded, sharded or only a skeleton."""

    def __init__(self, loaded: LoadedModel, builder: ModelBuilder, setting: MemoryConfig) -> None:
        self.setting, model = setting, loaded.model
        self._value = value = setting.dtype.itemsize
        self._config = (
            model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
        )
        self._quantize = builder.quantize or (builder.source.quantized_by and "nf4")
        self.blocks = blocks_of(decoder_of(model))
        packed = {weight for block in self.blocks for weight in _matrices(block)} if self._quantize else set()
        trained = builder.describe(model, backend_for(None), 0.0) if setting.optim else {}
        self.trained = sum(size_of(one.parameter) for one in trained.values())
        self._has_masters = not (builder.has_adapter or self._quantize or builder.is_frozen)

        def stored(parameters: Iterable[nn.Parameter], is_gathered: bool = False) -> float:
            plain = 4 if self._has_masters and not (is_gathered or "stage" in setting.strategy) else value
            return sum(
                size_of(p)
                * (
                    _QUANTIZED_BYTES[self._quantize or ""]
                    if p in packed
                    else 4
                    if p.requires_grad and not self._has_masters
                    else plain
                )
                for p in parameters
            )

        self.stored, self.state = stored(model.parameters()), 0.0
        if setting.optim:
            recipe, arguments = find_recipe(setting.optim)
            self.state = sum(recipe.state(one, arguments) for one in trained.values())
        inside = {p for block in self.blocks for p in block.parameters()}
        outside = [p for p in model.parameters() if p not in inside]
        units = [outside, max((list(block.parameters()) for block in self.blocks), key=stored, default=[])]
        # What sharding holds whole for a while: the weights outside the blocks, or one block's, and their gradients.
        self._gathered = [stored(unit, True) * (setting.stage == 3) for unit in units]
        self._reduced = [
            (4 + value) * sum(size_of(p) for p in unit if p.requires_grad) * (setting.stage > 1) for unit in units
        ]
        self._largest_trained = max((size_of(one.parameter) for one in trained.values()), default=0)
        head = head_of(model)
        self._trained_head = sum(size_of(p) for p in head.parameters() if p.requires_grad) if head and trained else 0
        self._vocabulary = getattr(self._config, "vocab_size", 0)
        self._hidden = getattr(self._config, "hidden_size", 0)
        self._residual = self._hidden * (4 if self._has_masters and not setting.stage else value)
        self._each = [self._block(block) for block in self.blocks]
        towers = [block for block in blocks_of(model) if block not in self.blocks] if loaded.towers else []
        encoder = [self._block(block) for block in towers if any(p.requires_grad for p in block.parameters())]
        self._images = 4 * sum(block.kept for block in encoder)  # an aligner usually merges four patches
        layers = [p for block in self.blocks for p in block.parameters()]
        share = getattr(self._config, "num_experts_per_tok", 0) / max(1, _expert_count(self._config))
        routed = {getattr(one, name) for one in experts_of(model).values() for name in stacks_of(one)}
        self.active = sum(size_of(p) * (share if p in routed else 1) for p in layers)
        """The weights of the blocks that each token goes through."""
        self.head_size = self._hidden * self._vocabulary

    def _block(self, block: Any) -> _Block:
        value, setting = self._value, self.setting
        layers = [
            one for name, one in block.named_modules() if isinstance(one, nn.Linear | Conv1D) and "lora_" not in name
        ]
        sizes = [
            (one.in_features, one.out_features) if isinstance(one, nn.Linear) else (one.nx, one.nf) for one in layers
        ]
        inputs, outputs = (sum(pair[side] for pair in sizes) for side in (0, 1))
        widest = max((size for _, size in sizes), default=0)
        trains = any(p.requires_grad for layer in layers for p in layer.parameters())
        adapters = [one for one in block.modules() if isinstance(one, LoraLayer)]
        is_plain = not any(
            one.lora_variant or any(hasattr(d, "p") for d in one.lora_dropout.values()) for one in adapters
        )
        kept: float
        working: float
        is_fused = is_llama_block(block) and is_plain and not (trains and "stage_3" in setting.strategy)
        if is_fused:
            attention = block.self_attn
            heads = attention.q_proj.out_features + attention.k_proj.out_features
            kept = value * (outputs + attention.o_proj.in_features + heads * hasattr(attention, "q_norm"))
            kept += 2 * (self._residual - value * self._hidden)
            working = value * (3 * widest + 6 * self._hidden)
        else:
            norms = sum(
                "Norm" in type(one).__name__ and any(size_of(p) == self._hidden for p in one.parameters())
                for one in block.modules()
            )
            kept = (
                value * (inputs * (1 if is_plain else 3) + outputs + widest)
                + 6 * self._hidden * norms
                - 2 * value * self._hidden
            )
            working = value * 2 * widest + 4 * self._hidden
        chosen = getattr(self._config, "num_experts_per_tok", 0) or getattr(self._config, "top_k_experts", 0)
        stacks = sum(size_of(getattr(one, name)) for one in experts_of(block).values() for name in stacks_of(one))
        routed = (
            value
            * chosen
            * (stacks / max(1, _expert_count(self._config) * self._hidden) * 4 / 3 + 2 * self._hidden)
            * bool(stacks)
        )
        kept += routed * (not self._quantize)
        working += routed * (1.5 if self._quantize else 0.5)
        if mixers := mixers_in(block):  # a recurrence's chunks, in fp32
            kept += 26 * sum(getattr(layer, "out_features", 0) for mixer in mixers for layer in mixer.children())
        elif setting.device == "cpu":
            kept += value * getattr(self._config, "num_attention_heads", 0) * min(setting.longest / 2, _KEYS_OF_A_SPAN)
        matrices = [size_of(weight) for weight in _matrices(block)]
        casts = self._has_masters and value < 4 and not setting.stage
        unpacked = value * (stacks or max(matrices, default=0)) * bool(self._quantize)
        copies = value * sum(matrices) * casts
        return _Block(kept, working, 0, unpacked + copies) if is_fused else _Block(kept, working, copies, unpacked)

    def estimate(self, tokens: int, checkpointed: int = 0, offload: bool = False) -> Estimate:
        """For passes of this many tokens, if the first few blocks are repeated in backward."""
        setting, stage, trained = self.setting, self.setting.stage, self.trained
        is_zero = "stage" in setting.strategy
        own = [1 / setting.shards if stage >= level else 1 for level in (1, 2, 3)]
        weights, gradients = self.stored * own[2], trained * (self._value if stage == 1 else 4) * own[1]
        optimizer: float = (self.state + 4 * trained * (is_zero + setting.weight_copies)) * own[0]
        if setting.optim and setting.optim.steps_in_backward:
            gradients = 4 * self._largest_trained
        tokens = -(-tokens // setting.sequence_parallel)
        inputs = checkpointed * self._residual * tokens
        host = _PROCESS_BYTES + inputs * offload
        if "offload" in setting.strategy and setting.device != "cpu":
            host += optimizer + gradients * (stage > 1) + weights * (stage > 2)
            optimizer, gradients, weights = 0, gradients * (stage < 2), weights * (stage < 3)
        weights += self._gathered[0] + sum(one.estimate(0).weights for one in setting.others)
        activations = self._activations(tokens, checkpointed) + inputs * (not offload or setting.device == "cpu")
        activations = max(activations, self._reduced[0])
        if setting.device == "cpu":
            prepacks = self._value < 4 and not (self._has_masters or self._quantize or checkpointed or stage == 3)
            activations += _PROCESS_BYTES + min(MOST_PREPACKED_BYTES, 2 * self.stored) * prepacks
        parts = [int(part) for part in (weights, gradients, optimizer, activations)]
        return Estimate(*parts, host=sum(parts) if setting.device == "cpu" else int(host))  # type: ignore[misc]

    def _activations(self, tokens: int, checkpointed: int) -> float:
        blocks = self._each or [_Block(0, 0, 0, 0)]
        logits = min(tokens * self._vocabulary, chunk_logits(self.setting.device))
        head: float = logits * (2 * self._value + 4) * (1 + bool(self.setting.others or self.setting.weight_copies))
        head += tokens * (2 * self._residual + 3 * self._hidden * self._value) + self._trained_head * (
            4 + 2 * self._value
        )
        running = max(one.working * tokens + one.unpacked for one in blocks)
        running += 3 * self._gathered[1] + self._reduced[1]  # the block in use, the next, and that one's buffer
        repeated = max(one.kept * tokens + one.copies for one in blocks)
        if self.setting.optim is None:
            return max(head, running + repeated)
        kept = sum(one.kept * tokens + one.copies for one in blocks[checkpointed:]) + self._images * tokens
        return max(kept + max(head, running), (repeated + running) * bool(checkpointed))

    @property
    def checkpoint_bytes(self) -> int:
        return int(4 * self.trained * (1 + self.setting.weight_copies) + self.state)

    def flops(self, tokens: int, positions: int) -> float:
        """Of the matmuls by weights, forward and backward. Attention and repeated blocks are not counted."""
        return (6 if self._has_masters else 4) * (self.active * tokens + self.head_size * positions)


def _matrices(block: nn.Module) -> list[Any]:
    """The weights that a matmul reads, without adapters."""
    layers = (one for name, one in block.named_modules() if isinstance(one, nn.Linear | Conv1D) and "lora_" not in name)
    stacks = (getattr(one, name) for one in experts_of(block).values() for name in stacks_of(one))
    return [*(layer.weight for layer in layers), *stacks]


def _expert_count(config: Any) -> int:
    return next(
        filter(None, (getattr(config, name, 0) for name in ("num_experts", "num_local_experts", "n_routed_experts"))), 0
    )
