"""The mixers of a hybrid model, run on a packed sequence.

A mixer is a layer other than attention that mixes neighbouring tokens: a short convolution, Mamba or a gated DeltaNet.
A packed sequence is all sequences of a forward pass as one, laid out as a prefix tree with each shared prefix once. So
the token before another in it need not precede that one in any sequence, and a mixer can't run on it unchanged.

transformers' mixers do the mixing in a few functions of their modeling file. Where we have a form of each of those for
a prefix tree, the mixer's own code runs once on the packed sequence, with our functions in their place. Any other mixer
is given each sequence's own path through the tree (see `paths.py`). Either way the change is made by overrides, which
set attributes such as `forward` for the length of a forward pass.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from lit_ft.common.overrides import Override, new_forward
from lit_ft.compute.fused.elementwise import Normalize
from lit_ft.compute.hybrid.paths import path_overrides
from lit_ft.compute.hybrid.scan import Mixing, TreeMixing
from lit_ft.compute.tree import Tree
from lit_ft.models.structure import blocks_of, decoder_of

_KERNEL_PACKAGES = {"torch_chunk_gated_delta_rule": "fla", "mamba2_scan_forward": "mamba_ssm"}
"""For a function of transformers, the package that computes it faster on a GPU than our scan does."""
_HARMLESS_FUNCTIONS = {"apply_mask_to_padding_states", "torch_recurrent_gated_delta_rule"}
"""Functions that need no replacement, because they do nothing without an attention mask and a cache."""
_L2_NORM_EPSILON = 1e-6  # that of transformers' `l2norm`


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Return the mixers of all blocks of the model's decoder."""
    return [mixer for block in blocks_of(decoder_of(model)) for mixer in mixers_in(block)]


def mixers_in(block: nn.Module) -> list[nn.Module]:
    """Return a block's mixers: its layers that have a `Conv1d` as a child, as the recurrent ones do too."""
    layers = (layer for layer in block.modules() if layer is not block)
    return [layer for layer in layers if any(isinstance(child, nn.Conv1d) for child in layer.children())]


def tree_overrides(mixers: Sequence[nn.Module], tree: Tree, device: torch.device) -> Iterator[Override]:
    """Yield the overrides under which the mixers respect a prefix tree, so that a token follows only its ancestors."""
    packed_mixers = [
        mixer for mixer in mixers if can_run_packed(mixer) and not _has_faster_kernel(type(mixer).forward, device.type)
    ]
    other_mixers = [mixer for mixer in mixers if mixer not in packed_mixers]
    yield from packed_overrides(packed_mixers, TreeMixing(tree, device))
    yield from path_overrides(other_mixers, tree, device)


def packed_overrides(mixers: Sequence[nn.Module], mixing: Mixing) -> Iterator[Override]:
    """Yield the overrides under which the mixers run on a packed sequence, with `mixing`'s convolution and scan.

    Each mixer must pass `can_run_packed`. Generation calls this too, with a `mixing` that keeps the mixers' states.
    """
    for mixer in mixers:
        yield new_forward(mixer, partial(_forward_with_replacements, _Replacements(mixing)))


def can_run_packed(mixer: nn.Module) -> bool:
    """Return whether the mixer can run on a packed sequence, because we can replace every function that it calls."""
    called = _called_functions(type(mixer).forward)
    is_known = "causal_conv1d_forward" in called and all(hasattr(_Replacements, name) for name in called)
    return is_known and "forward" not in vars(mixer)


@cache
def _called_functions(forward: Callable[..., object]) -> set[str]:
    """Return the names of the callables of its own file that a `forward` uses, except `_HARMLESS_FUNCTIONS`."""
    function = inspect.unwrap(forward)
    names = {name for name in function.__code__.co_names if callable(function.__globals__.get(name))}
    return names - _HARMLESS_FUNCTIONS


