"""The memory that a run takes on each device, estimated from the model's structure and the options.

The estimate decides the size of a pass, which is one forward and backward computation over some of a micro-batch, and
how many blocks use activation checkpointing. `budget.py` makes that choice.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from lit_ft.compute.block_memory import (
    FP32_BYTES,
    BlockEstimator,
    expert_count,
    expert_weights,
    experts_per_token,
    matmul_weights,
)
from lit_ft.compute.fused.fusions import MAX_PREPACKED_BYTES
from lit_ft.compute.head import logits_per_block, logits_per_chunk
from lit_ft.models.loaded import LoadedModel, size_of
from lit_ft.models.structure import blocks_of, decoder_of, head_of
from lit_ft.optim.build import find_optimizer_spec
from lit_ft.optim.options import Optim
from lit_ft.parallel import Sharding, backend_for

_QUANTIZED_BYTES = {"nf4": 0.5, "int8": 1.0}  # for each weight
_NF4_SCALE_BYTES = 0.016  # for each weight: a byte for every 64, and an fp32 scale for every 256 of those
_NF4_EXPERT_SCALE_BYTES = 2 / 64  # for each weight: the experts' scales have 16 bits
_NF4_TABLE_BYTES = 1092  # for each matrix: the values that the codes of its weights and of its scales stand for
_PROCESS_BYTES = 0.75e9  # Python and the libraries, in the host's memory
_PATCHES_PER_IMAGE_TOKEN = 4  # what an image encoder's projector usually merges into one token
_GATHERED_BLOCKS = 3  # under sharding: the block in use, the next one, and the buffer that gathers that
_DIVERGENCE_COPIES = 12  # of a block of logits in fp32, for the costliest divergence from a teacher, Jensen-Shannon's


@dataclass
class MemoryConfig:
    """What decides a run's memory besides its model.

    Attributes:
        device: The type of device, such as "cpu" or "cuda".
        dtype: The compute dtype.
        optim: The optimizer's options, or None if the model only runs forward.
        sharding: How the strategy divides the weights, gradients and optimizer state.
        weight_copies: The number of further fp32 tensors for each trained weight, such as a DPO reference's copy.
        snapshots: How many of those copies run as frozen models.
        distills_from_snapshot: Whether a snapshot's logits are compared with the trained model's, as LwF does.
        has_teacher: Whether the objective compares all its logits with another model's, loaded or not.
        other_models: Models that only run forward beside this one, such as a teacher.
        longest_tokens: The tokens of the largest group (the sequences of one row that a loss compares). A group is
            never split, so a pass must hold at least this many.
        batch_tokens: The most tokens that a micro-batch may have, with its padding.
        packed_batch_tokens: The same without padding, or 0 if that is not known.
        packs: Whether the options allow packing.
        stream_tokens: The most tokens of a micro-batch that callbacks add for losses of their own.
        accumulates: Whether a step may have more than one micro-batch, or one of more than `batch_tokens`.
        sequence_parallel: The number of ranks that divide each pass's tokens among them.
        splits_batches: Whether a micro-batch may be split into several passes.
    """

    device: str
    dtype: torch.dtype
    optim: Optim | None = None
    sharding: Sharding = field(default_factory=Sharding)
    weight_copies: int = 0
    snapshots: int = 0
    distills_from_snapshot: bool = False
    has_teacher: bool = False
    other_models: list["MemoryEstimator"] = field(default_factory=list)
    longest_tokens: int = 0
    batch_tokens: int = 0
    packed_batch_tokens: int = 0
    packs: bool = True
    stream_tokens: int = 0
    accumulates: bool = True
    sequence_parallel: int = 1
    splits_batches: bool = True


class Estimate(NamedTuple):
    """The bytes that a run takes on each device at its peak, and in `host` those of CPU memory for each device.

    `activations` is all that a step takes beyond the first three. Where gradients are made only as activations are
    freed, that is less than the activations themselves.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    host: int

    @property
    def total(self) -> int:
        """The bytes on each device."""
        return self.weights + self.gradients + self.optimizer + self.activations


