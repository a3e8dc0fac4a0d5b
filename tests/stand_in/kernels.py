"""The kernels that a GPU has and a CPU lacks, or that behave differently there."""

import sys
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor

from tests.stand_in import cards, counts, flash
from tests.stand_in.operators import CpuBacked, names_in, register

aten = torch.ops.aten


def _matmul(op: Callable, *operands: Tensor, out: Tensor | None = None, **factors: float) -> Tensor:
    """Multiply as cuBLAS does: only floats of one dtype, summed in fp32. Many CPUs are very slow in 16 bits."""
    dtypes = {tensor.dtype for tensor in (*operands, out) if tensor is not None}
    if len(dtypes) > 1:
        raise RuntimeError(f"{op} expected all operands to have the same dtype, but got {dtypes}")
    [dtype] = dtypes
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{op} is not implemented on CUDA for {dtype}")
    wide_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    product = op(*(tensor.to(wide_dtype) for tensor in operands), **factors).to(dtype)
    return product if out is None else out.resize_(product.shape).copy_(product)


def _addmm_in_place(target: Tensor, *operands: Tensor, **factors: float) -> Tensor:
    return _matmul(aten.addmm.default, target, *operands, out=target, **factors)


def _softmax(op: Callable, inputs: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return op(inputs.float() if half_to_float else inputs, dim, False)


def _softmax_backward(op: Callable, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _rms_norm(inputs: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> tuple[Tensor, Tensor]:
    """Return the norm's output, rounded once, and the inverse RMS in fp32."""
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    inverse_rms = (inputs.float().square().mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).rsqrt()
    normalized = inputs * inverse_rms
    return (normalized if weight is None else normalized * weight).to(inputs.dtype), inverse_rms


def _rms_norm_backward(grad, inputs, shape, inverse_rms, weight, _) -> tuple[Tensor, Tensor | None]:
    normalized = inputs * inverse_rms
    grad_normalized = grad.float() if weight is None else grad.float() * weight
    dot = (grad_normalized * normalized).mean(list(range(-len(shape), 0)), keepdim=True)
    grad_input = ((grad_normalized - normalized * dot) * inverse_rms).to(inputs.dtype)
    return grad_input, None if weight is None else (grad * normalized).sum_to_size(shape).to(weight.dtype)


def _histogram(values: Tensor, *arguments: float) -> Tensor:
    """Count integers too, which the CPU's kernel doesn't."""
    return aten.histc.default(values.double(), *arguments).to(values.dtype)


_grouped_mm_kernel = CpuBacked("aten::_grouped_mm")


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor | None = None, *arguments) -> Tensor:
    """Count what cards without a grouped kernel do: they read the offsets on the host, and launch for each group."""
    has_grouped_kernel = cards.current().major in (9, 10) and left.dtype == torch.bfloat16
    if offsets is not None and not has_grouped_kernel:
        counts.sync("_grouped_mm")
        for _ in range(len(offsets) - 1):
            with counts.launch("_grouped_mm"):
                pass
    return _grouped_mm_kernel(left, right, offsets, *arguments)


_COMPUTATIONS = {
    **{
        f"aten::{name}{overload}": partial(_matmul, getattr(aten, name).default)
        for name in ("mm", "addmm", "bmm", "baddbmm")
        for overload in ("", ".out")
    },
    "aten::addmm_": _addmm_in_place,
    "aten::_softmax": partial(_softmax, aten._softmax.default),
    "aten::_log_softmax": partial(_softmax, aten._log_softmax.default),
    "aten::_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data.default),
    "aten::_log_softmax_backward_data": partial(_softmax_backward, aten._log_softmax_backward_data.default),
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::histc": _histogram,
    "aten::_flash_attention_forward": flash.forward,
    "aten::_flash_attention_backward": flash.backward,
    # These would look for cuDNN.
    "aten::convolution": aten.convolution.default,
    "aten::convolution_backward": aten.convolution_backward.default,
}
DIFFERENT_ON_CUDA = {
    **{name: CpuBacked(name, compute) for name, compute in _COMPUTATIONS.items()},
    "aten::_grouped_mm": _grouped_mm,
}


def _sdpa(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, enable_gqa=False) -> Tensor:
    """Compute attention in one launch each way, with the CPU's fused kernel, unless that can't take the inputs."""
    has_kernel = (
        query.ndim == 4
        and query.shape[0] == key.shape[0]
        and query.shape[-1] == value.shape[-1]
        and (enable_gqa or query.shape[1] == key.shape[1])
        and all(states.numel() and states.stride(-1) == 1 for states in (query, key, value))
        and not dropout
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
    )
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    if has_kernel:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def install_sdpa() -> None:
    """Register `scaled_dot_product_attention`, which the CPU build would never give a fused kernel on CUDA."""
    for key in ("AutogradCUDA", "CUDA"):  # it calls operators that have derivatives, so it needs none itself
        register("aten::scaled_dot_product_attention", _sdpa, key)


def install_bitsandbytes() -> None:
    """Import bitsandbytes without its CUDA library, and have its CPU kernels serve CUDA tensors."""
    sys.modules["kernels"] = None  # it would download a kernel with that package
    try:
        with patch.object(torch.cuda, "is_available", lambda: False):
            import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
    for name in names_in("bitsandbytes"):
        register(name, CpuBacked(name))
