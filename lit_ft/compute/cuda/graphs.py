"""CUDA graphs for a step that runs many times with the same shapes. A replay launches all its kernels in one call.

A graph holds the addresses that the step read and wrote when it was captured, and runs none of its Python code again.
So the step must not wait for the device, and all that varies between its calls must be in its tensor arguments.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.compute.cuda.trial import is_close

Step = Callable[..., Tensor]

_EAGER_CALLS = 3  # a capture costs several calls, which a shape that is soon gone would not win back
_MAX_RELATIVE_ERROR = 0.01


@dataclass
class _Graph:
    """A captured step, with the tensors that its replays read and write."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor
    is_checked: bool = False

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the step on these inputs."""
        for captured, new in zip(self.inputs, inputs, strict=True):
            captured.copy_(new)
        self.graph.replay()
        return self.output


class StepGraphs:
    """Runs a step eagerly at first, and then as a graph, with one for each set of shapes of its inputs.

    A graph's first replay has other inputs than its capture, and must match the eager step. If it doesn't, or if a
    capture fails, that is logged, and the process uses no more graphs.
    """

    has_failed = False

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls = Counter[Hashable]()
        self._addresses: list[int] = []

    def run(self, step: Step, inputs: Sequence[Tensor], state: Sequence[Tensor]) -> Tensor:
        """Return `step(*inputs)`, which the next call may overwrite.

        Args:
            step: The same function in each call. Running it twice on the same inputs must do no harm.
            inputs: Its arguments, on the device.
            state: The other tensors that it uses and that may move, such as a KV cache. If they do, all graphs go.
        """
        addresses = [tensor.data_ptr() for tensor in state]
        if addresses != self._addresses or self.has_failed:
            self._addresses = addresses
            self._graphs.clear()
            self._calls.clear()

        shapes = tuple(tensor.shape for tensor in inputs)
        if graph := self._graphs.get(shapes):
            return graph.replay(inputs) if graph.is_checked else self._check(graph, step, inputs)

        self._calls[shapes] += 1
        if self._calls[shapes] <= _EAGER_CALLS:
            return step(*inputs)
        with torch.cuda.device(inputs[0].device):
            return self._capture(shapes, step, [tensor.clone() for tensor in inputs])

    def _capture(self, shapes: Hashable, step: Step, inputs: list[Tensor]) -> Tensor:
        """Run the step on the stream of the capture, to warm that up, and then capture it, which computes nothing."""
        stream = _capture_stream(inputs[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            eager_output = step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)

        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)  # no two run at once
        # Other threads, such as a data loader's, may go on using the device.
        capturing = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(stream), capturing:  # a capture that fails doesn't restore the stream itself
                output = step(*inputs)
        except RuntimeError as error:
            self._give_up(first_line(error))
        else:
            self._graphs[shapes] = _Graph(graph, inputs, output)
        return eager_output

    def _check(self, graph: _Graph, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        """Compare a replay with the eager step. That comes second, so that the state is left as it wrote it."""
        replayed = graph.replay(inputs)
        eager_output = step(*inputs)
        matches = is_close(replayed, eager_output, _MAX_RELATIVE_ERROR)
        if matches is not None:  # otherwise the next call checks again
            graph.is_checked = matches
            if not matches:
                self._give_up("a replay gave other values")
        return eager_output

    @staticmethod
    def _give_up(reason: str) -> None:
        log.warning(f"CUDA graphs are not used, and slower code is: {reason}.")
        StepGraphs.has_failed = True


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream on which a device's graphs are captured, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
