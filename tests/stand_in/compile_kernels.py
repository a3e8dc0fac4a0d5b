"""Compile lit-ft's Triton kernels for the stand-in's card, at the sizes of real models, and print their shared memory.

    python -m tests.stand_in --card "RTX 4090" tests.stand_in.compile_kernels

It ends with Triton's error at the first kernel that doesn't compile or doesn't fit.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers.masking_utils import causal_mask_function

from lit_ft.common.hardware import has_native_bf16
from lit_ft.compute.attention import Scoring
from lit_ft.compute.cuda import attention
from lit_ft.compute.fused import elementwise
from lit_ft.compute.head import _GPU_CROSS_ENTROPY
from lit_ft.compute.tree import build_tree
from tests.stand_in import triton_compiler

TOKENS = 300
# The head size and the soft cap of Gemma 2 27B, of Gemma 2 9B, and of Gemma 4's global layers.
FLEX_LAYERS = [(128, 50.0), (256, 50.0), (512, None)]


@contextmanager
def reporting(title: str) -> Iterator[None]:
    """Print how many kernels a block launches, and the most shared memory that one of them takes."""
    triton_compiler.launched.clear()
    yield
    sizes = [size for _, size in triton_compiler.launched]
    assert sizes, f"{title} launched no Triton kernel"
    print(f"{title} fits: {max(sizes):,} bytes of shared memory; launches: {len(sizes)}", flush=True)


def compile_elementwise(dtype: torch.dtype) -> None:
    """Compile the elementwise kernels at the sizes of Llama 3 8B."""

    def per_token(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(TOKENS, *shape, dtype=dtype, device="cuda")

    weight = torch.empty(4096, dtype=dtype, device="cuda")
    heads = per_token(48, 128).split([32, 8, 8], 1)
    for function, *arguments in [
        (elementwise.NORM, per_token(4096), weight, 1e-5),
        (elementwise.NORM_BACKWARD, per_token(4096), per_token(4096), per_token(1, dtype=torch.float32), weight),
        (elementwise.GATE, per_token(2 * 14336)),
        (elementwise.GATE_BACKWARD, per_token(14336), per_token(2 * 14336)),
        (elementwise.ROTARY, *heads, per_token(1, 128), *per_token(1, 128).chunk(2, -1), 1.0),
        (_GPU_CROSS_ENTROPY, per_token(128256), per_token(1, dtype=torch.long)),
    ]:
        with reporting(function.on_gpu.__name__):
            function.compiled(*arguments)


def compile_flex_attention(dtype: torch.dtype) -> None:
    """Compile FlexAttention's forward and backward kernels, if lit-ft would use them on this card."""
    tree = build_tree(np.arange(TOKENS).reshape(1, -1, 1), np.array([TOKENS]))
    mask = attention.mask_for(tree, causal_mask_function, torch.device("cuda"))
    if not isinstance(mask, attention.KernelMask):
        return
    for head_dim, softcap in FLEX_LAYERS:
        shapes = [(heads, TOKENS, head_dim) for heads in (16, 8, 8)]
        inputs = [torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
        with reporting(f"FlexAttention with heads of {head_dim}"):
            output = mask.kernel(attention.FLEX)(*inputs, Scoring(head_dim**-0.5, 0.0, softcap, None))
            output.backward(torch.empty_like(output))


def main() -> None:
    triton_compiler.install()
    dtype = torch.bfloat16 if has_native_bf16("cuda") else torch.float16
    compile_flex_attention(dtype)
    compile_elementwise(dtype)


if __name__ == "__main__":
    main()
