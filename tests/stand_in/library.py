"""Build `device.cpp` against the installed torch, and load it. Nothing here imports torch."""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_CACHE = Path(__file__).resolve().parents[2] / "build" / "stand_in"
_COMPILER = "g++"
_OPTIONS = ["-std=c++20", "-O0", "-fPIC", "-shared", "-w"]  # optimizing takes longer than it saves


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def why_unavailable() -> str | None:
    """Return why this machine can't have the stand-in, or None if it can."""
    if sys.platform != "linux":
        return "the stand-in device needs Linux"
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "the stand-in device needs torch's CPU build, and this one is for GPUs"
    if not shutil.which(_COMPILER):
        return f"the stand-in device needs {_COMPILER}"
    return None


def build() -> Path:
    """Return the library's path, after compiling it if this source has not been compiled for this torch."""
    torch_folder = _torch_folder()
    key = hashlib.sha256(f"{torch_folder} {_OPTIONS} {_SOURCE.read_text(encoding='utf-8')}".encode()).hexdigest()
    path = _CACHE / f"torch-{importlib.metadata.version('torch')}-{key[:16]}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "lock"):  # ranks and test workers start side by side
        if not path.exists():
            unfinished = path.with_suffix(".unfinished")
            linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-ltorch_cpu", "-lc10"]
            command = [_COMPILER, *_OPTIONS, f"-I{torch_folder}/include", _SOURCE, *linking, "-o", unfinished]
            subprocess.run(command, check=True)
            unfinished.rename(path)
    return path


@functools.cache
def load() -> ctypes.CDLL:
    """Return the loaded library, whose functions are the `extern "C"` block of `device.cpp`."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    if "torch" in sys.modules:
        raise RuntimeError("The stand-in device must be loaded before torch. Start with `python -m tests.stand_in`.")
    library = ctypes.CDLL(str(build()))
    library.set_capacity.argtypes = [ctypes.c_int64]
    library.allocated_bytes.restype = ctypes.c_int64
    library.peak_bytes.restype = ctypes.c_int64
    return library
