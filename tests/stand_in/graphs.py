"""CUDA graphs. A capture records each operator with its numbers and its tensors' addresses, and a replay runs those.

As on a GPU, a capture fails at a host sync, a replay runs no Python code of the step's, and it can't use memory that
has been freed. Unlike a GPU, the stand-in computes while it captures, and only then fills the results with NaN.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.stand_in import counts


class _Address:
    """Where a tensor lies, without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._options = {"dtype": tensor.dtype, "device": tensor.device}

    def tensor(self) -> Tensor:
        if (storage := self._storage()) is None:
            raise RuntimeError("CUDA error: an illegal memory access, by a graph, to memory that was freed")
        return torch.empty(0, **self._options).set_(storage, *self._layout)


def _tensors_in(values) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class CUDAGraph:
    """The recorded calls. The tensors that they created stay allocated, as in a graph's own pool."""

    def __init__(self) -> None:
        self.calls: list[tuple] = []
        """Each operator, its arguments, and the new tensors among its results, by their index."""

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def replay(self) -> None:
        with counts.launch("graph"), torch.no_grad(), torch.autocast("cuda", enabled=False):
            for operator, arguments, outputs in self.calls:
                args, kwargs = tree_map_only(_Address, _Address.tensor, arguments)
                results = _tensors_in(operator(*args, **kwargs))
                for index, output in outputs.items():
                    output.copy_(results[index])


class _Recording(TorchDispatchMode):
    def __init__(self, graph: CUDAGraph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = _tensors_in((args, kwargs))
        result = operator(*args, **kwargs)
        results = _tensors_in(result)
        if any(tensor.is_cuda for tensor in (*inputs, *results)):
            if any(tensor.is_cpu and tensor.ndim for tensor in inputs):
                raise RuntimeError(f"{operator} reads the host's memory, which will be gone when the graph is replayed")
            read = {id(tensor.untyped_storage()) for tensor in inputs}
            outputs = {index: new for index, new in enumerate(results) if id(new.untyped_storage()) not in read}
            arguments = tree_map_only(Tensor, lambda value: _Address(value) if value.is_cuda else value, (args, kwargs))
            self._graph.calls.append((operator, arguments, outputs))
        return result


@contextmanager
def capture(graph: CUDAGraph, pool=None, stream=None, capture_error_mode="global") -> Iterator[None]:
    """Take the place of `torch.cuda.graph`."""
    counts.sync("synchronize")
    with counts.counting() as counted, _Recording(graph):
        yield
    for site in counted.syncs:
        raise RuntimeError(f"CUDA error: {site.name} at {site.place} is not permitted when stream is capturing")

    with counts.launch("graph"), torch.no_grad():
        for _, _, outputs in graph.calls:
            for output in filter(torch.is_floating_point, outputs.values()):
                output.fill_(torch.nan)


def install() -> None:
    """Replace torch's CUDA graphs."""
    torch.cuda.CUDAGraph = CUDAGraph
    torch.cuda.graph = capture
