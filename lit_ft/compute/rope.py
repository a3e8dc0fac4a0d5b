"""Rotary embeddings whose frequencies depend on a sequence's length: LongRoPE, and dynamic NTK scaling.

transformers takes that length from the largest position in a pass, so one long sequence would change all the others.
Here each sequence gets the frequencies that it would get alone. A regime is a range of lengths with equal frequencies.
"""

import bisect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_ft.common.batch import Tensors, upload
from lit_ft.common.overrides import Override

_LENGTHS = "rope_lengths"
"""The name of the input that tells each token the length from which its frequencies are to be taken."""

Angles = Tensor | tuple[Tensor, ...]
"""What a rotary embedding returns: cosines and sines, or one complex tensor, each (..., width, frequencies)."""


class LengthDependentRope:
    """Those of a model's rotary embeddings that look at the length. For a model without any, it does nothing.

    Attributes:
        switch_lengths: The greatest length of each of LongRoPE's regimes but the last, in ascending order.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers: list[nn.Module] = []
        switch_lengths: set[int] = set()
        dynamic_starts: list[int] = []
        for layer in model.modules():
            for parameters in _rope_parameters(layer):
                if parameters["rope_type"] == "longrope" or "long_mscale" in parameters:
                    switch_lengths.add(parameters["original_max_position_embeddings"])
                elif "dynamic" in parameters["rope_type"]:
                    dynamic_starts.append(getattr(layer, "config").max_position_embeddings)  # noqa: B009
                else:
                    continue
                self._layers.append(layer)

        self.switch_lengths = sorted(switch_lengths)
        # Beyond this length, dynamic scaling has other frequencies for each length. It is the end of the context.
        self._dynamic_start = min(dynamic_starts, default=None)

    @property
    def looks_at_length(self) -> bool:
        """Whether the model has any such rotary embedding."""
        return bool(self._layers)

    def regime(self, length: int) -> int:
        """Return a number that two lengths share only if they have the same frequencies. The shortest have 0."""
        dynamic_steps = 0 if self._dynamic_start is None else max(length - self._dynamic_start, 0)
        return bisect.bisect_left(self.switch_lengths, length) + dynamic_steps

    def with_lengths(self, inputs: Tensors) -> Tensors:
        """Return a right-padded batch with the per-token input that `overrides` reads, if the batch needs it.

        It holds the greatest length that the batch has in the sequence's regime. So sequences share a prefix within a
        regime, and never between two.
        """
        if not self._layers:
            return inputs

        is_real = inputs["attention_mask"].bool()
        width = is_real.shape[1]
        if "position_ids" in inputs:
            positions = torch.atleast_3d(inputs["position_ids"]).amax(-1)
            width = max(width, int(positions.max()) + 1)
            lengths = ((positions + 1) * is_real).amax(1).tolist()
        else:
            lengths = is_real.sum(1).tolist()
        if self.regime(width) == 0 and self._dynamic_start != width:  # just there, dynamic scaling needs its reset
            return inputs

        longest_by_regime = {self.regime(length): length for length in sorted(lengths)}
        rope_lengths = torch.tensor([[longest_by_regime[self.regime(length)]] for length in lengths])
        return {**inputs, _LENGTHS: rope_lengths.to(is_real.device).expand_as(is_real)}

    def overrides(self, inputs: Tensors) -> list[Override]:
        """Return the overrides for a pass over inputs from `with_lengths`, which may since have been packed."""
        if _LENGTHS not in inputs:
            return []
        token_lengths = inputs[_LENGTHS].clamp(min=1)  # the padding of a packed sequence has 0
        return [(layer, "forward", partial(self._angles, layer, token_lengths)) for layer in self._layers]

    def _angles(
        self, layer: nn.Module, token_lengths: Tensor, x: Tensor, position_ids: Tensor, *args: object, **kwargs: object
    ) -> Angles:
        """Run the layer's own code once for each of the `token_lengths` (sequences, width), and merge the results.

        The other arguments are the layer's, under its names.
        """

        def own_forward(positions: Tensor) -> Angles:
            angles: Angles = type(layer).forward(layer, x, positions, *args, **kwargs)
            return angles

        merged: list[Tensor] = []
        for length in token_lengths.unique().tolist():
            if self._dynamic_start is not None:
                own_forward(torch.zeros_like(position_ids[..., :1]))  # has it forget the longest length that it saw

            # One more position shows the layer the length, whichever of the sequence's tokens this pass computes.
            angles = own_forward(F.pad(position_ids.clamp(max=length - 1), (0, 1), value=length - 1))
            tensors = [tensor[..., :-1, :] for tensor in ([angles] if isinstance(angles, Tensor) else angles)]

            has_length = upload(token_lengths == length, x.device)[..., None]
            merged = [new.where(has_length, old) for new, old in zip(tensors, merged or tensors, strict=True)]
        return merged[0] if isinstance(angles, Tensor) else tuple(merged)


def _rope_parameters(layer: nn.Module) -> Iterator[Mapping[str, Any]]:
    """Yield a rotary embedding's parameters, once for each type of layer that it serves. Other modules have none."""
    rope_type = getattr(layer, "rope_type", None)
    parameters = getattr(getattr(layer, "config", None), "rope_parameters", None)
    if not rope_type or not parameters:
        return
    if isinstance(rope_type, str):
        yield {**parameters, "rope_type": rope_type}
    else:
        yield from ({**parameters[layer_type], "rope_type": name} for layer_type, name in rope_type.items())
