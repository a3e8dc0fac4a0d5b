"""What the convolutions and recurrences of a hybrid keep of each row while it is decoded."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lit_ft.common.batch import upload
from lit_ft.common.overrides import Override
from lit_ft.compute.hybrid.mixers import on_row
from lit_ft.compute.hybrid.scan import TreeMixing, times
from lit_ft.compute.tree import Tree


class RecurrentCache:
    def __init__(self, mixers: Sequence[nn.Module], device: torch.device) -> None:
        self._mixers, self._device, self._at = mixers, device, 0
        self._states: list[Tensor] = []
        """One for each convolution and scan of a pass, with the rows first."""

    @property
    def row_bytes(self) -> int:
        return sum(state.shape[1:].numel() * state.itemsize for state in self._states)

    def keep(self, rows: list[int]) -> None:
        index = upload(torch.tensor(rows, dtype=torch.long), self._device)
        for at, state in enumerate(self._states):
            self._states[at] = state.index_select(0, index)

    def for_prompts(self, tree: Tree) -> Iterator[Override]:
        self._at = 0
        return on_row(self._mixers, TreeMixing(tree, self._device, self._add_rows))

    def for_step(self) -> Iterator[Override]:
        """The pass has one token for each row."""
        self._at = 0
        return on_row(self._mixers, self)

    def _add_rows(self, new: Tensor) -> None:
        self._states[self._at : self._at + 1] = [torch.cat([*self._states[self._at : self._at + 1], new])]
        self._at += 1

    def _next(self) -> Tensor:
        self._at += 1
        return self._states[self._at - 1]

    def convolve(self, layer: nn.Conv1d, row: Tensor) -> Tensor:
        earlier = self._next()
        window = torch.cat([earlier, row[:, None]], 1)
        earlier.copy_(window[:, 1:])
        output = (window.float() * layer.weight[:, 0].T.contiguous()).sum(1)
        return (output if layer.bias is None else output + layer.bias).to(row.dtype)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        state = self._next()

        def by_head(row: Tensor) -> Tensor:
            return row.float().reshape(*state.shape[:3], -1, 1)

        with torch.autocast(state.device.type, enabled=False):
            query, key, new = query.float()[..., None], key.float()[..., None], by_head(value)
            state.mul_(by_head(log_decay).exp())
            if beta is not None:
                new = (new - times(state, key)).mul_(by_head(beta))
            return times(state.addcmul_(new, key.mT[:, :, None]), query).view(value.shape)
