"""Tells a program that backs off from one that has run out of memory.

JAX asks for less until a call fits, cuDNN tries an algorithm that needs less, and a batch-size finder starts again
with a smaller batch. Each gets its memory by itself within moments, and runs on. Nobody need hear of that.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from watchdogd.base import tasks
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Hold
from watchdogd.kernel.ledger import Ledger

NEXT_TRY_WITHIN_S = 2.0
_NEW_START_WITHIN_S = 10.0  # after freeing its memory, a program may first rebuild its data loaders
RUNS_ON_FOR_S = 10.0  # a program that is failing may still allocate, to save a checkpoint
_LONGEST_SEARCH_S = 300.0  # one that keeps running out for longer is leaking, or too large
_FAILS_WITHIN_S = 120.0  # a large checkpoint takes this long
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)  # other signals come from someone who wants it ended
_LOOK_EVERY_S = 0.05
_LOOK_LATER_EVERY_S = 0.5


@dataclass
class _Attempts:
    """How far one process's search for a size that fits has come."""

    refused: Hold  # its latest call that was
    progress_at: float  # when it last asked for less, got memory, or was refused after getting some
    granted_ns: int = 0  # the time of the latest refused call whose thread then got memory
    held_count: int = 0  # how many of its threads the daemon is holding for their evidence

    @property
    def has_memory(self) -> bool:
        return self.granted_ns >= self.refused.time_ns


class BackOffs:
    """Follows each process's refusals and the grants that come after them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._attempts: dict[Process, _Attempts] = {}
        self._is_hurried = False

    def record_refusal(self, process: Process, hold: Hold) -> None:
        now = time.monotonic()
        attempts = self._attempts.get(process)
        if not attempts:
            self._attempts = {known: each for known, each in self._attempts.items() if known.alive}
            self._attempts[process] = _Attempts(hold, now)
            return
        if attempts.has_memory or hold.size < attempts.refused.size:
            attempts.progress_at = now
        attempts.refused = hold

    def record_grant(self, event: Hold) -> None:
        """Take the probe's word that a refused thread's next request has succeeded."""
        for process, attempts in self._attempts.items():
            if process.pid == event.pid:
                attempts.granted_ns = max(attempts.granted_ns, event.time_ns)
                attempts.progress_at = time.monotonic()

    @contextlib.contextmanager
    def clock_stopped(self, process: Process) -> Iterator[None]:
        """Give a process back the time for which one of its threads is held. Its others may be waiting for that one."""
        attempts = self._attempts.get(process)
        if not attempts:
            yield
            return
        held_at = time.monotonic()
        attempts.held_count += 1
        try:
            yield
        finally:
            attempts.held_count -= 1
            now = time.monotonic()
            attempts.progress_at = min(now, attempts.progress_at + now - held_at)

    def while_judging(self, process: Process, hold: Hold) -> contextlib.AbstractContextManager[None]:
        """Stop the clock for a call that asks for less than the last refused one, since making room can take long."""
        attempts = self._attempts.get(process)
        if attempts and hold.size < attempts.refused.size:
            return self.clock_stopped(process)
        return contextlib.nullcontext()

    def has_had_memory_since(self, process: Process, refused_ns: int) -> bool:
        attempts = self._attempts.get(process)
        return attempts is not None and attempts.granted_ns >= refused_ns

    def hurry(self) -> None:
        """Have every wait end with what is known now, since the daemon is stopping."""
        self._is_hurried = True

    async def succeeds(self, process: Process, first_refused_at: float) -> bool:
        """Wait until it is clear whether the process has overcome its refusals."""
        attempts = self._attempts.get(process)
        while attempts and time.monotonic() - first_refused_at < _LONGEST_SEARCH_S:
            if not process.alive:
                return attempts.has_memory and process.wait_status == 0
            is_time_up = time.monotonic() - attempts.progress_at >= self._patience_s(attempts)
            if self._is_hurried or (is_time_up and not attempts.held_count):
                return attempts.has_memory
            await asyncio.sleep(_LOOK_EVERY_S)
        return False

    async def fails_soon(self, process: Process) -> bool:
        """Watch a process that seemed to have backed off for a little longer, and tell whether it exits in error."""
        await tasks.until(lambda: not process.alive, time.monotonic() + _FAILS_WITHIN_S, _LOOK_LATER_EVERY_S)
        status = process.wait_status
        if status is None:
            return False
        exit_code = os.waitstatus_to_exitcode(status)
        return exit_code > 0 or -exit_code in _CRASHES

    def _patience_s(self, attempts: _Attempts) -> float:
        if attempts.has_memory:
            return RUNS_ON_FOR_S
        thread = self._ledger.latest_call(attempts.refused.tid)
        return _NEW_START_WITHIN_S if thread and thread.freed else NEXT_TRY_WITHIN_S
