"""Any convolution or recurrent layer (a mixer) on a prefix tree, by giving it each sequence's own path.

The tree is the layout of a packed sequence: all sequences of a forward pass as one, with each shared prefix once. A
"packed token" is an index into it.

A path is one sequence's tokens from the root of the tree. Paths are gathered from the packed sequence into padded
batches, on which the mixer's own code runs. The mixer's input and output projections, like the rest of the model, run
once on the packed sequence. The shared prefix that saves the most runs once too, and paths continue from its state.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_ft.common.batch import upload
from lit_ft.common.overrides import Override, new_forward, overriding
from lit_ft.compute.activation_checkpointing import checkpoint_with_overrides
from lit_ft.compute.tree import Tree

# A slot is one place in a padded batch of paths. With more slots than this for each packed token, the backward pass
# recomputes the paths, a few at a time.
_MAX_SLOTS_PER_TOKEN = 1.5
# A path starts another batch if its length plus `_PADDING_SLACK` is less than this fraction of the batch's width.
_MIN_FILLED_SHARE = 0.6
_PADDING_SLACK = 16
# A prefix is worth a call of its own only if it saves more than this fraction of the paths' tokens.
_MIN_PREFIX_SAVING = 1 / 8


def path_overrides(mixers: Sequence[nn.Module], tree: Tree, device: torch.device) -> Iterator[Override]:
    """Yield the overrides under which the mixers take a packed sequence, and run on each of its paths.

    An override sets an attribute, here each mixer's `forward`, for the length of a forward pass.
    """
    if not mixers:
        return
    paths = _Paths(tree, device, all(map(_can_continue_from_state, mixers)))
    for mixer in mixers:
        yield new_forward(mixer, partial(_forward_on_paths, paths, mixer.forward))


def _can_continue_from_state(mixer: nn.Module) -> bool:
    """Return whether the mixer can start from a prefix's state, and pass a gradient back through that state.

    The kernel of the first Mamba, which has a `dt_proj`, passes no gradient through its last state.
    """
    return "cache" in inspect.signature(type(mixer).forward).parameters and not hasattr(mixer, "dt_proj")


def _best_prefix(tree: Tree, paths: np.ndarray) -> np.ndarray:
    """Return the packed tokens of the shared prefix that saves the most by running once, or none if it saves little.

    `paths` has each path's packed tokens, (paths, width), padded with -1.
    """
    tokens = paths[paths >= 0]
    paths_through_token = np.bincount(tokens, minlength=len(tree))
    savings = (paths_through_token - 1) * (tree.depth + 1)  # of the prefix that ends at each token
    last_token = savings.argmax()
    if savings[last_token] <= _MIN_PREFIX_SAVING * len(tokens):
        return tokens[:0]
    return tree.keys_seen_by(last_token, last_token + 1)


def _batch_by_length(
    sequences: np.ndarray, lengths: np.ndarray, offsets: np.ndarray, max_slots: float
) -> list[list[int]]:
    """Sort sequences into batches of similar length, each with its longest first. Empty ones are left out.

    Args:
        sequences: The indices of the sequences to batch.
        lengths: For every sequence, how many tokens it has from its offset on.
        offsets: For every sequence, the position at which it starts. Those in one batch have the same.
        max_slots: The most tokens, padding included, that a batch of several sequences may have.
    """

    def fits(sequence: int, batch: list[int]) -> bool:
        width = lengths[batch[0]]
        return (
            offsets[sequence] == offsets[batch[0]]
            and lengths[sequence] + _PADDING_SLACK >= _MIN_FILLED_SHARE * width
            and (len(batch) + 1) * width <= max_slots
        )

    batches: list[list[int]] = []
    non_empty = sequences[lengths[sequences] > 0]
    for sequence in sorted(non_empty, key=lambda sequence: (offsets[sequence], -lengths[sequence])):
        if batches and fits(sequence, batches[-1]):
            batches[-1].append(sequence)
        else:
            batches.append([sequence])
    return batches


class _PathBatch(NamedTuple):
    """Paths that a mixer runs on in one call."""

    tokens: Tensor
    """The packed token in each slot, (paths, width)."""
    follows_prefix: bool
    """Whether the paths leave out the shared prefix, and continue from its state."""


class _Paths:
    """A tree's paths as a shared prefix and padded batches, and the way back from those to the packed sequence.

    `share_prefix` says whether the mixers can continue from a state. Without it, every path runs from its start.
    """

    def __init__(self, tree: Tree, device: torch.device, share_prefix: bool) -> None:
        sequence_of_token = tree.source // tree.index.shape[1]
        sequences = np.unique(sequence_of_token[: max(1, tree.real_tokens)])  # those that add a branch to the tree
        prefix = _best_prefix(tree, tree.index[sequences]) if share_prefix else np.zeros(0, dtype=int)
        self.prefix = upload(torch.from_numpy(prefix)[None], device)
        """The packed tokens of the prefix that runs once, (1, length). The length may be 0."""

        has_prefix = (tree.index[:, : len(prefix)] == prefix).all(1)
        offsets = np.where(has_prefix, len(prefix), 0)
        lengths = (tree.index >= 0).sum(1).clip(min=1) - offsets
        max_slots = _MAX_SLOTS_PER_TOKEN * len(tree)

        # Slots are numbered through the prefix and then the flattened batches.
        self.batches: list[_PathBatch] = []
        slot_count = len(prefix)
        base_slots = np.zeros(len(lengths), dtype=int)  # a sequence's token is in its base slot plus its depth
        for batch in _batch_by_length(sequences, lengths, offsets, max_slots):
            offset, width = offsets[batch[0]], lengths[batch[0]]
            tokens = tree.index[batch, offset : offset + width].clip(min=0)  # no token sees the padding after it
            if offset and width == 1:  # a single token would get a decoding kernel, which has no gradient
                tokens = tokens.repeat(2, 1)
            base_slots[batch] = slot_count + tokens.shape[1] * np.arange(len(batch)) - offset
            slot_count += tokens.size
            self.batches.append(_PathBatch(upload(torch.from_numpy(tokens), device), bool(offset)))

        slots = (base_slots[sequence_of_token] + tree.depth).clip(min=0)
        slots[prefix] = np.arange(len(prefix))
        self.slots = upload(torch.from_numpy(slots), device)
        """For each packed token, the slot that holds its output."""
        self.is_recomputed = slot_count > max_slots
        """Whether the batches are too large to keep their activations for the backward pass."""


class _StateCache:
    """An object in place of a mixer's cache, whose states keep their gradient. transformers' cache writes in place.

    The public methods are those that mixers call on a cache. An instance serves one call of one layer, so `layer_idx`
    is ignored. `state_idx` tells a layer's states apart if it has several of one kind.

    Args:
        previous: The cache of the prefix from whose final states this call starts, if there is one.
        batch_size: How many paths start from those states.
    """

    def __init__(self, previous: "_StateCache | None" = None, batch_size: int = 1) -> None:
        self._final_states: dict[tuple[str, int], Tensor] = {}
        self._initial_states = previous._final_states if previous else {}
        self._batch_size = batch_size

    def _initial_state(self, kind: str, state_idx: int) -> Tensor | None:
        """Return the prefix's state of this kind, copied for each path, or None if there is no prefix."""
        state = self._initial_states.get((kind, state_idx))
        return None if state is None else state.expand(self._batch_size, *state.shape[1:]).contiguous()

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the convolution's last inputs before the paths begin, (paths, channels, tokens)."""
        return self._initial_state("conv", state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the recurrence's state before the paths begin."""
        return self._initial_state("recurrent", state_idx)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Keep the end of a convolution's inputs, (paths, channels, tokens), and return all, after the prefix's end."""
        self._final_states["conv", state_idx] = inputs[..., -conv_kernel_size:]
        earlier = self.get_conv_state(layer_idx, state_idx)
        return inputs if earlier is None else torch.cat([earlier, inputs], -1)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> None:
        """Keep the recurrence's final state."""
        self._final_states["recurrent", state_idx] = state

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """Ask for none of the recurrence's intermediate states."""
        return 0


class _LayerProxy:
    """An object that has a layer's attributes, but runs another function when it is called."""

    def __init__(self, layer: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        self._layer = layer
        self._function = function

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._function(inputs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._layer, name)


class _MixerCall:
    """One call of a mixer, which is run batch by batch with its input and output projections taken out.

    The projections treat each token by itself, so `_forward_on_paths` runs them once on the packed sequence.

    Args:
        mixer: The mixer.
        forward: The mixer's own `forward`.
        args: The call's positional arguments after the hidden states.
        kwargs: The call's keyword arguments.
    """

    def __init__(
        self, mixer: nn.Module, forward: Callable[..., Tensor], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self._mixer = mixer
        self._forward = forward
        self._args = args
        self._kwargs = kwargs

        children = mixer.named_children()
        self.in_projs = {name: layer for name, layer in children if name.startswith(("in_proj", "out_proj"))}
        self.out_proj = self.in_projs.pop("out_proj", None)
        self.skipped_out_proj = False
        """Whether `out_proj` is still to be applied. It isn't if a fused kernel has applied its weight directly."""

    def run(
        self, tokens: Tensor, make_cache: Callable[[], _StateCache] | None, hidden: Tensor, *projected: Tensor
    ) -> Tensor:
        """Run the mixer on one batch of paths, and return its output for each slot, (paths * width, features).

        Args:
            tokens: The packed token in each slot, (paths, width).
            make_cache: Returns the cache to give the mixer, if it needs one. A recomputation calls it again.
            hidden: The mixer's input for the packed sequence, (1, tokens, hidden).
            *projected: The output of each of `in_projs` for the packed sequence.
        """

        def gather(packed: Tensor) -> Tensor:
            return packed[0].index_select(0, tokens.flatten()).unflatten(0, tokens.shape)

        padded = gather(hidden)

        def reuse_projection(layer: nn.Module, packed_output: Tensor, inputs: Tensor) -> Tensor:
            """Gather the layer's known output if it is called on the mixer's input, and otherwise compute it."""
            return gather(packed_output) if inputs is padded else layer(inputs)

        proxies = {
            name: _LayerProxy(layer, partial(reuse_projection, layer, packed_output))
            for (name, layer), packed_output in zip(self.in_projs.items(), projected, strict=True)
        }
        if self.out_proj is not None:
            proxies["out_proj"] = _LayerProxy(self.out_proj, self._skip_out_proj)

        kwargs = self._kwargs | {"cache": make_cache()} if make_cache else self._kwargs
        with overriding((self._mixer, name, proxy) for name, proxy in proxies.items()):
            return self._forward(padded, *self._args, **kwargs).flatten(0, 1)

    def _skip_out_proj(self, inputs: Tensor) -> Tensor:
        """Return the output projection's input unchanged, and note that the projection is still to be applied."""
        self.skipped_out_proj = True
        return inputs


def _forward_on_paths(
    paths: _Paths,
    forward: Callable[..., Tensor],
    mixer: nn.Module,
    hidden_states: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """Compute a mixer's output for a packed sequence, (1, tokens, hidden), by running its `forward` on the paths."""
    if "attention_mask" in kwargs:  # the padding comes after a path's tokens, so it needs no mask
        kwargs["attention_mask"] = None
    call = _MixerCall(mixer, forward, args, kwargs)
    projected = [layer(hidden_states) for layer in call.in_projs.values()]

    outputs = []
    prefix_cache = _StateCache()
    if paths.prefix.numel():
        outputs.append(call.run(paths.prefix, lambda: prefix_cache, hidden_states, *projected))

    run_batch: Callable[..., Tensor] = call.run
    if paths.is_recomputed and torch.is_grad_enabled():
        run_batch = partial(checkpoint_with_overrides, mixer, call.run)
    for tokens, follows_prefix in paths.batches:
        make_cache = partial(_StateCache, prefix_cache, len(tokens)) if follows_prefix else None
        outputs.append(run_batch(tokens, make_cache, hidden_states, *projected))

    packed_output = torch.cat(outputs).index_select(0, paths.slots)[None]
    if call.out_proj is not None and call.skipped_out_proj:
        return call.out_proj(packed_output)
    return packed_output
