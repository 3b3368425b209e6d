"""The tracer's tools: waiting, seizing threads, and reading and writing their memory."""

import _thread
import collections
import ctypes
import errno
import os
import time
import types
from collections.abc import Callable, Generator
from typing import TypeAlias

from watchdogd.base import libc, proc
from watchdogd.base.files import read_or_empty
from watchdogd.kernel import ptrace

# Stops and messages each begin a turn. Nothing announces that the lease or a deadline has run out.
_TURN_S = 0.25

Words: TypeAlias = "ctypes.Array[ctypes.c_uint64]"


@types.coroutine
def until(condition: Callable[[], object], within_s: float, every_s: float = _TURN_S) -> Generator[float, None, bool]:
    """Wait for the condition, which is tried at each turn of the tracer's loop. Return False if the time runs out."""
    deadline = time.monotonic() + within_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        yield every_s
    return True


@types.coroutine
def next_turn() -> Generator[float, None, None]:
    """Wait for the next turn of the tracer's loop."""
    yield _TURN_S


def tracer_of(tid: int) -> int:
    """Return the thread that traces this one, or 0."""
    words = proc.status_field(f"/proc/{tid}/status", b"TracerPid")
    return int(words[0]) if words else 0


class Threads:
    """The seized threads. A hold and a freeze may keep the same one, which runs on once both have released it."""

    def __init__(self) -> None:
        self._references: collections.Counter[int] = collections.Counter()
        self._statuses: dict[int, int] = {}  # of those that have stopped or ended

    def seize(self, tid: int) -> bool:
        """Ask the thread to stop, which neither its parent nor its siblings can see. Return False if that fails."""
        try:
            if not ptrace.request(ptrace.SEIZE, tid, ptrace.MARK_SYSCALL_STOPS):
                return False
            self._statuses.pop(tid, None)  # that of an earlier owner of its id
        except PermissionError:
            if tracer_of(tid) != os.getpid():
                return False
        if tid not in self._statuses:
            ptrace.request(ptrace.INTERRUPT, tid)
        self._references[tid] += 1
        return True

    def release(self, tid: int) -> None:
        """Let the thread run on. One that has yet to stop is detached when it does."""
        self._references[tid] -= 1
        if self._references[tid]:
            return
        del self._references[tid]
        if tid in self._statuses:
            self._detach(tid, self._statuses.pop(tid))

    async def await_stop(self, tid: int, within_s: float) -> bool:
        """Wait for the thread to stop. Return False if it has ended, or is late."""
        has_status = await until(lambda: tid in self._statuses, within_s)
        return has_status and os.WIFSTOPPED(self._statuses[tid])

    def run_to_syscall(self, tid: int) -> None:
        """Resume a stopped thread until it enters or leaves a system call, or stops for another reason."""
        ptrace.request(ptrace.SYSCALL, tid, ptrace.signal_in(self._statuses.pop(tid)))

    def collect_stops(self) -> None:
        """Take the kernel's reports of threads that have stopped or ended, and detach those no longer wanted."""
        while stop := ptrace.next_stop():
            tid, status = stop
            if tid in self._references:
                self._statuses[tid] = status
            else:
                self._detach(tid, status)

    @staticmethod
    def _detach(tid: int, status: int) -> None:
        if os.WIFSTOPPED(status):
            ptrace.request(ptrace.DETACH, tid, ptrace.signal_in(status))


class MemoryAccess:
    """Reads and writes other processes' memory. That waits for their mmap lock, so each access gets its own thread."""

    def __init__(self) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when an access has ended

    async def copy(
        self, tid: int, address: int, data: Words, write: bool, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        """Write `data` to the thread's memory, or fill it from there. Raises OSError.

        There is no deadline, since a write must never land after its thread has moved on. `meanwhile` is called
        at each turn of the wait.
        """
        await self._in_thread(lambda: libc.copy_memory(tid, address, data, write), meanwhile)

    async def has_mapped(self, pid: int, name: bytes) -> bool:
        """Tell whether the process maps a file with this in its path."""
        maps = bytearray()
        await self._in_thread(lambda: maps.extend(read_or_empty(f"/proc/{pid}/maps")))
        return name in maps

    async def _in_thread(self, access: Callable[[], None], meanwhile: Callable[[], object] = lambda: None) -> None:
        outcome: list[OSError | None] = []

        def work() -> None:
            try:
                access()
                outcome.append(None)
            except OSError as error:
                outcome.append(error)
            os.eventfd_write(self.wake_fd, 1)

        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:
            raise OSError(errno.EAGAIN, "the host has no thread to give") from None
        while not outcome:
            await next_turn()
            meanwhile()
        if outcome[0]:
            raise outcome[0]
