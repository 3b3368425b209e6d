"""What the daemon needs on top of asyncio. Nothing is ever cancelled: a wait gives up, and the work runs on."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import time
import types
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping
from typing import Any, TypeVar

from watchdogd.base.errors import WatchdogError

T = TypeVar("T")
Callback = Callable[[], object]
log = logging.getLogger(__name__)
_running: set[asyncio.Future[Any]] = set()  # asyncio keeps only weak references to its tasks


class Latch(asyncio.Future[None]):
    """An event that happens once. Unlike asyncio.Event it is a future, so `within` can wait for it among others."""

    def set(self) -> None:
        if not self.done():
            self.set_result(None)


@contextlib.contextmanager
def errors_logged() -> Iterator[None]:
    """Log an error and carry on. A bug in one step must not end the protection that the others give."""
    try:
        yield
    except Exception:
        log.exception("internal error")


def log_errors(callback: Callback) -> None:
    """Call a function, and log its error instead of raising it."""
    try:
        callback()
    except Exception:
        log.exception("internal error")


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Run a coroutine now as far as its first wait, and from there as a task. An unexpected error is logged.

    Starting at once lets it act on the state that its caller saw, and spares a held call a turn of the loop.
    asyncio has such eager tasks only from Python 3.12. The first step runs in the caller's task, so a coroutine that
    starts with asyncio.wait_for() needs asyncio.create_task() instead.
    """
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        awaited = coroutine.send(None)
    except StopIteration as end:
        outcome.set_result(end.value)
        return outcome
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome = asyncio.create_task(_resume(coroutine, _unblocked(awaited)))
    _running.add(outcome)
    outcome.add_done_callback(_finish)
    return outcome


def _unblocked(awaited: Any) -> Any:
    """Take a future over as a task would, so that other coroutines can await it before ours has its task."""
    if awaited is not None:
        awaited._asyncio_future_blocking = False
    return awaited


async def _resume(coroutine: Coroutine[Any, Any, T], awaited: asyncio.Future[Any] | None) -> T:
    """Wait for what a started coroutine is waiting for, and then run the rest of it."""
    if awaited is not None:
        with contextlib.suppress(Exception):  # the coroutine gets the error from the future
            await awaited
    result: T = await _rest_of(coroutine)
    return result


@types.coroutine
def _rest_of(coroutine: Any) -> Generator[Any, None, Any]:
    """Delegate to a coroutine that has already started, which `await` refuses to do."""
    return (yield from coroutine)


def _finish(task: asyncio.Future[Any]) -> None:
    _running.discard(task)
    if task.cancelled():
        return
    error = task.exception()
    if error and not isinstance(error, WatchdogError):
        log.error("internal error", exc_info=error)


async def within(seconds: float, *futures: asyncio.Future[Any]) -> bool:
    """Wait for the first of the futures, and raise its error. Return False if the time is up first."""
    if not any(future.done() for future in futures):
        await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finished = [future for future in futures if future.done()]
    for future in finished:
        future.result()
    return bool(finished)


async def until(condition: Callable[[], object], deadline: float, every_s: float) -> None:
    """Poll for a condition that nothing announces, until it holds or the monotonic clock passes the deadline."""
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(every_s)


def later(delay_s: float, callback: Callback) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(delay_s, callback)


def every(period_s: float, callback: Callback) -> None:
    """Call a function now, and then once each period, even after it has raised an error."""
    later(period_s, lambda: every(period_s, callback))
    callback()


def handle_signals(actions: Mapping[int, Callback]) -> None:
    """Run an action on the loop for each signal.

    asyncio's add_signal_handler() shares one small socket with call_soon_threadsafe(), and loses a signal that comes
    while a few hundred callbacks are waiting.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in actions:
        signal.signal(number, lambda *_: None)

    def run_actions() -> None:
        for number in set(os.read(reader, select.PIPE_BUF)):
            log_errors(actions[number])

    asyncio.get_running_loop().add_reader(reader, run_actions)


def report_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log the error of a callback, or of a future that nobody awaited. It is a loop's exception handler."""
    log.error(f"internal error: {context['message']}", exc_info=context.get("exception"))
