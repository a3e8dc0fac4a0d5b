"""A causal convolution and a linear recurrence along the branches of a prefix tree, on its packed sequence.

A packed sequence is all sequences of a forward pass as one, with each shared prefix once, and a "packed token" is an
index into it. A branch is the run of tokens that one sequence adds to the tree.

Each head of the recurrence has a state S of shape (value_dim, key_dim). For each token t,

    S_t      = exp(log_decay_t) * S_{t-1} + u_t ⊗ key_t
    output_t = S_t @ query_t

In Mamba 2, the update u_t is `value_t`. In the delta rule, it is a fraction `beta_t` of what the decayed state lacks:

    u_t = beta_t * (value_t - exp(log_decay_t) * S_{t-1} @ key_t)

The recurrence is computed chunkwise, as in Gated DeltaNet (Yang et al. 2025): by matmuls within a chunk, and with the
state carried only from chunk to chunk. Each sequence is cut into chunks from its start, and sequences that agree up to
a chunk's end share that chunk. So the chunks form a tree too, and each starts from its parent's last state. A level is
the chunks that start at one depth. A group is the heads that have the same queries and keys.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_ft.common.batch import upload
from lit_ft.compute.tree import Tree

# The chunk sizes to try in turn, by the type of device. Smaller chunks need less padding, but make more levels, each of
# which costs a GPU more kernel launches.
_CHUNK_SIZES = {"cpu": (32, 16)}
_DEFAULT_CHUNK_SIZES = (64, 32, 16)
# A slot is one place in a chunk. With more slots than this for each packed token, the next chunk size is tried.
_MAX_SLOTS_PER_TOKEN = 1.5
# With more than this, the backward pass recomputes the chunks.
_MAX_KEPT_SLOTS_PER_TOKEN = 2
# Below this, nothing is left of a state in fp32, and a CPU is slowed by denormal numbers.
_MIN_LOG_DECAY = -40.0

StateReceiver = Callable[[Tensor], None]
"""A function that is given each sequence's state after its last token, with the sequences as the first dimension."""


class Mixing(Protocol):
    """A causal convolution and a recurrence that know which tokens of a packed sequence follow which."""

    def convolve(self, layer: nn.Conv1d, inputs: Tensor, /) -> Tensor:
        """Apply a causal depthwise convolution, from and to (tokens, channels)."""

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        """Compute the recurrence, with the arguments and the result of `TreeScan.scan`."""


