"""The memory that a run takes on each device, estimated from the model's structure and the options.

The estimate decides the size of a pass, which is one forward and backward computation over some of a micro-batch, and
how many blocks use activation checkpointing. `budget.py` makes that choice.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from lit_ft.compute.block_memory import (
    FP32_BYTES,
    BlockEstimator,
    BlockMemory,
    expert_count,
    expert_weights,
    experts_per_token,
    matmul_weights,
)
from lit_ft.compute.fused.fusions import MAX_PREPACKED_BYTES
from lit_ft.compute.head import logits_per_chunk
from lit_ft.models.loaded import LoadedModel, size_of
from lit_ft.models.structure import blocks_of, decoder_of, head_of
from lit_ft.optim.build import find_optimizer_spec
from lit_ft.optim.options import Optim
from lit_ft.parallel import Sharding, backend_for

_QUANTIZED_BYTES = {"nf4": 0.52, "int8": 1.0}  # for each weight, with its share of the scales
_PROCESS_BYTES = 0.75e9  # Python and the libraries, in the host's memory
_PATCHES_PER_IMAGE_TOKEN = 4  # what an image encoder's projector usually merges into one token
_GATHERED_BLOCKS = 3  # under sharding: the block in use, the next one, and the buffer that gathers that


@dataclass
class MemoryConfig:
    """What decides a run's memory besides its model.

    Attributes:
        device: The type of device, such as "cpu" or "cuda".
        dtype: The compute dtype.
        optim: The optimizer's options, or None if the model only runs forward.
        sharding: How the strategy divides the weights, gradients and optimizer state.
        weight_copies: The number of further fp32 tensors for each trained weight, such as a DPO reference's copy.
        other_models: Models that only run forward beside this one, such as a teacher.
        longest_tokens: The tokens of the largest group (the sequences of one row that a loss compares). A group is
            never split, so a pass must hold at least this many.
        batch_tokens: The most tokens that a micro-batch may have.
        sequence_parallel: The number of ranks that divide each pass's tokens among them.
        splits_batches: Whether a micro-batch may be split into several passes.
    """

    device: str
    dtype: torch.dtype
    optim: Optim | None = None
    sharding: Sharding = field(default_factory=Sharding)
    weight_copies: int = 0
    other_models: list["MemoryEstimator"] = field(default_factory=list)
    longest_tokens: int = 0
    batch_tokens: int = 0
    sequence_parallel: int = 1
    splits_batches: bool = True


class Estimate(NamedTuple):
    """The bytes that a run takes on each device at its peak, and in `host` those of CPU memory for each device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    host: int

    @property
    def total(self) -> int:
        """The bytes on each device."""
        return self.weights + self.gradients + self.optimizer + self.activations


class _ShardedUnit(NamedTuple):
    """The bytes that a strategy holds unsharded for a while, for parameters that it gathers and reduces together."""

    gathered_weights: float
    unreduced_gradients: float


