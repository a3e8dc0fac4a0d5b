"""Replace the functions of `torch.cuda` that would call the CUDA runtime."""

import collections
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from tests.stand_in import cards, counts, library

_library = library.load()
_generators: list[torch.Generator] = []


def index_of(device: torch.device | str | int | None = None) -> int:
    """Return a device's index, which is the current device's if it names none."""
    index = torch.device(device).index if isinstance(device, torch.device | str) else device
    return _library.current_device() if index is None or index < 0 else index


@contextmanager
def drawing_on(index: int) -> Iterator[None]:
    """Have CPU kernels draw from a device's generator, and leave the host's as it is."""
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(_generators[index].get_state())
    try:
        yield
    finally:
        _generators[index].set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host_state)


class Event:
    """An event that has always happened."""

    def __init__(self, *args, **kwargs) -> None: ...

    def record(self, stream=None) -> None: ...

    def wait(self, stream=None) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        counts.sync("Event.synchronize")

    def elapsed_time(self, end: "Event") -> float:
        return 1.0


class Stream(torch.Stream):
    """A device's only stream, whose work is always done."""

    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **kwargs):
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def __init__(self, *args, **kwargs) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def wait_event(self, event: Event) -> None: ...

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        counts.sync("Stream.synchronize")


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    if index >= len(_generators):
        raise RuntimeError("CUDA error: invalid device ordinal")
    previous = _library.current_device()
    _library.set_current_device(index)
    return previous


def _allocated_bytes(device=None) -> int:
    return _library.allocated_bytes(index_of(device))


def _peak_bytes(device=None) -> int:
    return _library.peak_bytes(index_of(device))


def _free_and_total_bytes(device=None) -> tuple[int, int]:
    total = cards.current().total_memory
    return total - _allocated_bytes(device), total


def _do_nothing(*args, **kwargs) -> None: ...


def install(devices: int) -> None:
    """Make `torch.cuda` answer for this many devices."""
    _generators.extend(torch.Generator() for _ in range(devices))
    # Each is a function of its own, because the compiler tells torch's functions apart by identity.
    replacements = {
        # Devices
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "_lazy_call": lambda function, **options: function(),
        "device_count": lambda: devices,
        "current_device": lambda: index_of(),
        "set_device": lambda device: _exchange_device(index_of(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": lambda device=None: cards.current(),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or cards.current().major >= 8,
        "default_generators": tuple(_generators),
        # Memory. Nothing is cached, so what is reserved is what is allocated.
        "mem_get_info": _free_and_total_bytes,
        "memory_allocated": _allocated_bytes,
        "memory_reserved": _allocated_bytes,
        "max_memory_allocated": _peak_bytes,
        "max_memory_reserved": _peak_bytes,
        "reset_peak_memory_stats": lambda device=None: _library.reset_peak(index_of(device)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "empty_cache": lambda: None,
        # Streams
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: Stream(device),
        "default_stream": lambda device=None: Stream(device),
        "stream": lambda stream: nullcontext(),
        "set_stream": lambda stream: None,
        "synchronize": lambda device=None: counts.sync("synchronize"),
        "is_current_stream_capturing": lambda: False,
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):  # the last two import names from the first
        vars(module).update(replacements)

    torch.accelerator.empty_cache = _do_nothing
    torch.accelerator.current_stream = lambda device=None: Stream(device)
    torch.cuda.nvtx.range_push = _do_nothing
    torch.cuda.nvtx.range_pop = _do_nothing
    torch._C._cuda_clearCublasWorkspaces = _do_nothing
    torch._C._cuda_set_sync_debug_mode = counts.set_sync_debug_mode