class TreeMixing:
    """The `Mixing` of a prefix tree, in which each token follows its ancestors.

    Args:
        tree: The layout of the packed sequence.
        device: The device of the layers.
        keep: For generation. Each convolution and scan calls it with the states from which decoding continues.
    """

    def __init__(self, tree: Tree, device: torch.device, keep: StateReceiver | None = None) -> None:
        self._tree = tree
        self._device = device
        self._keep = keep
        self._convolution_of_size = cache(partial(TreeConvolution, tree, device=device))

    @cached_property
    def _tree_scan(self) -> "TreeScan":
        return TreeScan(self._tree, self._device, self._keep)

    def convolve(self, layer: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Apply a causal depthwise convolution along the tree, from and to (tokens, channels)."""
        kernel_size = layer.kernel_size[0]
        if self._keep:  # a convolution's state is its last inputs, (sequences, kernel_size - 1, channels)
            lengths = (self._tree.index >= 0).sum(1)
            last_tokens = _tokens_before(self._tree, np.arange(len(lengths)), lengths, kernel_size - 1)
            self._keep(_append_zero_token(inputs)[_upload_array(last_tokens, self._device)])
        return self._convolution_of_size(kernel_size).convolve(layer, inputs)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
        """Compute the recurrence along the tree, under activation checkpointing if its chunks hold much padding."""
        tree_scan = self._tree_scan
        if tree_scan.slots_per_token > _MAX_KEPT_SLOTS_PER_TOKEN and torch.is_grad_enabled():
            return checkpoint(tree_scan.scan, query, key, value, log_decay, beta, use_reentrant=False)
        return tree_scan.scan(query, key, value, log_decay, beta)


def _upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(array), device)


def _append_zero_token(inputs: Tensor) -> Tensor:
    """Return (tokens, channels) with one more token, of zeros, which is read before a sequence's start."""
    return F.pad(inputs, (0, 0, 0, 1))


def _tokens_before(tree: Tree, sequences: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
    """Return the packed indices of the `count` tokens before a position in each sequence, (sequences, count).

    Where that is before the sequence's start, the index is `len(tree)`, that of an appended token of zeros.
    """
    depths = positions[:, None] + np.arange(-count, 0)
    return np.where(depths < 0, len(tree), tree.index[sequences[:, None], depths.clip(min=0)])


class TreeConvolution:
    """A causal convolution along a tree, as one plain convolution.

    Before each branch, the `kernel_size - 1` tokens that precede it in its sequence are inserted as context.
    """

    def __init__(self, tree: Tree, kernel_size: int, device: torch.device) -> None:
        context = kernel_size - 1
        tokens = np.arange(len(tree))
        starts = np.array(tree.branch_starts or [0])
        sequence_of_branch = tree.source[starts] // tree.index.shape[1]
        context_tokens = _tokens_before(tree, sequence_of_branch, tree.depth[starts], context)

        input_index = np.insert(tokens, starts.repeat(context), context_tokens.ravel())
        self._input_index = _upload_array(np.pad(input_index, (0, -len(input_index) % tree.multiple)), device)
        """The packed token at each place of the plain convolution's input."""

        branch_of_token = starts.searchsorted(tokens, "right") - 1
        self._output_index = _upload_array(tokens + context * branch_of_token, device)
        """Each packed token's place in the plain convolution's output."""

    def convolve(self, layer: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Apply a depthwise convolution, from and to (tokens, channels).

        The tokens are taken as an image of height 1 with its channels last, which needs no transposed copy.
        """
        image = _append_zero_token(inputs.to(layer.weight.dtype)).index_select(0, self._input_index)[None, None]
        output = F.conv2d(image.permute(0, 3, 1, 2), layer.weight[:, :, None], layer.bias, groups=inputs.shape[1])
        return output.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, self._output_index)


class _Level(NamedTuple):
    """The chunks that start at one depth of the tree."""

    chunk_count: int
    parents: Tensor | None
    """The index of each chunk's parent in the level before, or None if the states need no reordering."""
    endings: tuple[Tensor, Tensor] | None
    """The sequences that end in this level and the chunk of each, if their final states are wanted."""


class _ChunkTerms(NamedTuple):
    """All that the recurrence needs of some chunks and that doesn't depend on the state, in fp32.

    `size` is the number of tokens in a chunk, and `heads` counts those of one group.
    """

    query: Tensor
    """(chunks, groups, size, key_dim)."""
    key: Tensor
    """(chunks, groups, size, key_dim)."""
    value: Tensor
    """(chunks, groups, heads, value_dim, size)."""
    scores: Tensor
    """(chunks, groups, heads, size, size): at [s, t], `key_s · query_t` times the decay from s to t, or 0 if s > t."""
    decay_since_start: Tensor
    """(chunks, groups, heads, 1, size): the decay of the chunk's initial state up to and including each token."""
    decay_until_end: Tensor
    """(chunks, groups, heads, 1, size): the decay from after each token to the chunk's end."""
    delta_solution: Tensor | None = None
    """(chunks, groups, heads, size, size): under the delta rule, the matrix that turns values into updates."""


class TreeScan:
    """The chunkwise recurrence along one tree.

    Args:
        tree: The layout of the packed sequence.
        device: The device of the layers.
        keep: Is called by each scan with the final states, (sequences, groups, heads of a group, value_dim, key_dim).
    """

    def __init__(self, tree: Tree, device: torch.device, keep: StateReceiver | None = None) -> None:
        paths = _paths(tree, all_sequences=keep is not None)
        lengths = (paths >= 0).sum(1)
        chunked_paths = _cut_into_chunks(paths, len(tree), _CHUNK_SIZES.get(device.type, _DEFAULT_CHUNK_SIZES))
        self._levels, chunk_tokens = _build_levels(chunked_paths, lengths, device, with_endings=keep is not None)
        self._keep = keep
        self._sequence_count = len(paths)

        self._chunk_tokens = _upload_array(chunk_tokens, device)
        """The packed token in each slot, (chunks, size)."""
        output_slots = np.zeros(len(tree), dtype=int)
        output_slots[: max(1, tree.real_tokens)] = np.unique(chunk_tokens, return_index=True)[1]
        self._output_slots = _upload_array(output_slots, device)
        """For each packed token, the first slot that holds it."""
        self.slots_per_token = chunk_tokens.size / len(tree)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None = None) -> Tensor:
        """Compute the recurrence: each token decays the state, adds `value` ⊗ `key`, and reads it with `query`.

        Args:
            query: (tokens, groups, key_dim).
            key: (tokens, groups, key_dim).
            value: (tokens, heads, value_dim).
            log_decay: (tokens, heads).
            beta: (tokens, heads), for the delta rule. Then what is added is this fraction of the difference between
                the value and what the key reads already.

        Returns:
            The outputs in fp32, (tokens, heads, value_dim).
        """
        with torch.autocast(value.device.type, enabled=False):
            terms = self._chunk_terms(query, key, value, log_decay, beta)
            final_states = None
            if self._keep:
                final_states = terms.key.new_empty(self._sequence_count, *terms.value.shape[1:-1], key.shape[-1])

            outputs = []
            state = None
            for level, level_terms in zip(self._levels, self._split_by_level(terms), strict=True):
                if state is not None and level.parents is not None:
                    state = state.index_select(0, level.parents)
                needs_state = level is not self._levels[-1] or final_states is not None
                output, state = _scan_level(state, level_terms, needs_state)
                outputs.append(output)
                if final_states is not None and state is not None and level.endings:
                    sequences, chunks = level.endings
                    final_states[sequences] = state[chunks]

            if self._keep and final_states is not None:
                self._keep(final_states)
            return torch.cat(outputs).movedim(-1, 1).flatten(0, 1).index_select(0, self._output_slots).view(value.shape)

    def _chunk_terms(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> _ChunkTerms:
        """Lay the arguments of `scan` out in chunks, and compute the decays and scores within all chunks at once.

        None of this depends on the state, so only `_scan_level` is left to run level by level.
        """
        groups = key.shape[1]
        query, key = (self._to_chunks(packed).transpose(1, 2).contiguous() for packed in (query, key))
        value = self._to_grouped_chunks(value, groups)
        log_decay = self._to_grouped_chunks(log_decay, groups)
        if self._keep:
            # Padding repeats a sequence's last token. It must neither write to the final state nor decay it.
            is_real = self._chunk_tokens.diff(prepend=self._chunk_tokens[:, :1] - 1)[:, None] > 0
            key = key * is_real[..., None]
            log_decay = log_decay * is_real[:, None, None]

        # decay[s, t] is exp(log_decay[s + 1] + ... + log_decay[t]), or 0 if s > t. The sum starts anew from each s,
        # because the difference of two running totals would lose digits.
        size = key.shape[2]
        decay = _clamped_exp(log_decay.expand(-1, -1, -1, size, -1).triu(1).cumsum(-1)).triu()
        scores = (key @ query.mT)[:, :, None] * decay
        decay_until_end = decay[..., None, :, -1]
        decay_since_start = _clamped_exp(log_decay.cumsum(-1))

        delta_solution = None
        if beta is not None:
            delta_solution = _solve_delta_rule(key, decay, self._to_grouped_chunks(beta, groups))
        return _ChunkTerms(query, key, value, scores, decay_since_start, decay_until_end, delta_solution)

    def _to_chunks(self, packed: Tensor) -> Tensor:
        """Gather (tokens, ...) into (chunks, size, ...), in fp32."""
        return packed.index_select(0, self._chunk_tokens.flatten()).unflatten(0, self._chunk_tokens.shape).float()

    def _to_grouped_chunks(self, packed: Tensor, groups: int) -> Tensor:
        """Gather (tokens, heads, dim) into (chunks, groups, heads of a group, dim, size). A missing `dim` is 1.

        In this layout, the heads of a group can be read as one matrix.
        """
        chunks = self._to_chunks(packed.view(*packed.shape[:2], -1))
        return chunks.movedim(1, -1).contiguous().unflatten(1, (groups, -1))

    def _split_by_level(self, terms: _ChunkTerms) -> list[_ChunkTerms]:
        """Split the terms of all chunks into those of each level."""
        counts = [level.chunk_count for level in self._levels]
        splits = [term.split(counts) for term in terms if term is not None]
        return [_ChunkTerms(*level_terms) for level_terms in zip(*splits, strict=True)]


def _paths(tree: Tree, all_sequences: bool) -> np.ndarray:
    """Return the packed tokens of each sequence to scan, (sequences, width), padded with -1.

    Without `all_sequences`, only those that add a branch to the tree are scanned. An empty tree gives one path of a
    single padding token.
    """
    if not tree.real_tokens:
        return np.zeros((1, 1), dtype=int)
    if all_sequences:
        return tree.index
    return tree.index[np.unique(tree.source[: tree.real_tokens] // tree.index.shape[1])]


def _cut_into_chunks(paths: np.ndarray, packed_length: int, sizes: tuple[int, ...]) -> np.ndarray:
    """Reshape paths to (sequences, levels, size), with the first of `sizes` that pads little, or else the last.

    The padding is little if the distinct chunks have at most `_MAX_SLOTS_PER_TOKEN` slots for each of the packed
    sequence's `packed_length` tokens.

    Each path is padded with its own last token. Two chunks are the same if their last tokens are.
    """
    paths = np.maximum.accumulate(paths, 1)
    for size in sizes:
        chunked = np.pad(paths, ((0, 0), (0, -paths.shape[1] % size)), "edge").reshape(len(paths), -1, size)
        distinct_chunks = len(np.unique(chunked[:, :, -1]))
        if distinct_chunks * size <= _MAX_SLOTS_PER_TOKEN * packed_length:
            break
    return chunked


def _build_levels(
    chunked_paths: np.ndarray, lengths: np.ndarray, device: torch.device, with_endings: bool
) -> tuple[list[_Level], np.ndarray]:
    """Merge the sequences' chunks into a tree.

    Args:
        chunked_paths: Each sequence's packed tokens, (sequences, levels, size).
        lengths: Each sequence's number of tokens.
        device: The device for the levels' indices.
        with_endings: Whether the levels should say which sequences end in them.

    Returns:
        The levels, and the packed tokens of the distinct chunks, level after level, as (chunks, size).
    """
    size = chunked_paths.shape[2]
    levels: list[_Level] = []
    tokens_by_level = []
    chunk_of_sequence = np.zeros(len(lengths), dtype=int)  # its index in the latest level
    for depth in range(math.ceil(lengths.max() / size)):
        active = np.flatnonzero(lengths > depth * size)
        _, first, inverse = np.unique(chunked_paths[active, depth, -1], return_index=True, return_inverse=True)
        representatives = active[first]  # one sequence for each distinct chunk
        tokens_by_level.append(chunked_paths[representatives, depth])

        parent_index = chunk_of_sequence[representatives]
        chunk_of_sequence[active] = inverse
        parents = None
        if levels and not np.array_equal(parent_index, np.arange(levels[-1].chunk_count)):
            parents = _upload_array(parent_index, device)

        ending = active[lengths[active] <= (depth + 1) * size]
        endings = None
        if with_endings and len(ending):
            endings = _upload_array(ending, device), _upload_array(chunk_of_sequence[ending], device)
        levels.append(_Level(len(representatives), parents, endings))
    return levels, np.concatenate(tokens_by_level)


def _clamped_exp(log_decay: Tensor) -> Tensor:
    """Turn the log of a decay into the decay, which is kept above the range of denormal numbers."""
    return log_decay.clamp(min=_MIN_LOG_DECAY).exp()


def _solve_delta_rule(key: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Return the matrix that turns a chunk's values into its updates under the delta rule.

    Each update depends on the earlier ones in its chunk. With the tokens as columns, the updates U solve
    `U @ (I + M) = V @ diag(beta)`, where `M[s, t] = beta_t * (key_s · key_t) * decay[s, t]` for s < t, and V is the
    values less what the keys read from the chunk's initial state. The result is `diag(beta) @ inverse(I + M)`.

    Args:
        key: (chunks, groups, size, key_dim).
        decay: (chunks, groups, heads, size, size), as the result is.
        beta: (chunks, groups, heads, 1, size).
    """
    interactions = (key @ key.mT)[:, :, None] * decay * beta
    diagonal = beta.squeeze(3).diag_embed()
    return torch.linalg.solve_triangular(interactions, diagonal, upper=True, left=False, unitriangular=True)


def grouped_matmul(heads: Tensor, matrix: Tensor) -> Tensor:
    """Multiply all heads of each group by that group's one matrix, in a single matmul.

    (batch, groups, heads, m, k) times (batch, groups, k, n) gives (batch, groups, heads, m, n).
    """
    return (heads.flatten(2, 3) @ matrix).unflatten(2, heads.shape[2:4])


def _scan_level(state: Tensor | None, terms: _ChunkTerms, needs_state: bool) -> tuple[Tensor, Tensor | None]:
    """Compute the outputs of one level's chunks, and if `needs_state` the states at their ends.

    Args:
        state: Each chunk's initial state, (chunks, groups, heads, value_dim, key_dim), or None for zeros.
        terms: The level's chunks.
        needs_state: Whether anything reads the states after this level.

    Returns:
        The outputs, (chunks, groups, heads, value_dim, size), and the new states or None.
    """
    updates = terms.value
    if terms.delta_solution is not None:
        if state is not None:  # subtract what the keys read from the initial state
            updates = updates.addcmul(grouped_matmul(state, terms.key.mT), terms.decay_since_start, value=-1)
        updates = updates @ terms.delta_solution

    # A query reads the updates of its own chunk, and the decayed initial state.
    output = updates @ terms.scores
    if state is not None:
        output = output.addcmul(grouped_matmul(state, terms.query.mT), terms.decay_since_start)
    if not needs_state:
        return output, None

    new_state = grouped_matmul(updates * terms.decay_until_end, terms.key)
    if state is not None:
        new_state = new_state.addcmul(state, terms.decay_since_start[..., -1:])
    return output, new_state
