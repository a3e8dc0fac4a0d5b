"""Says which number formats the hardware computes quickly."""

import torch

_FIRST_WITH_TENSOR_CORES = 7, 0  # a compute capability


def has_native_bf16(device: str) -> bool:
    """Return whether a type of device, `cuda` or `cpu`, has bf16 instructions.

    Where bf16 is emulated, it is several times slower than fp32.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))


def gpu_needs_fp16() -> bool:
    """Return whether this machine has a GPU whose tensor cores take fp16 but not bf16, as a T4 or a V100 does."""
    if not torch.cuda.is_available():
        return False
    return not has_native_bf16("cuda") and torch.cuda.get_device_capability() >= _FIRST_WITH_TENSOR_CORES


def precisions_without_fp16() -> str:
    """Return the values of `trainer.precision` to advise where `16-mixed` can't be used."""
    return "32-true" if gpu_needs_fp16() else "bf16-mixed or 32-true"
