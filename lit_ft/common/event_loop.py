"""The event loop on which users' `async` functions run."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

T = TypeVar("T")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the process's loop, which runs in a thread of its own because a notebook's main thread has one already.

    It is never closed, since a user's client may keep its connections from one call to the next.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="lit_ft event loop", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_event_loop.cache_clear)  # a forked rank has no copy of the thread


def start(awaitable: Awaitable[T]) -> Future[T]:
    """Start awaiting a value in the background, and return its future."""

    async def wait() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop())
