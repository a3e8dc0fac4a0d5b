"""Have Inductor and Triton really compile for the stand-in's card, down to machine code, and launch nothing.

Triton refuses a kernel that needs more shared memory than the card has, as it does on that card. The results of
compiled functions are uninitialized. This needs the `triton` package, but not a CUDA build of torch.
"""

import torch
import torch._inductor.config
import triton
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from tests.stand_in import cards, compiler

launched: list[tuple[str, int]] = []
"""The name of each kernel that would have been launched, and its bytes of shared memory."""


class _Launcher:
    def __init__(self, source, metadata) -> None:
        self._kernel = metadata.name, metadata.shared

    def __call__(self, *args, **kwargs) -> None:
        launched.append(self._kernel)


class _DriverUtils:
    def get_device_properties(self, device: int) -> dict[str, int]:
        card = cards.current()
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            "sm_clock_rate": 1,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
        }

    def load_binary(self, *arguments) -> tuple[int, ...]:
        """Return made-up handles of a module and a function, their registers and spills, and the most threads."""
        return 1, 1, 32, 0, 1024

    def unload_module(self, module: int) -> None: ...


class _Driver:
    """What Triton asks of the CUDA driver."""

    utils = _DriverUtils()
    launcher_cls = _Launcher

    def get_current_target(self) -> GPUTarget:
        card = cards.current()
        return GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)


def _empty_strided(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def install() -> None:
    """Bring back the real `torch.compile`, for the rest of a process that has the stand-in and keeps to one card."""
    torch.compile = compiler._compile
    triton.runtime.driver.set_active(_Driver())
    triton_helpers.set_driver_to_gpu = lambda: None

    # Inductor's generated code calls these, which the CPU build lacks.
    torch.cuda._is_compiled = lambda: True
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided

    config = torch._inductor.config
    config.compile_threads = 1  # a worker process would have no stand-in
    config.use_static_cuda_launcher = False
    config.fx_graph_cache = False
    # Nothing can be timed. The graph passes are slow to set up, and change none of these kernels' tiles.
    CachingAutotuner.bench = lambda *args, **kwargs: 1.0
    config.triton.autotune_pointwise = False
    config.pattern_matcher = False
    config.use_joint_graph_passes = False
