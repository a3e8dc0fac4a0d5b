"""Attention over a prefix tree by FlexAttention, for soft-capped scores and heads too large for FlashAttention.

The tree is the layout of a packed sequence: all sequences of a forward pass as one, with each shared prefix once. It is
laid out depth first, so a token's descendants follow it up to its `subtree_end`. Its `depth` is its position.

The tree and the sliding window reach the kernel as tensors, so all lengths and kinds of layer share one compilation.
"""

import math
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

_BLOCK_SIZE = 128
_MIN_BLOCKS = 2  # a single block would need a compilation of its own
_RECOMPILE_LIMIT = 64  # all kinds of layer, of all models, count against one function's limit

# torch sizes its tiles for an A100's shared memory. An RTX 3090 or 4090, an L4 or an A10 has 99 KiB.
_A100_SHARED_MEMORY = 163 * 1024


class Flex:
    """FlexAttention, with the block mask of one tree.

    Args:
        tree: The layout of the packed sequence.
        first_visible: For each token, the earliest position in its sequence that it sees.
        device: The device of the queries, keys and values.
    """

    def __init__(self, tree: Tree, first_visible: np.ndarray, device: torch.device) -> None:
        self._padded_length = max(_MIN_BLOCKS, math.ceil(len(tree) / _BLOCK_SIZE)) * _BLOCK_SIZE

        def to_device(array: np.ndarray) -> Tensor:
            return upload(torch.from_numpy(array.astype(np.int32)), device)

        # Each padding token is a root without descendants, and so sees only itself.
        padding = np.arange(len(tree), self._padded_length)
        host_arrays = (
            np.concatenate([tree.depth, np.zeros_like(padding)]),
            np.concatenate([tree.subtree_end, padding + 1]),
            np.concatenate([first_visible, np.zeros_like(padding)]),
        )
        depth, subtree_end, earliest = map(to_device, host_arrays)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            """Return whether the key is the query or an ancestor of it, and is within the query's window.

            The arguments are indices, as in any `mask_mod`. The mask doesn't depend on `batch` or `head`.
            """
            return (key <= query) & (query < subtree_end[key]) & (depth[key] >= earliest[query])

        # For the partly and then the fully visible key blocks: how many each query block has, and which they are.
        kv_blocks = []
        for is_visible in _visible_blocks(*host_arrays):
            kv_blocks.append(to_device(is_visible.sum(1)[None, None]))
            kv_blocks.append(to_device(np.argsort(~is_visible, 1, kind="stable")[None, None]))
        self._mask = BlockMask.from_kv_blocks(*kv_blocks, mask_mod=sees)  # type: ignore[arg-type, misc]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention, from inputs of (heads, tokens, head_dim) to (tokens, heads, head_dim)."""
        tokens = query.shape[1]
        padding = (0, 0, 0, self._padded_length - tokens)
        padded = (F.pad(states, padding).contiguous()[None] for states in (query, key, value))
        kernel = _kernel(scoring.scale, scoring.softcap, query.shape[-1], query.device)
        with recompile_limit(_RECOMPILE_LIMIT):
            output = kernel(*padded, self._mask)
        return output[0, :, :tokens].transpose(0, 1)


def _visible_blocks(
    depth: np.ndarray, subtree_end: np.ndarray, first_visible: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return which blocks of the attention matrix may be partly visible, and which are fully visible.

    The arguments have a value for each token, and both results are (query blocks, key blocks). The kernel evaluates
    the mask in the first kind of block, needs no mask in the second, and skips all others.
    """
    depth, subtree_end, first_visible = (
        array.reshape(-1, _BLOCK_SIZE) for array in (depth, subtree_end, first_visible)
    )
    key_start = np.arange(len(depth)) * _BLOCK_SIZE
    query_start = key_start[:, None]

    some_visible = (
        (key_start <= query_start)
        & (query_start < subtree_end.max(1))
        & (depth.max(1) >= first_visible.min(1)[:, None])
    )
    all_visible = (
        (key_start < query_start)
        & (query_start + _BLOCK_SIZE <= subtree_end.min(1))
        & (depth.min(1) >= first_visible.max(1)[:, None])
    )
    return some_visible & ~all_visible, all_visible


def _tile_options(head_dim: int, device: torch.device) -> dict[str, int]:
    """Return the kernel options for smaller tiles, where torch's own would not fit the card's shared memory."""
    if device.type != "cuda" or head_dim <= 128:
        return {}
    card = torch.cuda.get_device_properties(device)
    if card.shared_memory_per_block_optin >= _A100_SHARED_MEMORY:  # type: ignore[attr-defined]
        return {}
    forward = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2}
    if head_dim > 256:  # torch's backward tiles are the smallest already
        return forward
    return forward | {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N2": 32}


@cache
def _kernel(scale: float, softcap: float | None, head_dim: int, device: torch.device) -> Callable[..., Tensor]:
    """Return FlexAttention with this scale and soft cap, as a function of the queries, keys, values and block mask.

    A soft cap turns each score into `softcap * tanh(score / softcap)`. On a GPU the function is compiled.
    """
    options = {"BACKEND": "TRITON", **_tile_options(head_dim, device)}  # short sequences would get another backend

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask) -> Tensor:
        score_mod = None if softcap is None else lambda score, *_: torch.tanh(score / softcap) * softcap
        return flex_attention(query, key, value, score_mod, mask, scale, enable_gqa=True, kernel_options=options)  # type: ignore

    # It is compiled for the first length, that of the trial which checks it, and then once for all other lengths.
    # Without `fullgraph`, a failure would be silent.
    return torch.compile(attend, fullgraph=True) if device.type == "cuda" else attend
