"""Patches that keep bitsandbytes from being imported needlessly, and from running a kernel fetched from the Hub."""

import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from lit_ft._compat.patching import patched

_PEFT_MODULES_THAT_CHECK = ("peft.tuners.lora.model", "peft.utils.quantization_utils")


def block_hub_kernel() -> None:
    """Make a later import of bitsandbytes do without the kernel that it would fetch from the Hub and run.

    Call this before anything may import bitsandbytes. It does without the kernel if it can't import `kernels`.
    """
    is_installed = any(isinstance(finder, _WithoutKernelsFinder) for finder in sys.meta_path)
    if "bitsandbytes" not in sys.modules and not is_installed:
        sys.meta_path.insert(0, _WithoutKernelsFinder())


class _WithoutKernelsFinder(MetaPathFinder):
    """Finds bitsandbytes as the other finders do, and has it run its import with the `kernels` package hidden."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "bitsandbytes":
            return None

        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            hide_kernels = _kernels_hidden()  # a context manager is a decorator too
            vars(spec.loader)["exec_module"] = hide_kernels(spec.loader.exec_module)
        return spec


@contextmanager
def _kernels_hidden() -> Iterator[None]:
    """Make `import kernels` fail, and silence the logger with which bitsandbytes complains of that."""
    kernels = sys.modules.get("kernels")
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.disabled = True
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
        logger.disabled = False


@contextmanager
def hide_bitsandbytes_from_peft() -> Iterator[None]:
    """Have peft take bitsandbytes as not installed, unless it has been imported already.

    peft takes seconds to import it, just to look for its layers. Before any import, a model can have none.
    """
    with ExitStack() as patches:
        if "bitsandbytes" not in sys.modules:
            for name in _PEFT_MODULES_THAT_CHECK:
                module = importlib.import_module(name)
                patches.enter_context(
                    patched(module, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)
                )
        yield
