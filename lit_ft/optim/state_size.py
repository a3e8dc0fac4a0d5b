"""Estimates of the bytes of state that each built-in optimizer keeps for a parameter.

They go into the estimate of a run's memory. Each takes the parameter and the user's `model.optim.args`, even if it has
no use for the latter. A hidden matrix is a 2-D weight inside a transformer block.
"""

from collections.abc import Callable, Mapping
from typing import Any

from lit_ft.optim.factories import DEFAULT_GALORE_RANK
from lit_ft.optim.groups import TrainableParameter

Arguments = Mapping[str, Any]
StateBytes = Callable[[TrainableParameter, Arguments], float]

_FP32_BYTES = 4
ADAM_BYTES = 2 * _FP32_BYTES
"""The bytes for each weight of Adam's two fp32 moments."""
ADAM_8BIT_BYTES = 2.03
"""The bytes for each weight of two 8-bit moments, with the scales of their blocks."""


def adam(trainable: TrainableParameter, arguments: Arguments) -> float:
    """Return the bytes of two fp32 moments."""
    return ADAM_BYTES * trainable.shape.numel()


def adam_8bit(trainable: TrainableParameter, arguments: Arguments) -> float:
    """Return the bytes of two moments, which are 8-bit for all but embeddings."""
    return trainable.shape.numel() * (ADAM_BYTES if trainable.is_embedding else ADAM_8BIT_BYTES)


def momentum_only(trainable: TrainableParameter, arguments: Arguments) -> float:
    """Return the bytes of SGD's or Adafactor's fp32 momentum, which exists only if the arguments turn it on."""
    has_momentum = arguments.get("momentum") or arguments.get("beta1")
    return _FP32_BYTES * trainable.shape.numel() if has_momentum else 0


def muon(trainable: TrainableParameter, arguments: Arguments) -> float:
    """Return the bytes of Muon's momentum for a hidden matrix, or of Adam's moments for any other parameter."""
    return trainable.shape.numel() * (_FP32_BYTES if trainable.is_hidden_matrix else ADAM_BYTES)


def galore(inner: StateBytes, inner_bytes_per_weight: float) -> StateBytes:
    """Return the estimate for GaLore around an inner optimizer.

    Args:
        inner: The inner optimizer's estimate, which holds for the parameters that are not projected.
        inner_bytes_per_weight: What the inner optimizer keeps for each value of a projected gradient.
    """

    def state_bytes(trainable: TrainableParameter, arguments: Arguments) -> float:
        rank = arguments.get("rank", DEFAULT_GALORE_RANK)
        is_projected = trainable.is_hidden_matrix and min(trainable.shape) > rank
        if not is_projected:
            return inner(trainable, arguments)
        # The moments are (rank, longer side), and the fp32 projector is (rank, shorter side).
        return rank * (inner_bytes_per_weight * max(trainable.shape) + _FP32_BYTES * min(trainable.shape))

    return state_bytes
