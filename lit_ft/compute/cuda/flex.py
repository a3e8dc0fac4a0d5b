"""Attention over the tree by FlexAttention, for capped scores and large heads.

The tree and the window reach the kernel as tensors, so all lengths and kinds of layer share one compilation.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from lit_ft._compat.torch import recompile_limit
from lit_ft.common.batch import upload
from lit_ft.compute.attention import Scoring
from lit_ft.compute.tree import Tree

_BLOCK = 128


class Flex:
    def __init__(self, tree: Tree, first: np.ndarray, device: torch.device) -> None:
        self._length = max(2, -(-len(tree) // _BLOCK)) * _BLOCK  # a single block would be compiled apart
        extra = np.arange(len(tree), self._length)
        arrays = [np.concatenate(pair) for pair in ((tree.depth, extra * 0), (tree.end, extra + 1), (first, extra * 0))]
        depth, end, earliest = (upload(torch.from_numpy(array.astype(np.int32)), device) for array in arrays)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (depth[key] >= earliest[query])

        lists = []
        for blocks in _block_kinds(*arrays):
            for part in (blocks.sum(1), np.argsort(~blocks, 1, kind="stable")):
                lists.append(upload(torch.from_numpy(part.astype(np.int32)[None, None]), device))
        self._mask = BlockMask.from_kv_blocks(*lists, mask_mod=sees)  # type: ignore[arg-type, misc]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        extra = (0, 0, 0, self._length - query.shape[1])
        padded = (F.pad(part, extra).contiguous()[None] for part in (query, key, value))
        with recompile_limit(64):  # all kinds of layer, of all models, count against one function's limit
            output = _kernel(scoring.scale, scoring.softcap, query.is_cuda)(*padded, self._mask)
        return output[0, :, : query.shape[1]].transpose(0, 1)


def _block_kinds(depth: np.ndarray, end: np.ndarray, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each block of queries and of keys, whether some pairs may be visible, and whether all are."""
    depth, end, first = (array.reshape(-1, _BLOCK) for array in (depth, end, first))
    starts = np.arange(len(depth)) * _BLOCK
    queries = starts[:, None]
    some = (starts <= queries) & (queries < end.max(1)) & (depth.max(1) >= first.min(1)[:, None])
    every = (starts < queries) & (queries + _BLOCK <= end.min(1)) & (depth.min(1) >= first.max(1)[:, None])
    return some & ~every, every


@cache
def _kernel(scale: float, cap: float | None, compiles: bool) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
        capped = None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap
        options = {"BACKEND": "TRITON"}  # otherwise, short rows get another kernel
        return flex_attention(query, key, value, capped, mask, scale, True, kernel_options=options)  # type: ignore

    # Compiled for the trial's length, then once for all others. Without `fullgraph`, a failure would be silent.
    return torch.compile(attend, fullgraph=True) if compiles else attend
