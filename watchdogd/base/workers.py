"""Threads for whatever might make the loop wait."""

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from watchdogd.base.loop import Callback, Future, Loop, errors_logged, log_errors

T = TypeVar("T")


class Busy(Exception):
    """A pool's backlog is full."""


def start_thread(name: str, target: Callback) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


def in_thread(loop: Loop, name: str, work: Callable[[], T]) -> Future[T]:
    """Runs rare work in a thread of its own."""
    outcome: Future[T] = Future()
    start_thread(name, partial(_deliver, loop, work, outcome))
    return outcome


def _deliver(loop: Loop, work: Callable[[], T], outcome: Future[T]) -> None:
    try:
        loop.post(partial(outcome.set, work()))
    except Exception as error:
        loop.post(partial(outcome.fail, error))


class Workers:
    """A pool of threads that may block. They start at once, since a starved host may not allow it later."""

    def __init__(self, loop: Loop, name: str, threads: int = 1, backlog: int = 256) -> None:
        self._loop, self._backlog = loop, backlog
        self._queue: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        for _ in range(threads):
            start_thread(name, self._serve)

    def run(self, work: Callable[[], T]) -> Future[T]:
        """Gives its result or its error to the coroutine that awaits it. Raises Busy."""
        outcome: Future[T] = Future()
        if not self.submit(partial(_deliver, self._loop, work, outcome)):
            raise Busy
        return outcome

    async def attempt(self, seconds: float, work: Callable[[], T]) -> T | None:
        """For a step that a story can do without. None if the pool is full, or the work fails or is late."""
        with errors_logged(), contextlib.suppress(Busy):
            if await self._loop.within(seconds, outcome := self.run(work)):
                return outcome.result()
        return None

    def submit(self, work: Callback) -> bool:
        """For work that nobody waits for, from any thread. False if the backlog is full."""
        if self._queue.qsize() >= self._backlog:
            return False
        self._queue.put(work)
        return True

    def drain(self, deadline_s: float) -> None:
        done = threading.Event()
        self._queue.put(done.set)
        done.wait(deadline_s)

    def _serve(self) -> None:
        while True:
            log_errors(self._queue.get())
