"""bitsandbytes, imported without the kernel that it would fetch from the Hub and run."""

import importlib.util
import logging
import sys


def import_without_hub_kernel() -> None:
    """Call it before peft or transformers import it. It does without the kernel if it can't import `kernels`."""
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    kernels, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        logger.disabled = False