class MemoryEstimator:
    """Estimates a model's memory for any size of pass.

    The model may be loaded, sharded, or only a skeleton whose parameters have shapes and no values.

    Attributes:
        config: The run's devices and options.
        blocks: The language model's blocks.
        weight_bytes: The bytes of all the model's weights, before any sharding.
    """

    def __init__(self, loaded: LoadedModel, config: MemoryConfig) -> None:
        model = loaded.model
        self.config = config
        self.blocks = blocks_of(decoder_of(model))

        self._text_config = _text_config_of(model)
        self._hidden_size: int = getattr(self._text_config, "hidden_size", 0)
        self._vocab_size: int = getattr(self._text_config, "vocab_size", 0)
        self._value_bytes = config.dtype.itemsize
        self._quantization = loaded.spec.quantize or ("nf4" if loaded.spec.source.quantized_by else None)
        self._is_full_fine_tune = loaded.has_master_weights and not self._quantization

        self._measure_weights(model)
        self._measure_trained_weights(loaded)
        self._measure_blocks(loaded)
        self._active_weight_count = self._count_active_weights(model)

    def _measure_weights(self, model: nn.Module) -> None:
        """Note the bytes of all the weights, and of those that a sharding strategy gathers at one time."""
        quantized: set[nn.Parameter] = set()
        if self._quantization:
            quantized = {weight for block in self.blocks for weight in matmul_weights(block)}
        self.weight_bytes = self._weight_bytes(model.parameters(), quantized)

        in_blocks = {parameter for block in self.blocks for parameter in block.parameters()}
        outside_blocks = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        self._outside_blocks = self._sharded_unit(outside_blocks, quantized)

        by_block = [list(block.parameters()) for block in self.blocks]
        largest_block = max(by_block, key=lambda parameters: self._weight_bytes(parameters, quantized), default=[])
        self._largest_block = self._sharded_unit(largest_block, quantized)

    def _weight_bytes(
        self, parameters: Iterable[nn.Parameter], quantized: set[nn.Parameter], is_gathered: bool = False
    ) -> float:
        """Return the bytes of these parameters as stored, or with `is_gathered` as gathered for a forward pass."""

        def bytes_per_weight(parameter: nn.Parameter) -> float:
            if parameter in quantized:
                return _QUANTIZED_BYTES[self._quantization or ""]
            if self._is_full_fine_tune:
                is_fp32 = not (is_gathered or self.config.sharding.flat_masters)
            else:
                is_fp32 = parameter.requires_grad
            return FP32_BYTES if is_fp32 else self._value_bytes

        return sum(size_of(parameter) * bytes_per_weight(parameter) for parameter in parameters)

    def _sharded_unit(self, parameters: list[nn.Parameter], quantized: set[nn.Parameter]) -> _ShardedUnit:
        """Return the bytes that the strategy holds unsharded while it uses these parameters, or 0 without sharding."""
        sharding = self.config.sharding
        weights = self._weight_bytes(parameters, quantized, is_gathered=True) if sharding.shards_weights else 0

        gradients = 0
        if sharding.shards_gradients:  # they are made in the compute dtype, and reduced in fp32
            trained_count = sum(size_of(parameter) for parameter in parameters if parameter.requires_grad)
            gradients = (FP32_BYTES + self._value_bytes) * trained_count
        return _ShardedUnit(weights, gradients)

    def _measure_trained_weights(self, loaded: LoadedModel) -> None:
        """Note how many weights are trained, and the bytes of their optimizer state."""
        trainables = []
        self._optimizer_state_bytes = 0.0
        if self.config.optim:
            trainables = list(loaded.describe_trainable(backend_for(None), 0.0).values())
            optimizer_spec, arguments = find_optimizer_spec(self.config.optim)
            self._optimizer_state_bytes = sum(
                optimizer_spec.state_bytes(trainable, arguments) for trainable in trainables
            )

        counts = [size_of(trainable.parameter) for trainable in trainables]
        self._trained_count = sum(counts)
        self._largest_trained_count = max(counts, default=0)

        head = head_of(loaded.model)
        self._trained_head_count = 0
        if head and trainables:
            self._trained_head_count = sum(size_of(weight) for weight in head.parameters() if weight.requires_grad)

    def _measure_blocks(self, loaded: LoadedModel) -> None:
        """Note the memory of each block of the language model, and of the trained blocks of an image encoder."""
        config = self.config
        sharding = config.sharding
        # A sharding strategy gives the forward pass weights in the compute dtype. Otherwise it reads the fp32 masters.
        reads_fp32_weights = self._is_full_fine_tune and not sharding.shards_optimizer
        self._residual_bytes = self._hidden_size * (FP32_BYTES if reads_fp32_weights else self._value_bytes)

        estimator = BlockEstimator(
            self._text_config,
            self._value_bytes,
            self._residual_bytes,
            is_quantized=bool(self._quantization),
            casts_weights=reads_fp32_weights and self._value_bytes < FP32_BYTES,
            fuses_trained_blocks=not (sharding.flat_masters and sharding.shards_weights),
            on_cpu=config.device == "cpu",
            longest=config.longest_tokens,
        )
        self._block_memories = [estimator.estimate(block) for block in self.blocks]

        encoder_blocks = []
        if loaded.towers:
            encoder_blocks = [block for block in blocks_of(loaded.model) if block not in self.blocks]
        trained_blocks = [block for block in encoder_blocks if _is_trained(block)]
        saved_per_patch = sum(estimator.estimate(block).saved_per_token for block in trained_blocks)
        self._image_encoder_bytes_per_token = _PATCHES_PER_IMAGE_TOKEN * saved_per_patch

    def _count_active_weights(self, model: nn.Module) -> float:
        """Count the blocks' weights that one token uses, for `flops`. Of the experts, only its own count."""
        config = self._text_config
        expert_share = experts_per_token(config) / max(1, expert_count(config))
        routed = set(expert_weights(model))
        weights = [weight for block in self.blocks for weight in block.parameters()]
        return sum(size_of(weight) * (expert_share if weight in routed else 1) for weight in weights)

    def estimate(self, tokens: int, checkpointed: int = 0, offload: bool = False) -> Estimate:
        """Estimate the peak memory of a training step, or of a forward pass if nothing is trained.

        Args:
            tokens: The number of tokens in a pass.
            checkpointed: How many blocks, from the first on, are recomputed in backward.
            offload: Whether the inputs of those blocks wait for backward in the host's memory.
        """
        config = self.config
        sharding = config.sharding
        on_cpu = config.device == "cpu"
        rank_tokens = -(-tokens // config.sequence_parallel)  # rounded up

        checkpoint_inputs = checkpointed * self._residual_bytes * rank_tokens
        activations = self._activation_bytes(rank_tokens, checkpointed)
        host = _PROCESS_BYTES
        if offload and not on_cpu:
            host += checkpoint_inputs
        else:
            activations += checkpoint_inputs
        # The gradients outside the blocks are reduced last, when the activations have been freed.
        activations = max(activations, self._outside_blocks.unreduced_gradients)
        if on_cpu:
            activations += _PROCESS_BYTES + self._prepacked_bytes(checkpointed)

        weights, gradients, optimizer = self._state_bytes()
        if sharding.offload and not on_cpu:  # whatever is sharded moves to the host
            offloaded = optimizer
            optimizer = 0
            if sharding.shards_gradients:
                offloaded += gradients
                gradients = 0
            if sharding.shards_weights:
                offloaded += weights
                weights = 0
            host += offloaded
        other_weights = sum(model.estimate(0).weights for model in config.other_models)
        weights += self._outside_blocks.gathered_weights + other_weights

        estimate = Estimate(int(weights), int(gradients), int(optimizer), int(activations), int(host))
        return estimate._replace(host=estimate.total) if on_cpu else estimate

    def _state_bytes(self) -> tuple[float, float, float]:
        """Return the bytes that one rank holds of the weights, the gradients and the optimizer state."""
        config = self.config
        sharding = config.sharding
        share = 1 / sharding.shards

        weights = self.weight_bytes
        if sharding.shards_weights:
            weights *= share

        gradients: float = FP32_BYTES * self._trained_count
        if config.optim and config.optim.steps_in_backward:  # each gradient is applied and freed at once
            gradients = FP32_BYTES * self._largest_trained_count
        elif sharding.shards_gradients:
            gradients *= share
        elif sharding.shards_optimizer:  # ZeRO 1 sums them in the compute dtype
            gradients = self._value_bytes * self._trained_count

        fp32_copies = config.weight_copies + (1 if sharding.flat_masters else 0)
        optimizer = self._optimizer_state_bytes + FP32_BYTES * self._trained_count * fp32_copies
        if sharding.shards_optimizer:
            optimizer *= share
        return weights, gradients, optimizer

    def _activation_bytes(self, tokens: int, checkpointed: int) -> float:
        """Return the peak bytes of a pass's activations, without the inputs of the checkpointed blocks."""
        blocks = self._block_memories or [BlockMemory()]
        head = self._head_bytes(tokens)
        running_block = max(block.working(tokens) for block in blocks)
        largest = self._largest_block
        running_block += _GATHERED_BLOCKS * largest.gathered_weights + largest.unreduced_gradients
        one_whole_block = running_block + max(block.saved(tokens) for block in blocks)
        if self.config.optim is None:
            return max(head, one_whole_block)

        saved = sum(block.saved(tokens) for block in blocks[checkpointed:])
        saved += self._image_encoder_bytes_per_token * tokens
        end_of_forward = saved + max(head, running_block)
        # A checkpointed block is recomputed after the later blocks have freed what they saved.
        return max(end_of_forward, one_whole_block) if checkpointed else end_of_forward

    def _head_bytes(self, tokens: int) -> float:
        """Return the bytes that the output head and the loss take, for one chunk of logits at a time."""
        config = self.config
        bytes_with_gradient = 2 * self._value_bytes + FP32_BYTES  # a value, its gradient, and an fp32 form

        logits = min(tokens * self._vocab_size, logits_per_chunk(config.device)) * bytes_with_gradient
        if config.other_models or config.weight_copies:  # a teacher's or a reference's logits lie beside them
            logits *= 2
        hidden_states = tokens * (2 * self._residual_bytes + 3 * self._hidden_size * self._value_bytes)
        head_weights = self._trained_head_count * bytes_with_gradient
        return logits + hidden_states + head_weights

    def _prepacked_bytes(self, checkpointed: int) -> float:
        """Return the bytes of the copies of frozen 16-bit weights that a CPU keeps in its matmul's own layout."""
        is_saving_memory = self._quantization or checkpointed or self.config.sharding.shards_weights
        if self._value_bytes >= FP32_BYTES or self._is_full_fine_tune or is_saving_memory:
            return 0
        return min(MAX_PREPACKED_BYTES, 2 * self.weight_bytes)  # one copy for forward, and one for backward

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint on disk: the trained weights, their copies and the optimizer state."""
        fp32_copies = 1 + self.config.weight_copies
        return int(FP32_BYTES * self._trained_count * fp32_copies + self._optimizer_state_bytes)

    def flops(self, tokens: int, positions: int) -> float:
        """Count the floating-point operations of multiplying by the weights, forward and backward.

        Attention and recomputed blocks are not counted.

        Args:
            tokens: The number of tokens that went through the blocks.
            positions: The number of positions for which the head computed logits.
        """
        # Two each for forward, for the input's gradient and, if the weight is trained, for the weight's gradient.
        flops_per_weight = 6 if self._is_full_fine_tune else 4
        head_weight_count = self._hidden_size * self._vocab_size
        return flops_per_weight * (self._active_weight_count * tokens + head_weight_count * positions)


def _text_config_of(model: nn.Module) -> object:
    """Return the transformers config of the model's language model, or None if it has none."""
    get_text_config = getattr(getattr(model, "config", None), "get_text_config", None)
    return get_text_config() if get_text_config else None


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
