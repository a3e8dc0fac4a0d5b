"""The cards that the stand-in can be, and the one that it is now."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tests.stand_in import library

_MIB = 2**20


@dataclass(frozen=True)
class Card:
    """What `torch.cuda.get_device_properties` returns, under its names."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    memory_clock_rate: int
    """In kHz. transformers chooses how to run experts by the bandwidth."""
    memory_bus_width: int
    shared_memory_per_block: int = 49152
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32

    @property
    def gcnArchName(self) -> str:
        """On NVIDIA's cards this repeats the name. Inductor puts it into the keys of its caches."""
        return self.name


CARDS = {
    "T4": Card("Tesla T4", 7, 5, 15360 * _MIB, 40, 1024, 65536, 5_001_000, 256),
    "A100": Card("NVIDIA A100-SXM4-80GB", 8, 0, 81920 * _MIB, 108, 2048, 166912, 1_593_000, 5120),
    "RTX 4090": Card("NVIDIA GeForce RTX 4090", 8, 9, 24564 * _MIB, 128, 1536, 101376, 10_501_000, 384),
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 0, 81559 * _MIB, 132, 2048, 232448, 2_619_000, 5120),
}

_current = CARDS["H100"]


def current() -> Card:
    """Return the card that every device is now."""
    return _current


def select(name: str, memory: int | None = None) -> None:
    """Make every device the named card, with `memory` bytes if that is given."""
    _switch_to(CARDS[name] if memory is None else replace(CARDS[name], total_memory=memory))


@contextmanager
def using(name: str = "H100", memory: int | None = None) -> Iterator[None]:
    """Select a card for the length of a block.

    Tensors that exist already count against its memory. What other code has cached about the previous card stays, such
    as the outcomes of lit-ft's kernel trials.
    """
    previous = _current
    select(name, memory)
    try:
        yield
    finally:
        _switch_to(previous)


def _switch_to(card: Card) -> None:
    global _current
    _current = card
    library.load().set_capacity(card.total_memory)
