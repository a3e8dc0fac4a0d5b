"""Maps a function over a long iterator on all cores, in order, with only a few inputs in memory at a time."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar, cast

import torch

Input = TypeVar("Input")
Output = TypeVar("Output")

_INPUTS_WITHOUT_WORKERS = 3  # for so few inputs, starting processes costs more than it saves
_MAX_WORKERS = 32  # about as many as the parent, which reads the inputs, can keep busy
_PENDING_INPUTS_PER_WORKER = 2
_PARENT_POLL_SECONDS = 0.5

_worker_function: Callable[..., object]
"""In a worker process, the function that is being mapped."""


def parallel_map(function: Callable[[Input], Output], inputs: Iterable[Input]) -> Iterator[Output]:
    """Yield the function's result for each input, in order, computing all but the first few in worker processes.

    Workers are forked, so the function need not be picklable and the user's script is not run again. Only Linux forks
    safely, so elsewhere everything runs in this process.
    """
    inputs = iter(inputs)
    yield from map(function, itertools.islice(inputs, _INPUTS_WITHOUT_WORKERS))

    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1
    if workers == 1 or multiprocessing.current_process().daemon:  # a daemon may not have children
        yield from map(function, inputs)
        return

    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, mp_context=fork, initializer=_set_up_worker, initargs=(function,))
    try:
        # An input is read and submitted only when its future is taken from this generator.
        futures = (pool.submit(_call_worker_function, value) for value in inputs)
        pending = deque(itertools.islice(futures, _PENDING_INPUTS_PER_WORKER * workers))
        while pending:
            yield cast(Output, pending.popleft().result())
            pending.extend(itertools.islice(futures, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up_worker(function: Callable[..., object]) -> None:
    """Prepare a newly forked worker: keep the function to map, use one thread, and exit when the parent does."""
    global _worker_function
    _worker_function = function

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # OpenMP's threads are gone after a fork, and it would wait for them
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent shuts the pool down
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait until the parent process has died, and then exit. An orphan would hold the cache's lock for ever."""
    parent_id = os.getppid()
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _call_worker_function(value: object) -> object:
    """Apply the mapped function in a worker. This wrapper can be pickled even if the mapped function cannot."""
    return _worker_function(value)