@cache
def _has_faster_kernel(forward: Callable[..., object], device_type: str) -> bool:
    """Return whether a package is installed that runs this mixer's recurrence faster on this device than our scan."""
    if device_type == "cpu":
        return False
    return any(find_spec(_KERNEL_PACKAGES[name]) for name in _called_functions(forward) & _KERNEL_PACKAGES.keys())


def _forward_with_replacements(
    replacements: "_Replacements", mixer: nn.Module, *args: object, **kwargs: object
) -> Tensor:
    """Run a copy of the mixer's own `forward`, in whose globals our functions replace those of transformers."""
    original = inspect.unwrap(type(mixer).forward)
    functions = {name: getattr(replacements, name) for name in vars(_Replacements) if not name.startswith("_")}
    forward = FunctionType(
        original.__code__,
        original.__globals__ | functions,
        original.__name__,
        original.__defaults__,
        original.__closure__,
    )
    forward.__kwdefaults__ = original.__kwdefaults__

    if "attention_mask" in kwargs:  # a packed sequence has no padding to hide
        kwargs["attention_mask"] = None
    return forward(mixer, *args, **kwargs)


class _Replacements:
    """Our forms of transformers' mixing functions, for a batch that is one packed sequence.

    Each public method replaces the function of its name, and has that function's arguments. No cache is used,
    so `cache` and `layer_idx` are ignored.
    """

    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing

    def causal_conv1d_forward(
        self,
        conv1d: nn.Conv1d,
        hidden: Tensor,
        cache: None,
        layer_idx: int,
        activation: str | None = None,
        **_: object,
    ) -> Tensor:
        """Apply a causal depthwise convolution and its activation, from and to (1, channels, tokens)."""
        output = self._mixing.convolve(conv1d, hidden.squeeze(0).T)
        return (ACT2FN[activation](output) if activation else output).to(hidden.dtype).T[None]

    def torch_chunk_gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool,
        **_: object,
    ) -> tuple[Tensor, None]:
        """Compute a gated DeltaNet's recurrence, and return its output with None in place of the final state.

        `query`, `key`, `value` and the output are (1, tokens, heads, head_dim). The log of the decay, `g`, and the
        strength of each write, `beta`, are (1, tokens, heads).
        """
        key_dim = key.shape[-1]
        query, key, value, log_decay, beta = (tensor.squeeze(0) for tensor in (query, key, value, g, beta))
        if use_qk_l2norm_in_kernel:
            # A mean square of one is a length of √key_dim instead of 1, which dividing `beta` makes up for.
            query, key = (Normalize.apply(tensor.float(), _L2_NORM_EPSILON / key_dim) for tensor in (query, key))
            beta = beta.float() / key_dim
        return (self._mixing.scan(query, key, value, log_decay, beta) * key_dim**-0.5).to(value.dtype)[None], None

    def mamba2_split_conv1d_scan_combined(self, *_: object, **__: object) -> None:
        """Decline Mamba 2's all-in-one kernel. Without a result, the mixer goes on to the convolution and the scan."""

    def mamba2_scan_forward(
        self, mixer: Any, hidden: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, cache: None, **_: object
    ) -> Tensor:
        """Compute Mamba 2's selective scan, from and to (1, tokens, heads * head_dim).

        `keys` and `queries` are Mamba's B and C, and `dt` is the time step before its bias and softplus:

            state  = exp(A * step) * state + (step * value) ⊗ key
            output = state @ query + D * value
        """
        query, key = (tensor.view(-1, mixer.n_groups, mixer.ssm_state_size) for tensor in (queries, keys))
        value = hidden.view(-1, mixer.num_heads, mixer.head_dim).float()
        step = F.softplus(dt.squeeze(0) + mixer.dt_bias.to(dt.dtype)).clamp(*mixer.time_step_limit).float()
        output = self._mixing.scan(query, key, value * step[..., None], -mixer.A_log.float().exp() * step, None)
        return output.addcmul(value, mixer.D[:, None]).flatten(1)[None]
