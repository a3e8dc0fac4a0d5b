"""The layers of a hybrid that mix neighbouring tokens outside attention.

transformers' mixers do that in a few functions of their module. Where we have each of those for a tree, the mixer's own
code runs once on the packed row, with ours in their place. Any other is given each example's own path.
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
from lit_ft.compute.hybrid.paths import on_paths
from lit_ft.compute.hybrid.scan import Mixing, TreeMixing
from lit_ft.compute.tree import Tree
from lit_ft.models.structure import blocks_of, decoder_of

_KERNELS = {"torch_chunk_gated_delta_rule": "fla", "mamba2_scan_forward": "mamba_ssm"}
"""On a GPU, these packages are faster than our scan."""
_UNUSED = {"apply_mask_to_padding_states", "torch_recurrent_gated_delta_rule"}
"""They do nothing without a mask and a cache."""


def mixers_of(model: nn.Module) -> list[nn.Module]:
    return [mixer for block in blocks_of(decoder_of(model)) for mixer in mixers_in(block)]


def mixers_in(block: nn.Module) -> list[nn.Module]:
    """Its layers that have a convolution, which recurrent layers start with too."""
    layers = (layer for layer in block.modules() if layer is not block)
    return [layer for layer in layers if any(isinstance(child, nn.Conv1d) for child in layer.children())]


def on_tree(mixers: Sequence[nn.Module], tree: Tree, device: torch.device) -> Iterator[Override]:
    ours = [mixer for mixer in mixers if runs_on_row(mixer) and not _has_kernel(type(mixer).forward, device.type)]
    yield from on_row(ours, TreeMixing(tree, device))
    yield from on_paths([mixer for mixer in mixers if mixer not in ours], tree, device)


def on_row(mixers: Sequence[nn.Module], mixing: Mixing) -> Iterator[Override]:
    return (new_forward(mixer, partial(_forward, _Functions(mixing))) for mixer in mixers)


def runs_on_row(mixer: nn.Module) -> bool:
    called = _called_by(type(mixer).forward)
    is_known = "causal_conv1d_forward" in called and all(hasattr(_Functions, name) for name in called)
    return is_known and "forward" not in vars(mixer)


@cache
def _called_by(forward: Callable[..., Any]) -> set[str]:
    own = inspect.unwrap(forward)
    return {name for name in own.__code__.co_names if callable(own.__globals__.get(name))} - _UNUSED


@cache
def _has_kernel(forward: Callable[..., Any], device: str) -> bool:
    return device != "cpu" and any(find_spec(_KERNELS[name]) for name in _called_by(forward) & _KERNELS.keys())


def _forward(functions: "_Functions", mixer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    own = inspect.unwrap(type(mixer).forward)
    names = own.__globals__ | {name: getattr(functions, name) for name in vars(_Functions) if name[0] != "_"}
    forward = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return forward(mixer, *args, **kwargs | ({"attention_mask": None} if "attention_mask" in kwargs else {}))


class _Functions:
    """transformers' functions of these names, for a batch that is one row."""

    def __init__(self, mixing: Mixing) -> None:
        self._convolve, self._scan = mixing.convolve, mixing.scan

    def causal_conv1d_forward(
        self, conv1d: nn.Conv1d, hidden: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
    ) -> Tensor:
        output = self._convolve(conv1d, hidden.squeeze(0).T)
        return (ACT2FN[activation](output) if activation else output).to(hidden.dtype).T[None]

    def torch_chunk_gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool,
        **_: Any,
    ) -> tuple[Tensor, None]:
        size, (query, key, value, g, beta) = key.shape[-1], (row.squeeze(0) for row in (query, key, value, g, beta))
        if use_qk_l2norm_in_kernel:  # a mean square of one is a length of √size, which beta makes up for
            query, key = (Normalize.apply(row.float(), 1e-6 / size) for row in (query, key))
            beta = beta.float() / size
        return (self._scan(query, key, value, g, beta) * size**-0.5).to(value.dtype)[None], None

    def mamba2_split_conv1d_scan_combined(self, *_: Any, **__: Any) -> None:
        """Without a result, the mixer goes on to the convolution and the scan."""

    def mamba2_scan_forward(
        self, mixer: Any, hidden: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, cache: None, **_: Any
    ) -> Tensor:
        query, key = (row.view(-1, mixer.n_groups, mixer.ssm_state_size) for row in (queries, keys))
        value = hidden.view(-1, mixer.num_heads, mixer.head_dim).float()
        step = F.softplus(dt.squeeze(0) + mixer.dt_bias.to(dt.dtype)).clamp(*mixer.time_step_limit).float()
        output = self._scan(query, key, value * step[..., None], -mixer.A_log.float().exp() * step, None)
        return output.addcmul(value, mixer.D[:, None]).flatten(1)[None]
