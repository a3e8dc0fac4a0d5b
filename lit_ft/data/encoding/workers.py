"""A function over a long stream on all cores, in order, with only a few items in memory."""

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
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
_ALONE = 3  # so few items don't pay for the processes
_MOST_WORKERS = 32  # about as many as one reader can feed
_work: Callable[[Any], Any]


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Workers are forked, so `work` need not be picklable and no script is run again. Only Linux does that safely."""
    items = iter(items)
    yield from map(work, itertools.islice(items, _ALONE))
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    if workers == 1 or multiprocessing.current_process().daemon:
        yield from map(work, items)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (work,))
    try:
        waiting = deque(pool.submit(_do, item) for item in itertools.islice(items, 2 * workers))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(pool.submit(_do, item) for item in itertools.islice(items, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)  # OpenMP's threads are gone after a fork, and it would wait for them
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the pool
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would hold the cache's lock for ever."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _do(item: Any) -> Any:
    return _work(item)
