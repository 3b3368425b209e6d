"""The event loop that serves clients. It has a thread of its own, so that no client can delay a decision."""

import asyncio
import contextlib
import selectors

from watchdogd.base.libc import interrupting_waits
from watchdogd.base.tasks import report_loop_error


class _ImpatientSelector(selectors.EpollSelector):
    """Runs the loop's callbacks under `interrupting_waits`, since they read and close untrusted sockets.

    The loop's own waits are left out, so that an idle daemon is not woken.
    """

    def __init__(self) -> None:
        super().__init__()
        self._working = contextlib.ExitStack()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._working.close()
        ready = super().select(timeout)
        self._working.enter_context(interrupting_waits())
        return ready


def new_client_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop(_ImpatientSelector())
    loop.set_exception_handler(report_loop_error)
    return loop
