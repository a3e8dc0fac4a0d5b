"""bitsandbytes, imported only where it is used, and without the kernel that it would fetch from the Hub and run."""

import itertools
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import patch

_ASK_FOR_IT = "peft.tuners.lora.model", "peft.utils.quantization_utils"
_QUESTIONS = "is_bnb_available", "is_bnb_4bit_available"


def keep_from_hub_kernel() -> None:
    """Call it before anything may import bitsandbytes, which does without the kernel if it can't import `kernels`."""
    if "bitsandbytes" not in sys.modules and not any(isinstance(one, _Finder) for one in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, *where: Any, **options: Any) -> ModuleSpec | None:
        if name != "bitsandbytes":
            return None
        found = (other.find_spec(name, *where, **options) for other in sys.meta_path if other is not self)
        spec: Any = next(filter(None, found), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = _without_kernels()(spec.loader.exec_module)
        return spec


@contextmanager
def _without_kernels() -> Iterator[None]:
    kernels, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        logger.disabled = False


@contextmanager
def unseen_by_peft() -> Iterator[None]:
    """peft takes seconds to import it, just to look for its layers. Before any import, a model can have none."""
    with ExitStack() as stack:
        for module, name in () if "bitsandbytes" in sys.modules else itertools.product(_ASK_FOR_IT, _QUESTIONS):
            stack.enter_context(patch(f"{module}.{name}", lambda: False))
        yield
