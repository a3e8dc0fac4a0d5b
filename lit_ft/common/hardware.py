"""Says which number formats the hardware computes quickly."""

import torch


def has_native_bf16(device: str) -> bool:
    """Return whether a type of device, `cuda` or `cpu`, has bf16 instructions.

    Where bf16 is emulated, it is several times slower than fp32.
    """
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