class _Unit(NamedTuple):
    """The bytes that a block, or all that is outside the blocks, takes for a while beyond the rank's own state."""

    gathered_weights: float
    """The weights that a sharding strategy gathers together."""
    new_gradients: float
    """The gradients that backward has made, and has not yet reduced or added to those of the step."""
    gathered_snapshot: float
    """A sharded snapshot's weights, in the compute dtype and while one of them is gathered in fp32."""


class MemoryEstimator:
    """Estimates a model's memory for any size of pass.

    The model may be loaded, sharded, or only a skeleton whose parameters have shapes and no values.

    Attributes:
        config: The run's devices and options.
        blocks: The language model's blocks.
        weight_bytes: The bytes of all the model's weights, before any sharding.
        gathered_bytes: What they take when a rank gathers them all at once, or 0 if they are not sharded.
    """

    def __init__(self, loaded: LoadedModel, config: MemoryConfig) -> None:
        model = loaded.model
        self.config = config
        self.blocks = blocks_of(decoder_of(model))

        self._text_config = _text_config_of(model)
        self._hidden_size: int = getattr(self._text_config, "hidden_size", 0)
        self._vocab_size: int = getattr(self._text_config, "vocab_size", 0)
        if not loaded.spec.generates:  # a few scores for each sequence take next to nothing
            self._vocab_size = 0
        self._value_bytes = config.dtype.itemsize
        self._quantization = loaded.spec.quantize or ("nf4" if loaded.spec.source.quantized_by else None)
        self._is_full_fine_tune = loaded.has_master_weights and not self._quantization
        self._shards_snapshots = config.sharding.shards_weights and not loaded.spec.has_adapter

        self._measure_weights(model)
        self._measure_trained_weights(loaded)
        self._measure_blocks(loaded)
        self._active_weight_count = self._count_active_weights(model)

    def _measure_weights(self, model: nn.Module) -> None:
        """Note the bytes of all the weights, and of those that a sharding strategy gathers at one time."""
        quantized: set[nn.Parameter] = set()
        if self._quantization:
            quantized = {weight for block in self.blocks for weight in matmul_weights(block)}
        self._scale_bytes = 0.0
        if self._quantization == "nf4":
            of_experts = quantized.intersection(expert_weights(model))
            for weight in quantized:
                bytes_per_weight = _NF4_EXPERT_SCALE_BYTES if weight in of_experts else _NF4_SCALE_BYTES
                self._scale_bytes += bytes_per_weight * size_of(weight) + _NF4_TABLE_BYTES
        self.weight_bytes = self._weight_bytes(model.parameters(), quantized) + self._scale_bytes

        self.gathered_bytes = self._unit(list(model.parameters()), quantized).gathered_weights

        in_blocks = {parameter for block in self.blocks for parameter in block.parameters()}
        outside_blocks = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        self._outside_blocks = self._unit(outside_blocks, quantized)

        by_block = [list(block.parameters()) for block in self.blocks]
        largest_block = max(by_block, key=lambda parameters: self._weight_bytes(parameters, quantized), default=[])
        self._largest_block = self._unit(largest_block, quantized)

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

    def _unit(self, parameters: list[nn.Parameter], quantized: set[nn.Parameter]) -> _Unit:
        """Return the further bytes that these parameters take while a pass uses them."""
        config = self.config
        sharding = config.sharding
        weights = self._weight_bytes(parameters, quantized, is_gathered=True) if sharding.shards_weights else 0

        counts = [size_of(parameter) for parameter in parameters if parameter.requires_grad and config.optim]
        # Gradients are made in the compute dtype and then cast to fp32: all of a unit's together if they are sharded,
        # and otherwise those of one layer, or of two that read the same input.
        new_counts = counts if sharding.shards_gradients else sorted(counts)[-2:]
        gradients = (FP32_BYTES + self._value_bytes) * sum(new_counts)

        snapshot = 0
        if config.snapshots and self._shards_snapshots:
            snapshot = self._value_bytes * sum(counts) + FP32_BYTES * max(counts, default=0)
        return _Unit(weights, gradients, snapshot)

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
        largest_shards = sum(_largest_shard(trainable.parameter, self.config.sharding) for trainable in trainables)
        self._trained_share = largest_shards / max(1, self._trained_count)
        """The share of the trained weights that the fullest rank holds, if they are sharded."""

        self._trained_block_counts = [_count_trained(block) for block in self.blocks]
        head = head_of(loaded.model)
        self._trained_head_count = _count_trained(head) if head and trainables else 0

    def _measure_blocks(self, loaded: LoadedModel) -> None:
        """Note the memory of each block of the language model, and of the trained blocks of an image encoder."""
        config = self.config
        sharding = config.sharding
        # A sharding strategy gives the forward pass weights in the compute dtype. Otherwise it reads the fp32 masters.
        reads_fp32_weights = self._is_full_fine_tune and not sharding.shards_optimizer
        self._residual_bytes = self._hidden_size * (FP32_BYTES if reads_fp32_weights else self._value_bytes)
        self._casts_weights = reads_fp32_weights and self._value_bytes < FP32_BYTES

        estimator = BlockEstimator(
            self._text_config,
            self._value_bytes,
            self._residual_bytes,
            is_quantized=bool(self._quantization),
            casts_weights=self._casts_weights,
            packs=config.packs,
            fuses_trained_blocks=not (sharding.flat_masters and sharding.shards_weights),
            on_cpu=config.device == "cpu",
            longest=config.longest_tokens,
        )
        self._block_memories = [estimator.estimate(block) for block in self.blocks]
        self._is_surely_packed = bool(self.blocks) and all(map(estimator.is_fused, self.blocks))

        encoder_blocks = []
        if loaded.towers:
            encoder_blocks = [block for block in blocks_of(loaded.model) if block not in self.blocks]
        trained_blocks = [block for block in encoder_blocks if _count_trained(block)]
        saved_per_patch = sum(estimator.estimate(block).saved_per_token for block in trained_blocks)
        self._image_encoder_bytes_per_token = _PATCHES_PER_IMAGE_TOKEN * saved_per_patch

    def _count_active_weights(self, model: nn.Module) -> float:
        """Count the blocks' weights that one token uses, for `flops`. Of the experts, only its own count."""
        config = self._text_config
        expert_share = experts_per_token(config) / max(1, expert_count(config))
        routed = set(expert_weights(model))
        weights = [weight for block in self.blocks for weight in block.parameters()]
        return sum(size_of(weight) * (expert_share if weight in routed else 1) for weight in weights)

    @property
    def batch_tokens(self) -> int:
        """The most tokens that a whole micro-batch computes. Only a trial can tell whether most models are packed."""
        config = self.config
        packed_tokens = config.packed_batch_tokens if self._is_surely_packed else 0
        return max(packed_tokens or config.batch_tokens, config.longest_tokens)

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
        weights, gradients, optimizer = self._state_bytes()

        host = _PROCESS_BYTES
        input_bytes = self._residual_bytes * rank_tokens  # of each checkpointed block
        if offload and not on_cpu:
            host += checkpointed * input_bytes
            input_bytes = 0

        if config.optim is None:
            activations = self._forward_bytes(rank_tokens)
        else:
            late_gradients = 0 if self._starts_with_gradients(tokens) else gradients
            activations = self._training_bytes(rank_tokens, checkpointed, input_bytes, late_gradients)
        if on_cpu:
            activations += _PROCESS_BYTES + self._prepacked_bytes(checkpointed)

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
        share = self._trained_share

        weights = self.weight_bytes
        if sharding.shards_weights:  # each rank has all the scales of quantized weights
            weights = (weights - self._scale_bytes) / sharding.shards + self._scale_bytes
            weights += FP32_BYTES * self._trained_count * (share - 1 / sharding.shards)

        gradients: float = FP32_BYTES * self._trained_count
        if config.optim and config.optim.steps_in_backward:  # each gradient is applied and freed at once
            gradients = FP32_BYTES * self._largest_trained_count
        elif sharding.shards_gradients:
            gradients *= share
        elif sharding.shards_optimizer:  # ZeRO 1 sums them in the compute dtype
            gradients = self._value_bytes * self._trained_count
        if sharding.buckets == "separate":
            gradients *= 2

        copy_bytes = FP32_BYTES * self._trained_count
        whole_copies = 0 if self._shards_snapshots else config.snapshots
        other_copies = config.weight_copies - whole_copies + (1 if sharding.flat_masters else 0)
        optimizer = self._optimizer_state_bytes + copy_bytes * other_copies
        if sharding.shards_optimizer:
            optimizer *= share
        return weights, gradients, optimizer + copy_bytes * whole_copies

    def _starts_with_gradients(self, tokens: int) -> bool:
        """Return whether the gradients may take their memory already when a pass of this many tokens starts."""
        config = self.config
        follows_another_pass = config.accumulates or tokens < self.batch_tokens
        return follows_another_pass or self._keeps_gradients or bool(config.optim and config.optim.steps_in_backward)

    @property
    def _keeps_gradients(self) -> bool:
        """Whether the gradients' memory stays taken between steps."""
        sharding = self.config.sharding
        # DDP and ZeRO have buffers that last, and the host's heap seldom gives memory back.
        return bool(sharding.buckets) or sharding.flat_masters or sharding.offload or self.config.device == "cpu"

    def bytes_between_steps(self) -> float:
        """Return the bytes that a device holds while no step is under way, as when the next one's samples are drawn."""
        idle = self.estimate(0)
        held: float = idle.weights + idle.optimizer + (idle.gradients if self._keeps_gradients else 0)
        if self.config.device == "cpu":
            held += _PROCESS_BYTES + self._prepacked_bytes(checkpointed=0)
        return held

    def prefill_bytes(self, tokens: int) -> float:
        """Return the peak bytes of a forward pass over prompts, without its KV cache and its logits."""
        return self._block_forward_bytes(tokens) + 2 * self._residual_bytes * tokens

    def _forward_bytes(self, tokens: int) -> float:
        """Return the peak bytes of a forward pass without gradients."""
        return max(self._first_gather_bytes(tokens), self._block_forward_bytes(tokens), self._head_bytes(tokens))

    def _first_gather_bytes(self, tokens: int) -> float:
        """Return the bytes as the first block is gathered, into a buffer and out of it.

        The buffer that has gathered the weights outside the blocks is freed only then.
        """
        gathered = self._outside_blocks.gathered_weights + 2 * self._largest_block.gathered_weights
        return gathered + 2 * self._residual_bytes * tokens

    def _block_forward_bytes(self, tokens: int) -> float:
        """Return the most bytes that a block takes in a forward pass without gradients."""
        whole_block = max((block.saved(tokens) + block.working(tokens) for block in self._block_memories), default=0)
        return whole_block + _GATHERED_BLOCKS * self._largest_block.gathered_weights

    def _training_bytes(self, tokens: int, checkpointed: int, input_bytes: float, late_gradients: float) -> float:
        """Return the most bytes that a training pass takes at any moment, beyond the rank's own state.

        Args:
            tokens: This rank's tokens in the pass.
            checkpointed: How many blocks, from the first on, are recomputed in backward.
            input_bytes: What each of those keeps on the device.
            late_gradients: The bytes of that state which don't exist before this pass's backward makes them.
        """
        largest = self._largest_block
        encoder_bytes = self._image_encoder_bytes_per_token * tokens
        # The head's gradient waits for the embedding's if they are tied, or are reduced together.
        head_gradient = FP32_BYTES * self._trained_head_count
        beside_block = _GATHERED_BLOCKS * largest.gathered_weights + largest.new_gradients + head_gradient

        # Backward reaches a block when the later ones have freed what they saved, and have made their gradients.
        moments = [encoder_bytes + self._outside_blocks.new_gradients]
        saved = encoder_bytes
        count_without_gradient = self._trained_count - sum(self._trained_block_counts)
        for index, block in enumerate(self._block_memories):
            is_checkpointed = index < checkpointed
            saved += input_bytes if is_checkpointed else block.saved(tokens)
            running = block.working(tokens) + (block.saved(tokens) if is_checkpointed else 0)
            count_without_gradient += self._trained_block_counts[index]
            missing_gradients = late_gradients * count_without_gradient / max(1, self._trained_count)
            moments.append(saved + running + beside_block - missing_gradients)

        forward_bytes = max(self._first_gather_bytes(tokens), saved + self._head_bytes(tokens))
        forward_bytes = max(forward_bytes, self._frozen_model_bytes(tokens, saved + head_gradient))
        return max(*moments, forward_bytes - late_gradients)

    def _frozen_model_bytes(self, tokens: int, trained_pass_bytes: float) -> float:
        """Return the most bytes while a teacher or a snapshot runs its blocks, or 0 if there is none.

        It runs before the trained model's first block. Only a snapshot that teaches on a callback's own data runs
        after the main loss, and so beside the `trained_pass_bytes` that wait for backward.
        """
        config = self.config
        gather_buffer = self._outside_blocks.gathered_weights
        moments = [gather_buffer + teacher._forward_bytes(tokens) for teacher in config.other_models]
        if config.snapshots:
            snapshot = self._outside_blocks.gathered_snapshot + self._largest_block.gathered_snapshot
            moments.append(snapshot + max(self._first_gather_bytes(tokens), self._block_forward_bytes(tokens)))
            if config.distills_from_snapshot and config.stream_tokens:
                running_block = self._block_forward_bytes(min(tokens, config.stream_tokens))
                moments.append(snapshot + trained_pass_bytes + running_block)
        return max(moments, default=0)

    def _distilled_tokens(self, tokens: int) -> int:
        """Return how many of a pass's tokens a teacher computes the logits of."""
        config = self.config
        if config.has_teacher:
            return tokens
        return min(tokens, config.stream_tokens or tokens) if config.distills_from_snapshot else 0

    def _head_bytes(self, tokens: int) -> float:
        """Return the bytes that the output head and the loss take, for one chunk of logits at a time."""
        config = self.config
        chunk = logits_per_chunk(config.device)
        # The logits, their gradient, and room for a head that scales them or a loss that works in fp32.
        logits = min(tokens * self._vocab_size, chunk) * (2 * self._value_bytes + FP32_BYTES)
        distilled = min(self._distilled_tokens(tokens) * self._vocab_size, chunk)
        with_teacher = 3 * self._value_bytes * distilled
        with_teacher += _DIVERGENCE_COPIES * FP32_BYTES * min(distilled, logits_per_block(config.device))

        hidden_states = tokens * (2 * self._residual_bytes + 3 * self._hidden_size * self._value_bytes)
        hidden_states += tokens * sum(2 * teacher._residual_bytes for teacher in config.other_models)

        # A trained head has one chunk's gradient, and a sum of those for the main loss and for a callback's.
        bytes_per_weight = FP32_BYTES * (3 if config.stream_tokens else 2)
        if self._casts_weights:
            bytes_per_weight += 2 * self._value_bytes
        return max(logits, with_teacher) + hidden_states + bytes_per_weight * self._trained_head_count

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


def _largest_shard(parameter: nn.Parameter, sharding: Sharding) -> float:
    """Return the most values of a parameter that one rank holds.

    FSDP deals out whole rows, and an adapter may have fewer rows than there are ranks.
    """
    if sharding.flat_masters or not parameter.ndim:
        return size_of(parameter) / sharding.shards
    rows = max(1, parameter.shape[0])
    return size_of(parameter) / rows * math.ceil(rows / sharding.shards)


def _count_trained(module: nn.Module) -> int:
    return sum(size_of(parameter) for parameter in module.parameters() if parameter.requires_grad)
