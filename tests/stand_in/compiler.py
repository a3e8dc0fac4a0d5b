"""Make `torch.compile` trace as it does for a GPU, and run each graph as it is, since no Triton kernel can run.

A graph is taken to be perfectly fused: it counts as one launch, and only its outputs count as memory.
"""

import functools
from collections.abc import Callable

import torch

from tests.stand_in import counts, library

_compile = torch.compile


def _as_one_kernel(name: str, graph: torch.fx.GraphModule, example_inputs: list) -> Callable:
    from functorch.compile import make_boxed_func

    def run(*inputs):
        library.load().set_in_fused_kernel(True)
        try:
            with counts.launch(f"compiled {name}"):
                outputs = graph.forward(*inputs)
        finally:
            library.load().set_in_fused_kernel(False)
        torch.empty(0, device="cuda")  # an allocation, at which the outputs meet the limit and the peak
        return outputs

    return make_boxed_func(run)


@functools.cache  # a function would be compiled again for each new backend
def _backend(name: str) -> Callable:
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=functools.partial(_as_one_kernel, name), keep_inference_input_mutations=True)


def _compile_without_inductor(function: Callable | None = None, **options) -> Callable:
    if function is None:
        return functools.partial(_compile_without_inductor, **options)
    if options.get("backend", "inductor") == "inductor":
        options = {name: value for name, value in options.items() if name not in ("mode", "options")}
        options["backend"] = _backend(getattr(function, "__name__", type(function).__name__))
    return _compile(function, **options)


def install() -> None:
    """Replace `torch.compile`."""
    torch.compile = _compile_without_inductor
