"""The states that the convolutions and recurrences of a hybrid model keep for each sequence during decoding.

A hybrid model has mixers: layers that mix tokens by other means than attention, such as Mamba's. A scan is a mixer's
linear recurrence. An override replaces an attribute of a layer, such as its `forward`, inside a `with` block.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lit_ft.common.batch import upload
from lit_ft.common.overrides import Override
from lit_ft.compute.hybrid.mixers import packed_overrides
from lit_ft.compute.hybrid.scan import TreeMixing, grouped_matmul
from lit_ft.compute.tree import Tree


class RecurrentCache:
    """Holds the state of every convolution and scan for the running sequences, and advances it by one token.

    It knows nothing of layers. Each convolution or scan of a pass takes the next state, in the order of their calls.
    """

    def __init__(self, mixers: Sequence[nn.Module], device: torch.device) -> None:
        """`mixers` is empty for a model with attention alone, and then the cache holds nothing."""
        self._mixers = mixers
        self._device = device
        self._states: list[Tensor] = []
        """One tensor (sequences, ...) for each convolution and scan of a pass."""
        self._next_index = 0

    @property
    def bytes_per_sequence(self) -> int:
        """The memory of one sequence's states. It is zero before the first prefill."""
        return sum(state.shape[1:].numel() * state.itemsize for state in self._states)

    def keep(self, slots: list[int]) -> None:
        """Drop the states of every sequence but those at these indices."""
        kept = upload(torch.tensor(slots, dtype=torch.long), self._device)
        for index, state in enumerate(self._states):
            self._states[index] = state.index_select(0, kept)

    def for_prefill(self, tree: Tree) -> Iterator[Override]:
        """Return the overrides under which the mixers run on the prompts' prefix tree, and cache their last states."""
        self._next_index = 0
        return packed_overrides(self._mixers, TreeMixing(tree, self._device, self._add_sequences))

    def for_decode_step(self) -> Iterator[Override]:
        """Return the overrides under which the mixers take one token of each sequence, through the methods below."""
        self._next_index = 0
        return packed_overrides(self._mixers, self)

    def _add_sequences(self, new_states: Tensor) -> None:
        """Append the prompts' last states (prompts, ...) to those of the next convolution or scan."""
        if self._next_index == len(self._states):
            self._states.append(new_states.clone(memory_format=torch.contiguous_format))
        else:
            self._states[self._next_index] = torch.cat([self._states[self._next_index], new_states])
        self._next_index += 1

    def _next_state(self) -> Tensor:
        self._next_index += 1
        return self._states[self._next_index - 1]

    def convolve(self, layer: nn.Conv1d, row: Tensor) -> Tensor:
        """Apply a depthwise causal convolution to each sequence's new input, and shift that into its window.

        `row` and the result are (sequences, channels).
        """
        earlier_inputs = self._next_state()  # (sequences, kernel size - 1, channels)
        window = torch.cat([earlier_inputs, row[:, None]], 1)
        earlier_inputs.copy_(window[:, 1:])

        output = (window.float() * layer.weight[:, 0].T.contiguous()).sum(1)
        if layer.bias is not None:
            output = output + layer.bias
        return output.to(row.dtype)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        """Advance a linear recurrence by one token of each sequence, and return its output in the shape of `value`.

        The state decays, gains the outer product of value and key, and is read with the query. With `beta`, this is the
        delta rule: what is written is that fraction of the difference between the value and what the key reads already.

        Args:
            query: (sequences, key heads, key size).
            key: (sequences, key heads, key size).
            value: (sequences, value heads, value size).
            log_decay: The logarithm of the factor that the state decays by: (sequences, value heads).
            beta: (sequences, value heads), or None without the delta rule.
        """
        state = self._next_state()  # (sequences, key heads, value heads of each, value size, key size)

        def as_columns(values: Tensor) -> Tensor:
            return values.float().reshape(*state.shape[:3], -1, 1)

        with torch.autocast(state.device.type, enabled=False):
            query = query.float()[..., None]
            key = key.float()[..., None]
            written = as_columns(value)

            state.mul_(as_columns(log_decay).exp())
            if beta is not None:
                written = (written - grouped_matmul(state, key)).mul_(as_columns(beta))
            state.addcmul_(written, key.mT[:, :, None])
            return grouped_matmul(state, query).view(value.shape)
