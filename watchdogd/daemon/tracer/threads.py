"""The threads that the tracer has seized, and the waiting for them to stop."""

import collections
import os
import time
import types
from collections.abc import Callable, Generator

from watchdogd.base import proc
from watchdogd.kernel import ptrace

# Stops and messages each begin a turn. Nothing announces that the lease or a deadline has run out.
_TURN_S = 0.25


@types.coroutine
def until(condition: Callable[[], object], within_s: float, every_s: float = _TURN_S) -> Generator[float, None, bool]:
    """Wait for the condition, which is tried at each turn of the tracer's loop. Returns False if the time runs out."""
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        yield every_s
    return True


def tracer_of(tid: int) -> int:
    """Return the thread that traces this one, or 0."""
    return int(b"".join(proc.status_field(f"/proc/{tid}/status", b"TracerPid")) or 0)


class Threads:
    """A hold and a freeze may keep the same thread. It runs on once each that seized it has released it."""

    def __init__(self) -> None:
        self._keepers: collections.Counter[int] = collections.Counter()
        self._statuses: dict[int, int] = {}  # of those that have stopped or ended

    def seize(self, tid: int) -> bool:
        """Ask the thread to stop, which neither its parent nor its siblings can see. False if it cannot be traced."""
        try:
            if not ptrace.request(ptrace.SEIZE, tid, ptrace.MARK_SYSCALL_STOPS):
                return False
            self._statuses.pop(tid, None)  # that of an earlier owner of its id
        except PermissionError:
            if tracer_of(tid) != os.getpid():
                return False
        if tid not in self._statuses:
            ptrace.request(ptrace.INTERRUPT, tid)
        self._keepers[tid] += 1
        return True

    def release(self, tid: int) -> None:
        """Let the thread run on. One that has yet to stop is detached when it does."""
        self._keepers[tid] -= 1
        if self._keepers[tid]:
            return
        del self._keepers[tid]
        if tid in self._statuses:
            self._detach(tid, self._statuses.pop(tid))

    async def await_stop(self, tid: int, within_s: float) -> bool:
        """Wait for the thread to stop. Returns False if it has ended, or is late."""
        return await until(lambda: tid in self._statuses, within_s) and os.WIFSTOPPED(self._statuses[tid])

    def run_to_syscall(self, tid: int) -> None:
        """Resume a stopped thread until it enters or leaves a system call, or stops for another reason."""
        ptrace.request(ptrace.SYSCALL, tid, ptrace.signal_in(self._statuses.pop(tid)))

    def collect_stops(self) -> None:
        while stop := ptrace.next_stop():
            tid, status = stop
            if tid in self._keepers:
                self._statuses[tid] = status
            else:
                self._detach(tid, status)

    @staticmethod
    def _detach(tid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            ptrace.request(ptrace.DETACH, tid, ptrace.signal_in(status))
