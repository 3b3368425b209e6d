"""An epoll loop that runs callbacks and coroutines. asyncio would cost 7 MiB of locked memory."""

import collections
import contextlib
import heapq
import itertools
import logging
import os
import select
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from functools import partial
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
Callback = Callable[[], object]
log = logging.getLogger(__name__)


@contextlib.contextmanager
def errors_logged() -> Iterator[None]:
    """Logs an error and carries on. A bug in one step must not end the protection that the others give."""
    try:
        yield
    except Exception:
        log.exception("internal error")


def log_errors(callback: Callback) -> None:
    try:
        callback()
    except Exception:
        log.exception("internal error")


class Future(Generic[T]):
    """An outcome that coroutines can await. The first one given stands. For the loop's thread only."""

    def __init__(self) -> None:
        self.done = False
        self.waiters: list[Callback] = []
        self._value: T | None = None
        self._error: Exception | None = None

    def set(self, value: T | None = None) -> None:
        if not self.done:
            self.done, self._value = True, value
            while self.waiters:
                self.waiters.pop(0)()

    def fail(self, error: Exception) -> None:
        """Raises the error in those who wait, or logs it if nobody does."""
        if not self.waiters:
            log.error("internal error", exc_info=error)
        self._error = error
        self.set()

    def result(self) -> T:
        if self._error:
            raise self._error
        return cast(T, self._value)

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done:
            yield self
        return self.result()


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self, working: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext) -> None:
        """The callbacks run inside `working`, and the waits outside it."""
        self._working = working
        self._epoll = select.epoll()
        self._watchers: dict[int, list[Callback]] = {}  # a new list for each watch(), to tell them apart
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: collections.deque[Callback] = collections.deque()
        self._resumable: collections.deque[Callback] = collections.deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.watch(self._wake, self._run_posted)

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        (self._epoll.modify if fd in self._watchers else self._epoll.register)(fd, events)
        self._watchers[fd] = [callback]

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._epoll.unregister(fd)

    def later(self, delay_s: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + delay_s, next(self._order), timer))
        return timer

    def every(self, period_s: float, callback: Callback) -> None:
        self.later(period_s, lambda: self.every(period_s, callback))
        callback()

    def post(self, callback: Callback) -> None:
        """The one method that other threads and signal handlers may call."""
        self._posted.append(callback)
        os.eventfd_write(self._wake, 1)

    def spawn(self, coroutine: Coroutine[Any, None, T]) -> Future[T]:
        """Runs it now as far as its first wait, and then beside the others."""
        outcome: Future[T] = Future()
        self._step(coroutine, outcome)
        return outcome

    def sleep(self, seconds: float) -> Future[None]:
        woken: Future[None] = Future()
        self.later(seconds, woken.set)
        return woken

    async def within(self, seconds: float, *futures: Future[Any]) -> bool:
        """Waits for the first of them, and raises its error. False if the time is up first, and they then run on."""
        if not any(future.done for future in futures):
            woken: Future[None] = Future()
            timer = self.later(seconds, woken.set)
            for future in futures:
                future.waiters.append(woken.set)
            await woken
            timer.cancel()
            for future in futures:
                if not future.done:
                    future.waiters.remove(woken.set)
        return bool([future.result() for future in futures if future.done])

    async def until(self, condition: Callable[[], object], deadline: float, every_s: float) -> None:
        """Polls for what nothing announces."""
        while not condition() and time.monotonic() < deadline:
            await self.sleep(every_s)

    def run(self, main: Coroutine[Any, None, T] | None = None) -> T:
        """Runs until `main` returns or raises, and otherwise for ever."""
        outcome: Future[T] = Future()
        outcome.waiters.append(lambda: None)  # its error is raised below
        if main:
            self._call(partial(self._step, main, outcome))
        timers, watchers = self._timers, self._watchers
        while not outcome.done:
            timeout = min(3600.0, max(0.0, timers[0][0] - time.monotonic())) if timers else -1
            ready = [(fd, watchers.get(fd)) for fd, _ in self._epoll.poll(timeout, 64)]
            with self._working():
                for fd, watcher in ready:
                    # An earlier callback may have closed the descriptor, and its number may be another's by now.
                    if watcher and watchers.get(fd) is watcher:
                        self._call(watcher[0])
                now = time.monotonic()
                while timers and (timers[0][0] <= now or timers[0][2].callback is None):
                    if callback := heapq.heappop(timers)[2].callback:
                        self._call(callback)
        return outcome.result()

    def close(self) -> None:
        self._epoll.close()
        os.close(self._wake)

    def _call(self, callback: Callback) -> None:
        """Coroutines resume after the callback that woke them, never in the middle of it."""
        log_errors(callback)
        while self._resumable:
            self._resumable.popleft()()

    def _step(self, coroutine: Coroutine[Any, None, T], outcome: Future[T]) -> None:
        try:
            awaited = coroutine.send(None)
        except StopIteration as end:
            outcome.set(end.value)
        except Exception as error:
            outcome.fail(error)
        else:
            awaited.waiters.append(partial(self._resumable.append, partial(self._step, coroutine, outcome)))

    def _run_posted(self) -> None:
        os.eventfd_read(self._wake)
        for _ in range(len(self._posted)):
            self._call(self._posted.popleft())
