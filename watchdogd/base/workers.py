"""Threads for whatever might make the loop wait.

asyncio's own executor will not do. It starts its threads on demand, which a starved host may not allow, its queue has
no bound, and it waits at exit for a thread that may be stuck in the kernel.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from watchdogd.base.tasks import Callback, errors_logged, log_errors, within

T = TypeVar("T")


class Busy(Exception):
    """A pool's backlog is full."""


def start_thread(name: str, target: Callback) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


def in_thread(name: str, work: Callable[[], T]) -> asyncio.Future[T]:
    """Run rare work in a thread of its own."""
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    start_thread(name, partial(_deliver, work, outcome))
    return outcome


def _deliver(work: Callable[[], T], outcome: asyncio.Future[T]) -> None:
    """Do the work on this thread, and hand its result or its error to the future's loop."""
    loop = outcome.get_loop()
    try:
        result = work()
    except Exception as error:
        loop.call_soon_threadsafe(outcome.set_exception, error)
    else:
        loop.call_soon_threadsafe(outcome.set_result, result)


class Workers:
    """A pool of threads that may block, all started at once, with a bounded backlog."""

    def __init__(self, name: str, threads: int = 1, backlog: int = 256) -> None:
        self._backlog = backlog
        self._queue: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        for _ in range(threads):
            start_thread(name, self._serve)

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Queue work whose result or error a coroutine will await. Raise Busy if the backlog is full."""
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if not self.submit(partial(_deliver, work, outcome)):
            raise Busy
        return outcome

    async def attempt(self, seconds: float, work: Callable[[], T]) -> T | None:
        """Run work that the caller can do without. Return None if the pool is full, or the work fails or is late."""
        with errors_logged(), contextlib.suppress(Busy):
            outcome = self.run(work)
            if await within(seconds, outcome):
                return outcome.result()
        return None

    def submit(self, work: Callback) -> bool:
        """Queue work that nobody waits for, from any thread. Return False if the backlog is full."""
        if self._queue.qsize() >= self._backlog:
            return False
        self._queue.put(work)
        return True

    def drain(self, deadline_s: float) -> None:
        """Block until the work that is queued now has been taken up, or the time is over.

        Only in a pool of one thread has that work also been finished.
        """
        done = threading.Event()
        self._queue.put(done.set)
        done.wait(deadline_s)

    def _serve(self) -> None:
        while True:
            log_errors(self._queue.get())
